"""The one kind of file in the data cache: named arrays and some JSON, under a checksum.

The arrays lie end to end. After them come a JSON footer, its length, and the checksum of everything before it.
"""

import json
import mmap
import os
import weakref
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import xxhash

_ALIGNMENT = 8
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 16
_BLOCK = 1 << 20


class Damaged(Exception):
    """The file is not what was written."""


def has_footer(path: Path) -> bool:
    """True if a file ends as an archive does. It reads only a few bytes, so it does not tell if the file is sound."""
    opening = b'{"spans": '
    with open(path, "rb") as file:
        stop = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES - _LENGTH_BYTES
        start = stop - int.from_bytes(os.pread(file.fileno(), _LENGTH_BYTES, max(stop, 0)), "little")
        return start >= 0 and os.pread(file.fileno(), len(opening), start) == opening


class ArchiveWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = 0
        self._checksum = xxhash.xxh3_128()
        self._spans: dict[str, list[int]] = {}

    def append(self, name: str, array: np.ndarray) -> None:
        """An array may come in parts, with no other between them."""
        if name not in self._spans:
            self._write(bytes(-self._size % _ALIGNMENT))
            self._spans[name] = [self._size, self._size]
        assert self._spans[name][1] == self._size
        self._write(array.tobytes())
        self._spans[name][1] = self._size

    def finish(self, facts: dict[str, Any]) -> None:
        footer = json.dumps({"spans": self._spans, "facts": facts}).encode()
        self._write(footer + len(footer).to_bytes(_LENGTH_BYTES, "little"))
        self._file.write(self._checksum.digest())

    def _write(self, content: bytes) -> None:
        self._file.write(content)
        self._checksum.update(content)
        self._size += len(content)


class Archive:
    """A file that was checked in full, mapped read-only."""

    def __init__(self, path: Path) -> None:
        with open(path, "rb") as file:
            end = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
            checksum = xxhash.xxh3_128()
            for start in range(0, end, _BLOCK):
                checksum.update(file.read(min(_BLOCK, end - start)))
            if end < _LENGTH_BYTES or file.read() != checksum.digest():
                raise Damaged
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.checksum = checksum.hexdigest()
        stop = end - _LENGTH_BYTES
        footer = json.loads(self._map[stop - int.from_bytes(self._map[stop:end], "little") : stop])
        self._spans: dict[str, list[int]] = footer["spans"]
        self.facts: dict[str, Any] = footer["facts"]

    def array(self, name: str, dtype: npt.DTypeLike) -> np.ndarray:
        start, stop = self._spans[name]
        return np.frombuffer(self._map, dtype, (stop - start) // np.dtype(dtype).itemsize, start)

    def read(self, name: str, dtype: np.dtype, start: int, count: int) -> np.ndarray:
        """A copy of a part of an array."""
        offset = self._spans[name][0] + start * dtype.itemsize
        return np.frombuffer(os.pread(self._descriptor, count * dtype.itemsize, offset), dtype, count)
