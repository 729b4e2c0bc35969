"""The shards that torch's `HuggingFaceStorageWriter` leaves when every rank saves its own.

Each file's metadata says where its tensors start in the whole, but not how large the whole is.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import combinations
from pathlib import Path

import torch
from torch import Tensor

from headrace.checkpoint.formats.hf_files import INDEX_FILE, SINGLE_FILE
from headrace.checkpoint.formats.row_reader import READABLE_TYPES, DiskTensor, TensorShard, as_stack
from headrace.checkpoint.formats.tensor_files import StoredTensor, read_header
from headrace.checkpoint.names.experts import is_extra_state
from headrace.errors import UserError

REMEDY = "Check that the folder holds the files of every rank, all from one save, and that the config is this model's."
_Box = tuple[range, ...]


def shard_files(folder: Path) -> list[Path]:
    """The shard files in a folder. A model folder has none, even a consolidated one that still has its shards."""
    if (folder / SINGLE_FILE).is_file() or (folder / INDEX_FILE).is_file():
        return []
    return sorted(folder.glob("shard-*.safetensors")) or sorted(folder.glob("sharded/shard-*.safetensors"))


def _box(stored: StoredTensor, places: dict[str, dict[str, list[int]]]) -> _Box:
    starts = places[stored.entry.name]["saved_offsets"]
    if any(start < 0 for start in starts):
        raise ValueError(starts)
    return tuple(range(start, start + size) for start, size in zip(starts, stored.entry.shape, strict=True))


def _read_shards(path: Path) -> list[tuple[StoredTensor, _Box]]:
    tensors, metadata = read_header(path)
    try:
        places = json.loads(metadata["DCP_SHARDING_INFO"])
        return [(stored, _box(stored, places)) for stored in tensors if not is_extra_state(stored.entry.name)]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} does not say where its tensors belong (`DCP_SHARDING_INFO`). "
            "Give the files as HuggingFaceStorageWriter left them."
        ) from error


def _overlapping(boxes: tuple[_Box, ...]) -> tuple[int, int] | None:
    for (i, a), (j, b) in combinations(enumerate(boxes), 2):
        if all(max(x.start, y.start) < min(x.stop, y.stop) for x, y in zip(a, b, strict=True)):
            return i, j
    return None


def list_sharded(files: list[Path]) -> dict[str, DiskTensor]:
    """The tensors in the shard files.

    A tensor that lacks its last shard comes out too small, which only the config can show.
    """
    by_name = defaultdict(list)
    for path in files:
        for stored, box in _read_shards(path):
            by_name[stored.entry.name].append((stored, box))
    tensors = {}
    overlapping = cache(_overlapping)  # Most tensors are cut alike.
    for name, shards in by_name.items():
        stores, boxes = zip(*([shard for shard in shards if shard[0].entry.nbytes] or shards), strict=True)
        if len({(stored.entry.dtype, len(stored.entry.shape)) for stored in stores}) > 1:
            raise UserError(f"The shards of {name} differ in dtype or in their number of axes. {REMEDY}")
        dtype = stores[0].entry.dtype
        if dtype not in READABLE_TYPES or (dtype == "U8" and len(boxes[0]) > 3):
            raise UserError(f"The shards of {name} are quantized ({dtype}), which is not supported. Save them as bf16.")
        pair = overlapping(boxes)
        if pair:
            raise UserError(
                f"The shards of {name} in {stores[pair[0]].file} and {stores[pair[1]].file} overlap. {REMEDY}"
            )
        shape = tuple(max(side.stop for side in axis) for axis in zip(*boxes, strict=True))
        hole = math.prod(shape) - sum(math.prod(stored.entry.shape) for stored in stores)
        if hole:
            raise UserError(f"The shards of {name} leave a hole of {hole:,} elements. {REMEDY}")
        patches = [
            TensorShard(x, _corner(box), tuple(side.start for side in box))
            for x, box in zip(stores, boxes, strict=True)
        ]
        tensors[name] = DiskTensor(shape, patches)
    return tensors


def assembled(tensor: DiskTensor) -> Iterator[Tensor]:
    """The tensor in one piece. It is for a tower's tensors, which are small and may have any number of axes."""
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    for stored, _, starts in tensor.shards:
        if stored.entry.nbytes:
            box = tuple(slice(start, start + size) for start, size in zip(starts, stored.shape, strict=True))
            whole[box] = torch.cat([*stored.pieces()]).view(tensor.dtype).view(stored.shape)
    yield whole.flatten()


def _corner(box: _Box) -> tuple[int, int, int]:
    """A box's first matrix, row and column.

    No weight has more than three axes, and a tensor with more is not read in chunks.
    """
    front, top, left = as_stack([side.start + 1 for side in box])
    return front - 1, top - 1, left - 1
