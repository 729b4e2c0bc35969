"""Writes adapters as the one file that PEFT reads, and their optimizer state as that of any other weight."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.checkpoint.formats.peft import ADAPTER_FILE, PeftFormat
from headrace.checkpoint.write.sharded import FolderWrite, ShardWriter
from headrace.checkpoint.write.writer import Staging, Stretch, lay_out, write_at
from headrace.model.core.weight import Weight
from headrace.runtime.dist.context import DistContext
from headrace.runtime.storage import Storage


class AdapterWriter(ShardWriter):
    """The file interleaves the experts of all ranks, so rank 0 collects one weight at a time."""

    def __init__(self, storage: Storage, peft: PeftFormat, world: DistContext) -> None:
        super().__init__(storage, peft.state_layout, world)
        self.peft = peft
        entries = [entry for entries in peft.entries.values() for entry in entries]
        self._file = lay_out(ADAPTER_FILE, [Stretch(entries, list, skip=0)])  # `write` fills it.

    def prepare(self, kinds: Mapping[str, str | None]) -> FolderWrite:
        job = super().prepare({place: kind for place, kind in kinds.items() if kind})
        if self.world.rank == 0:
            job.files.append(self._file)
        return job

    def write(self, folder: Path, job: FolderWrite) -> None:
        super().write(folder, job)
        if self.world.rank > 0:
            for weight in self.peft.entries:
                if (shard := self.storage.shards[weight.name]).share.primary and shard.share.count:
                    dist.send(shard.precise.cpu(), 0, self.world.host_group())
            return
        offset, staging = self._file.offsets[0], Staging()
        with (folder / ADAPTER_FILE).open("r+b", buffering=0) as target:
            for weight in self.peft.entries:
                for data in staging.host_bytes(self.peft.arrange(weight, self._collect(weight)), None):
                    offset = write_at(target.fileno(), data.numpy().data, offset)

    def _collect(self, weight: Weight) -> Tensor:
        storage, values = self.storage, torch.empty(weight.size, dtype=self.peft.dtype)
        for rank in range(self.world.size):
            share = storage.mesh.share(storage.model_graph.weights[weight.name], rank)
            part = values.narrow(0, share.first, share.count)
            if rank == 0:
                part.copy_(storage.shards[weight.name].precise)
            elif share.primary and share.count:
                dist.recv(part, rank, self.world.host_group())
        return values
