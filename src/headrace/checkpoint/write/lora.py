"""The writers of a LoRA run: its adapters as PEFT reads them, and the base model with the adapters merged in.

It works on the host, a bounded piece at a time.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.checkpoint.formats.hf_files import ADAPTER_FILE
from headrace.checkpoint.formats.tensor_files import StoredTensor
from headrace.checkpoint.names.layout import Layout
from headrace.checkpoint.names.peft import PeftFormat
from headrace.checkpoint.read.load import read_weight
from headrace.checkpoint.read.lora_merge import LoraMerge
from headrace.checkpoint.write import writer
from headrace.checkpoint.write.gather import gather_weight
from headrace.checkpoint.write.ownership import WriteItem
from headrace.checkpoint.write.sharded import FolderWrite, ShardWriter
from headrace.checkpoint.write.writer import Staging, TensorGroup, plan_file, write_at
from headrace.errors import UserError
from headrace.model.core.weight import Weight
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.storage import Storage


class AdapterWriter(ShardWriter):
    """Writes adapters as PEFT's one file, and their optimizer state as that of any other weight.

    The file interleaves the experts of all ranks, so rank 0 collects one weight at a time.
    """

    def __init__(self, storage: Storage, peft: PeftFormat, world: DistContext) -> None:
        super().__init__(storage, peft.state_layout, world)
        self.peft = peft
        entries = [entry for entries in peft.entries.values() for entry in entries]
        self._file = plan_file(ADAPTER_FILE, [TensorGroup(entries, list, skip=0)])  # `write` fills it.

    def prepare(self, kinds: Mapping[str, str | None]) -> FolderWrite:
        job = super().prepare({place: kind for place, kind in kinds.items() if kind})
        if self.world.rank == 0:
            job.files.append(self._file)
        return job

    def write(self, folder: Path, job: FolderWrite) -> None:
        super().write(folder, job)
        if self.world.rank > 0:
            for weight in self.peft.entries:
                shard = self.storage.shards[weight.name]
                if shard.share.primary and shard.share.count:
                    dist.send(shard.precise.cpu(), 0, self.world.host_group())
            return
        offset = self._file.offsets[0]
        staging = Staging()
        with (folder / ADAPTER_FILE).open("r+b", buffering=0) as target:
            for weight in self.peft.entries:
                for data in staging.host_bytes(self.peft.arrange(weight, self._collect(weight)), None):
                    offset = write_at(target.fileno(), data.numpy().data, offset)

    def _collect(self, weight: Weight) -> Tensor:
        storage = self.storage
        values = torch.empty(weight.size, dtype=self.peft.dtype)
        for rank in range(self.world.size):
            share = storage.mesh.share(storage.model_graph.weights[weight.name], rank)
            part = values.narrow(0, share.first, share.count)
            if rank == 0:
                part.copy_(storage.shards[weight.name].precise)
            elif share.primary and share.count:
                dist.recv(part, rank, self.world.host_group())
        return values


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


class MergingWriter(ShardWriter):
    """Writes the merged model on the host, a bounded piece at a time.

    Every rank holds all adapters while it writes, since their shards do not match the base's.
    """

    def __init__(
        self, storage: Storage, layout: Layout, peft: PeftFormat, fingerprint: str | None, world: DistContext
    ) -> None:
        super().__init__(storage, layout, world)
        self.peft = peft
        self._fingerprint = fingerprint
        self._adapters: dict[Weight, Tensor] = {}
        self._first_stamp = self._stamp()

    def prepare(self, kinds: Mapping[str, str | None]) -> FolderWrite:
        self._open_adapters()
        return super().prepare(kinds)

    def _open_adapters(self) -> None:
        self._adapters = {weight: gather_weight(self.storage, weight, self.world) for weight in self.peft.entries}

    def write(self, folder: Path, job: FolderWrite) -> None:
        super().write(folder, job)
        self._adapters = {}
        if self._stamp() != self._first_stamp:
            raise self._changed()

    def _values(self, item: WriteItem, elements: range, kind: str | None, dtype: torch.dtype) -> Iterator[Tensor]:
        adapted = self.peft.adapted.get(item.weight)
        size = writer.BUFFER_BYTES // dtype.itemsize
        merge = LoraMerge(adapted, self._read, self._fingerprint) if adapted else None
        for start in range(0, len(elements), size):
            part = elements[start : start + size]
            base = self._base(item, part, dtype).to(dtype)  # as it would leave without an adapter
            yield merge.apply(base, part.start, dtype) if merge else base

    def _read(self, weight: Weight) -> Tensor:
        return self._adapters[weight]

    def _base(self, item: WriteItem, elements: range, dtype: torch.dtype) -> Tensor:
        """The base's values. Where the run holds the source's values rounded or quantised, they are read again."""
        shard = self.storage.shards[item.weight]
        if shard.quantized_only and self.layout.stored:
            return self._source(item, elements)
        held = shard.read(elements.start, len(elements)).cpu()
        if shard.quantized_only or torch.promote_types(held.dtype, dtype) == held.dtype:
            return held
        values = self._source(item, elements)
        if not _same(values.to(held.dtype), held):
            raise self._changed()
        return values

    def _source(self, item: WriteItem, elements: range) -> Tensor:
        try:
            return read_weight(self.layout, (self.layout.segments[entry.name] for entry in item.entries), elements)
        except OSError as error:
            raise self._changed() from error

    def _stamp(self) -> list[tuple[int, int]]:
        """The source files' sizes and times. They reveal a change where quantised weights cannot be compared."""
        if not any(shard.quantized_only for shard in self.storage.shards.values()):
            return []
        try:
            return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, self.layout.files)]
        except OSError as error:
            raise self._changed() from error

    def _changed(self) -> UserError:
        return UserError(
            f"The model in {min(self.layout.files).parent} has changed or gone during the run, {self._remedy}"
        )

    @property
    def _remedy(self) -> str:
        return "so it cannot be merged with the adapters. `save` them, or restore the model."


class PublishedMergingWriter(MergingWriter):
    """A merging writer that reads one adapter at a time from `folder`, where they have just been published."""

    def __init__(
        self,
        storage: Storage,
        layout: Layout,
        peft: PeftFormat,
        fingerprint: str | None,
        folder: Path,
        world: DistContext,
    ) -> None:
        self.folder = folder
        self._stored: dict[str, StoredTensor] = {}
        super().__init__(storage, layout, peft, fingerprint, world)

    def _open_adapters(self) -> None:
        list(self.folder.parent.iterdir())  # Listing refreshes a network client's cache.
        self._stored = self.peft.open(self.folder)

    def _read(self, weight: Weight) -> Tensor:
        values = self.peft.read(weight, self._stored)
        shard = self.storage.shards[weight.name]
        if not _same(values.flatten().narrow(0, shard.share.first, shard.share.count), shard.precise.cpu()):
            raise UserError(
                f"Rank {self.world.rank} finds another adapter in {self.folder} than this run wrote. "
                "Check that all nodes see the same files there, and pass --resume."
            )
        return values

    @property
    def _remedy(self) -> str:
        return (
            f"so it cannot be merged with {self.folder}, which is complete. "
            "Restore the model, and merge the two with PEFT or --resume."
        )
