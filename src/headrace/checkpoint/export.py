"""Writes a model folder from views of the stacked weights. It appears under its name only once it is whole."""

import math
import os
import shutil
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.checkpoint.companions import json_bytes
from headrace.checkpoint.files import FLOAT_TYPES, INDEX_FILE, SINGLE_FILE, Entry, write_file
from headrace.checkpoint.layout import Layout
from headrace.errors import UserError, one_line
from headrace.runtime.storage import Storage
from headrace.runtime.world import World
from headrace.schedule.mesh import Share

_FILE_BYTES = 5 * 10**9
_PIECE = 1 << 24


def check_disk(folder: Path, layout: Layout, companions: dict[str, bytes]) -> None:
    """`folder` exists."""
    needed = sum(entry.nbytes for entry in layout.entries) + sum(map(len, companions.values()))
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"The exported model needs {needed / 1e9:.2f} GB, and the disk of {folder} has {free / 1e9:.2f} GB free. "
            "Make room, choose another --output-dir, or pass --no-export."
        )


def _split_into_files(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    groups: list[list[Entry]] = [[]]
    size = 0
    for entry in entries:
        if groups[-1] and size + entry.nbytes > _FILE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry.nbytes
    for group in groups:  # Widest types first, so that every tensor starts at a multiple of its element's size.
        group.sort(key=lambda entry: -(entry.nbytes // max(math.prod(entry.shape), 1)))
    if len(groups) == 1:
        return {SINGLE_FILE: groups[0]}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Collector:
    """Streams tensors to rank 0 in bounded pieces. Every rank must go through the same entries in the same order."""

    def __init__(self, storage: Storage, layout: Layout, world: World) -> None:
        self.storage, self.layout, self.rank = storage, layout, world.rank
        self.group = world.host_group() if world.size > 1 else None
        self.owners: dict[str, list[tuple[int, Share]]] = {}
        for name, weight in storage.outline.weights.items():
            shares = [(rank, storage.mesh.share(weight, rank)) for rank in range(world.size)]
            self.owners[name] = sorted((x for x in shares if x[1].primary), key=lambda x: x[1].first)

    def pieces(self, entry: Entry) -> Iterator[Tensor]:
        """Yields on rank 0 alone."""
        if entry.name in self.layout.untrained:
            yield from self.layout.untrained[entry.name].pieces() if self.rank == 0 else ()
            return
        part, dtype = self.layout.parts[entry.name], FLOAT_TYPES[entry.dtype]
        for owner, share in self.owners[part.weight.name]:
            held = share.overlap(part.start, math.prod(entry.shape))
            for start in held[::_PIECE] if self.rank in (0, owner) else ():
                count = min(_PIECE, held.stop - start)
                if owner == self.rank:
                    piece = self.storage.shards[part.weight.name].read(start, count).to(dtype)
                else:
                    dist.recv(piece := torch.empty(count, dtype=dtype), owner, self.group)
                if self.rank == 0:
                    yield piece
                else:
                    dist.send(piece.cpu(), 0, self.group)


def export(folder: Path, storage: Storage, layout: Layout, companions: dict[str, bytes], world: World) -> None:
    """All ranks call it, and rank 0 writes."""
    pieces = _Collector(storage, layout, world).pieces
    files = _split_into_files(layout.entries)
    if world.rank:
        for entry in chain(*files.values()):
            next(pieces(entry), None)
        return
    if len(files) > 1:
        weight_map = {entry.name: name for name, entries in files.items() for entry in entries}
        total = sum(entry.nbytes for entry in layout.entries)
        companions = {
            **companions,
            INDEX_FILE: json_bytes({"metadata": {"total_size": total}, "weight_map": weight_map}),
        }

    temporary = folder.with_name(f".{folder.name}")
    try:
        shutil.rmtree(temporary, ignore_errors=True)
        for name, content in companions.items():
            (temporary / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary / name).write_bytes(content)
            _sync(temporary / name)
        for name, entries in files.items():
            write_file(temporary / name, entries, pieces)
        _sync(temporary)
        temporary.rename(folder)
        _sync(folder.parent)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {one_line(error)}. Check that disk, and run again.") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
