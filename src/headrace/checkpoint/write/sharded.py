"""Writes tensors from the shards of all ranks. Each rank writes final files, so nothing needs consolidating."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.checkpoint.formats.tensor_files import TYPES, Entry
from headrace.checkpoint.names.layout import Layout, state_range
from headrace.checkpoint.read.load import dequantization_residual
from headrace.checkpoint.write import writer
from headrace.checkpoint.write.ownership import WriteItem, assign_owners
from headrace.checkpoint.write.writer import (
    File,
    Staging,
    TensorGroup,
    file_names,
    index_of,
    plan_file,
    split_by_size,
    write_at,
)
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.storage import Storage
from headrace.runtime.streams import gc_paused


class _Outgoing(NamedTuple):
    values: Iterable[Tensor]
    dtype: torch.dtype
    dither: int | None

    def host_bytes(self, staging: Staging) -> Iterator[Tensor]:
        offset = self.dither
        for piece in self.values:
            yield from staging.host_bytes(piece, self.dtype, offset)
            offset = None if offset is None else offset + len(piece)


class _Incoming(NamedTuple):
    file: str
    offset: int
    nbytes: int


@dataclass
class FolderWrite:
    """One rank's part in writing a folder."""

    files: list[File] = field(default_factory=list)
    contents: dict[str, dict[str, list[Entry]]] = field(default_factory=dict)  # of all ranks' files, by subfolder
    outgoing: dict[int, list[_Outgoing]] = field(default_factory=lambda: defaultdict(list))  # by rank
    incoming: dict[int, list[_Incoming]] = field(default_factory=lambda: defaultdict(list))

    def indexes(self) -> dict[str, bytes]:
        return {
            subfolder + name: text
            for subfolder, files in self.contents.items()
            for name, text in index_of(files).items()
        }


def _hold_untrained(layout: Layout, world: DistContext) -> list[tuple[int, TensorGroup]]:
    """The untrained tensors, each with the one rank that holds it.

    They are read now, since the source may be gone by the time of a save.
    """
    groups = []
    load = [0] * world.size
    for stored in layout.untrained.values():
        owner = load.index(min(load))
        load[owner] += stored.entry.nbytes
        groups.append((owner, TensorGroup([stored.entry], (list(stored.pieces()) if owner == world.rank else []).copy)))
    return groups


