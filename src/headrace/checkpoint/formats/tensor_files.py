"""The safetensors files of a model folder: their table of contents, and reading tensor by tensor."""

import json
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.checkpoint.formats.hf_files import INDEX_FILE, SINGLE_FILE, indexed_files
from headrace.errors import UserError, one_line

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
INDEX_TYPES = {"I64": torch.int64, "I32": torch.int32}
TYPES = {**FLOAT_TYPES, **INDEX_TYPES, "U8": torch.uint8}  # with those of 8-bit state
FP8 = "F8_E4M3"
_SPELLINGS = {dtype: spelling for spelling, dtype in TYPES.items()}
_PIECE_BYTES = 64 << 20

THREADS = 8  # Each has its own file, since writes to one file take turns.


class Entry(NamedTuple):
    """A tensor in a safetensors header."""

    name: str
    dtype: str  # as the format spells it
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file, with the offset of its bytes."""

    entry: Entry
    file: Path
    offset: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    def pieces(self, part: range | None = None) -> Iterable[Tensor]:
        """The tensor's bytes, or a range of them, a bounded piece at a time, so that memory stays flat."""
        part = range(self.entry.nbytes) if part is None else part
        for start in part[::_PIECE_BYTES]:
            piece = torch.empty(min(_PIECE_BYTES, part.stop - start), dtype=torch.uint8)
            self.read_into(piece, start)
            yield piece

    def read_into(self, buffer: Tensor, start: int) -> None:
        """Fills a contiguous uint8 tensor with its bytes from `start` on."""
        with self.file.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(buffer.view(-1).numpy().data) != buffer.numel():
                raise UserError(f"{self.file} has changed and now ends inside {self.entry.name}. Fetch it again.")


def float_entry(name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Entry:
    return Entry(name, _SPELLINGS[dtype], shape, math.prod(shape) * dtype.itemsize)


def _list_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).is_file():  # transformers, too, prefers it to an index.
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).is_file():
        raise UserError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Save the model as safetensors, "
            "or give its config.json itself to start from random weights."
        )
    names = indexed_files(folder)
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise UserError(f"{INDEX_FILE} lists {name}, which is not a file in {folder}. Fetch the model again.")
    return [folder / name for name in names]


def read_header(path: Path) -> tuple[list[StoredTensor], dict[str, str]]:
    """A file's tensors and its metadata."""
    try:
        safe_open(path, "pt")  # It checks the header against itself and against the size of the file.
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise UserError(f"Cannot read {path}: {one_line(error)}. Fetch the file again.") from error
    metadata = header.pop("__metadata__", None) or {}
    tensors = []
    for name, fields in header.items():
        start, end = fields["data_offsets"]
        entry = Entry(name, fields["dtype"], tuple(fields["shape"]), end - start)
        tensors.append(StoredTensor(entry, path, 8 + length + start))
    return tensors, metadata


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in _list_files(folder):
        for stored in read_header(path)[0]:
            name = stored.entry.name
            if name in tensors:
                raise UserError(f"The tensor {name} is in both {tensors[name].file} and {path}. Fetch the model again.")
            tensors[name] = stored
    return tensors
