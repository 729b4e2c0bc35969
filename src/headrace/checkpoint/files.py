"""The safetensors files of a model folder: their table of contents, and reading and writing tensor by tensor."""

import json
import math
import os
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.checkpoint.source import read_json
from headrace.errors import UserError, one_line

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PIECE_BYTES = 64 << 20


@dataclass(frozen=True)
class Entry:
    """A tensor in a safetensors header."""

    name: str
    dtype: str  # as the format spells it
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Stored:
    """Where a tensor's bytes are."""

    entry: Entry
    file: Path
    offset: int

    def pieces(self, part: range | None = None) -> Iterable[Tensor]:
        """Its bytes, or a range of them, a bounded piece at a time, so that memory stays flat."""
        part = range(self.entry.nbytes) if part is None else part
        with self.file.open("rb") as file:
            file.seek(self.offset + part.start)
            for start in part[::_PIECE_BYTES]:
                piece = torch.empty(min(_PIECE_BYTES, part.stop - start), dtype=torch.uint8)
                if file.readinto(piece.numpy().data) != len(piece):
                    raise UserError(f"{self.file} has changed and now ends inside {self.entry.name}. Fetch it again.")
                yield piece


def float_entry(name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Entry:
    spelling = next(key for key, value in FLOAT_TYPES.items() if value == dtype)
    return Entry(name, spelling, shape, math.prod(shape) * dtype.itemsize)


def _list_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).is_file():  # transformers, too, prefers it to an index.
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).is_file():
        raise UserError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Save the model as safetensors, "
            "or give its config.json itself to start from random weights."
        )
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{folder / INDEX_FILE} has no `weight_map`. Fetch the model again.")
    names = sorted({str(name) for name in weight_map.values()})
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise UserError(f"{INDEX_FILE} lists {name}, which is not a file in {folder}. Fetch the model again.")
    return [folder / name for name in names]


def list_tensors(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in _list_files(folder):
        try:
            safe_open(path, "pt")  # It checks the header against itself and against the size of the file.
            with path.open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                header = json.loads(file.read(length))
        except (SafetensorError, OSError) as error:
            raise UserError(f"Cannot read {path}: {one_line(error)}. Fetch the file again.") from error
        header.pop("__metadata__", None)
        for name, fields in header.items():
            if name in tensors:
                raise UserError(f"The tensor {name} is in both {tensors[name].file} and {path}. Fetch the model again.")
            start, end = fields["data_offsets"]
            entry = Entry(name, fields["dtype"], tuple(fields["shape"]), end - start)
            tensors[name] = Stored(entry, path, 8 + length + start)
    return tensors


def write_file(path: Path, entries: Sequence[Entry], pieces: Callable[[Entry], Iterable[Tensor]]) -> None:
    """Writes and flushes one file. `pieces` gives an entry's elements in order, as flat tensors on any device."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for entry in entries:
        header[entry.name] = {
            "dtype": entry.dtype,
            "shape": entry.shape,
            "data_offsets": [offset, offset + entry.nbytes],
        }
        offset += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for entry in entries:
            for piece in pieces(entry):
                file.write(piece.cpu().view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())
