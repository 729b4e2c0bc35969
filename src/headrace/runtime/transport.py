"""How a weight arrives and its gradient leaves: through the host link, between ranks, or both. Resident ones stay.

Each call is queued on the current stream and, on a GPU, returns at once. On the CPU it blocks.
"""

import math
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.formats import PLANES
from headrace.kernels.narrow import expand
from headrace.runtime.buffers import Buffers
from headrace.runtime.nccl import all_gather, reduce_scatter
from headrace.runtime.pinned import host_zeros
from headrace.schedule.plan import Op

_Group = dist.ProcessGroup | None


class Transport:
    """A method for each kind of operation that moves a weight, its gradient, its state or a block input."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers, self.shards, storage = buffers, buffers.storage.shards, buffers.storage
        parked = [op.parked for op in buffers.plan.ops if op.kind == "park"]
        shape = torch.Size((len(parked), *buffers.block_input))
        room = host_zeros(shape.numel(), storage.dtypes["value"], storage.device).view(shape)
        self.parked = dict(zip(parked, room, strict=True))

        # Where a quantised weight lands. Its stream expands it before the next one comes, so each needs only one.
        sizes: dict[tuple[str, str], int] = defaultdict(int)
        for op in buffers.plan.ops:
            if op.kind == "gather" and op.region and buffers.plan.lands(op):
                shard = self.shards[str(op.weight)]
                for kind in shard.tensors.keys() & PLANES:
                    sizes[op.stream, kind] = max(sizes[op.stream, kind], shard.entries(kind, op.region.size))
        self.landing = {key: storage.buffer(key, (size,), torch.uint8) for key, size in sizes.items()}

    def _bring(self, name: str, kind: str, whole: Tensor, group: _Group) -> Tensor:
        own = self.shards[name].tensors[kind]
        if kind in self.shards[name].on_host:
            own = self.buffers.own_part(name, whole).copy_(own, non_blocking=True)
        if group:
            all_gather(whole, own, group=group)
        return whole if group else own

    def gather(self, op: Op, group: _Group) -> None:
        assert op.weight and op.region
        shard, region = self.shards[op.weight], self.buffers[op.region]
        if shard.narrow is None:
            self._bring(op.weight, "value", region, group)
        elif shard.narrow.direct:
            for kind, plane in self.buffers.planes(op.weight, op.region).items():
                self._bring(op.weight, kind, plane, group)
        elif len(region):
            landed = []
            for kind in shard.narrow.planes:
                room = self.landing.get((op.stream, kind), shard.tensors[kind])
                landed.append(self._bring(op.weight, kind, room[: shard.entries(kind, len(region))], group))
            expand(region, shard.narrow.format, shard.narrow.width, landed)

    def reduce_scatter(self, op: Op, group: _Group) -> None:
        """Sums the ranks' regions into the shard's gradient, or onto it."""
        assert op.weight and op.region
        region, total = self.buffers[op.region], self.buffers.gradient(op)
        if len(padding := region[math.prod(self.shards[op.weight].share.shape) :]):
            padding.zero_()  # No stage writes it, and the buffer held another weight's gradient before.
        adds = not (op.starts or op.sums)
        own = self.buffers.own(op.weight, op.region) if adds else total
        reduce_scatter(own, region, group=group)
        if adds:
            total += own

    def all_reduce(self, op: Op, group: _Group) -> None:
        dist.all_reduce(self.buffers.gradient(op), group=group)

    def evict(self, op: Op, group: _Group) -> None:
        self.shards[str(op.weight)].tensors["gradient"].copy_(self.buffers.gradient(op), non_blocking=True)

    def park(self, op: Op, group: _Group) -> None:
        assert op.region
        self.parked[op.parked].copy_(self.buffers[op.region], non_blocking=True)

    def fetch(self, op: Op, group: _Group) -> None:
        assert op.region
        self.buffers[op.region].copy_(self.parked[op.parked], non_blocking=True)

    def load(self, op: Op, group: _Group) -> None:
        assert op.weight and op.part
        for kind, staged in self.buffers.staged(op).items():
            if kind not in PLANES:  # The update makes these anew.
                staged.copy_(self.shards[op.weight].piece(kind, op.part), non_blocking=True)

    def store(self, op: Op, group: _Group) -> None:
        assert op.weight and op.part
        for kind, staged in self.buffers.staged(op).items():
            if kind != "gradient":
                self.shards[op.weight].piece(kind, op.part).copy_(staged, non_blocking=True)
