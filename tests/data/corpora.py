"""Writes corpora in Megatron-LM's format, field by field."""

import struct
from pathlib import Path

import numpy as np

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}


def write_corpus(prefix, sequences, dtype="uint16", marks=None, modes=(), **wrong):
    """Returns the .bin file. `marks` are the documents' first sequences, and `wrong` replaces fields of the index."""
    lengths = np.array([len(sequence) for sequence in sequences], np.int64)
    marks = range(len(sequences) + 1) if marks is None else marks
    offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    index = {"magic": b"MMIDIDX\0\0", "version": 1, "code": CODES[dtype], "count": len(sequences)}
    index |= {"lengths": lengths, "offsets": offsets} | wrong
    header = index["magic"] + struct.pack("<QBQQ", index["version"], index["code"], index["count"], len(marks))
    arrays = (index["lengths"], "<i4"), (index["offsets"], "<i8"), (marks, "<i8"), (modes, "i1")
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{prefix}.idx").write_bytes(header + b"".join(np.array(*array).tobytes() for array in arrays))
    Path(f"{prefix}.bin").write_bytes(b"".join(np.array(sequence, dtype).tobytes() for sequence in sequences))
    return Path(f"{prefix}.bin")


def numbered(lengths, first=1):
    """Documents in which every id occurs once, in ascending order."""
    ends = first + np.cumsum(lengths)
    return [list(range(end - length, end)) for end, length in zip(ends, lengths, strict=True)]