class ShardWriter:
    def __init__(self, storage: Storage, layout: Layout, world: DistContext) -> None:
        self.storage = storage
        self.layout = layout
        self.world = world
        with gc_paused():
            self.assigned = assign_owners(layout, storage.model_graph, storage.mesh)
        self._untrained = _hold_untrained(layout, world)
        self._residuals = self._hold_residuals() if storage.dtypes["value"] == torch.float32 else {}

    def _hold_residuals(self) -> dict[tuple[str, range], Tensor | None]:
        """The dequantization residuals of the trained ranges that this rank writes.

        They too are read before the source can go.
        """
        residuals = {}
        for item in self.assigned:
            parts = [self.layout.segments[entry.name] for entry in item.entries]
            for rank, elements in item.sources:
                if rank == self.world.rank and self.storage.shards[item.weight].dither is not None:
                    residuals[item.weight, elements] = dequantization_residual(self.layout, parts, elements)
        return residuals

    def prepare(self, kinds: Mapping[str, str | None]) -> FolderWrite:
        """Plans this rank's part in writing a folder.

        `kinds` says what each subfolder gets: one of the storage's tensors as it is, or for None the model itself.

        A subfolder's name is empty or ends in a slash.
        """
        job = FolderWrite()
        with gc_paused():  # Thousands of small objects could set off a full collection, which can take seconds.
            for subfolder, kind in kinds.items():
                self._prepare(job, subfolder, kind)
        return job

    def _in_state_units(self, item: WriteItem, kind: str | None) -> WriteItem:
        """The item with its ranges counted in entries of that kind of state."""
        weight = self.layout.segments[item.entries[0].name].weight
        sources = [(rank, state_range(kind, part, weight)) for rank, part in item.sources]
        return item._replace(elements=state_range(kind, item.elements, weight), sources=sources)

    def _values(self, item: WriteItem, elements: range, kind: str | None, dtype: torch.dtype) -> Iterator[Tensor]:
        """The values of a range, in pieces.

        Every piece but the last fills whole buffers, since another rank may be receiving them.
        """
        shard = self.storage.shards[item.weight]
        # The value is the master, already in the dtype that is wanted.
        rounded = kind is None and "master" in shard.tensors and self.storage.dtypes["value"] == dtype
        values = shard.read(elements.start, len(elements), "value" if rounded else kind)
        residual = None if kind else self._residuals.get((item.weight, elements))
        yield values if residual is None else values.cpu() - residual

    def _dither(self, item: WriteItem, element: int, kind: str | None) -> int | None:
        return None if kind else self.storage.shards[item.weight].dither_at(element)

    def _tensor_group(self, item: WriteItem, kind: str | None) -> TensorGroup:
        dtype = TYPES[item.entries[0].dtype] if kind is None else self.storage.dtypes[kind]
        entries = [self.layout.segments[x.name].state_entry(kind, dtype) if kind else x for x in item.entries]
        own = [part for rank, part in item.sources if rank == item.owner]
        skip = (own[0].start - item.elements.start) * dtype.itemsize if len(item.sources) > 1 else None
        dither = self._dither(item, item.elements.start, kind)
        return TensorGroup(
            entries, lambda: (x for part in own for x in self._values(item, part, kind, dtype)), dtype, skip, dither
        )

    def _prepare(self, job: FolderWrite, subfolder: str, kind: str | None) -> None:
        held = (self.layout if kind is None else self.layout.with_state(kind)).segments
        assigned = [self._in_state_units(x, kind) for x in self.assigned if x.entries[0].name in held]
        rank = self.world.rank
        groups = [self._tensor_group(item, kind) for item in assigned]
        by_owner: list[list[TensorGroup]] = [[] for _ in range(self.world.size)]
        for item, group in zip(assigned, groups, strict=True):
            by_owner[item.owner].append(group)
        if kind is None:
            for owner, group in self._untrained:
                by_owner[owner].append(group)
        files = [
            (owner, owned[indices.start : indices.stop])
            for owner, owned in enumerate(by_owner)
            for indices in split_by_size([group.nbytes for group in owned])
        ]

        job.contents[subfolder] = {}
        starts: dict[str, tuple[str, int]] = {}  # The file and offset of each own group, by its first tensor.
        for name, (owner, members) in zip(file_names(len(files)), files, strict=True):
            job.contents[subfolder][name] = [entry for group in members for entry in group.entries]
            if owner == rank:
                file = plan_file(subfolder + name, members)
                job.files.append(file)
                starts |= {
                    group.entries[0].name: (file.name, x) for group, x in zip(file.groups, file.offsets, strict=False)
                }

        for item, group in zip(assigned, groups, strict=True):
            for source, part in item.sources:
                assert group.dtype is not None
                if item.owner == rank != source:
                    name, start = starts[group.entries[0].name]
                    offset = start + (part.start - item.elements.start) * group.dtype.itemsize
                    job.incoming[source].append(_Incoming(name, offset, len(part) * group.dtype.itemsize))
                elif source == rank != item.owner:
                    values = self._values(item, part, kind, group.dtype)
                    job.outgoing[item.owner].append(
                        _Outgoing(values, group.dtype, self._dither(item, part.start, kind))
                    )

    def write(self, folder: Path, job: FolderWrite) -> None:
        """Writes this rank's files.

        Collective: all ranks must call it. When it returns, this rank's shards may change again.
        """
        writer.write_files(folder, job.files, lambda staging: self._stream(folder, job, staging))

    def _stream(self, folder: Path, job: FolderWrite, staging: Staging) -> None:
        """Moves the parts of tensors that span ranks. In each round, every rank sends to one and receives from one."""
        rank = self.world.rank
        size = self.world.size
        for distance in range(1, size):
            to = (rank + distance) % size
            origin = (rank - distance) % size
            group = self.world.host_group()
            sends = (data for outgoing in job.outgoing[to] for data in outgoing.host_bytes(staging))
            for data, piece in zip_longest(sends, _pieces(job.incoming[origin])):
                sending = None if data is None else dist.isend(data, to, group)
                if piece is not None:
                    received = torch.empty(piece.nbytes, dtype=torch.uint8)
                    dist.recv(received, origin, group)
                    with (folder / piece.file).open("r+b", buffering=0) as target:
                        write_at(target.fileno(), received.numpy().data, piece.offset)
                if sending is not None:
                    sending.wait()


def _pieces(parts: list[_Incoming]) -> Iterator[_Incoming]:
    """The incoming ranges, cut as the sender's staging cuts them."""
    for file, offset, nbytes in parts:
        for start in range(0, nbytes, writer.BUFFER_BYTES):
            yield _Incoming(file, offset + start, min(writer.BUFFER_BYTES, nbytes - start))
