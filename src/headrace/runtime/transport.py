"""How a weight arrives and its gradient leaves: through the host link, between ranks, or both. Resident ones stay.

Each call is queued on the current stream and, on a GPU, returns at once. On the CPU it blocks.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.base.quant_formats import QDATA_KINDS
from headrace.kernels.quant.weight_formats import dequantize
from headrace.runtime.buffers import Buffers
from headrace.runtime.dist.nccl import all_gather_together, reduce_scatter
from headrace.runtime.storage import host_zeros
from headrace.schedule.plan import Op

_Group = dist.ProcessGroup | None
_ALIGNMENT = 16  # bytes


class Transport:
    """A method for each kind of operation that moves a weight, its gradient, its state or a block input."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers, self.shards, storage = buffers, buffers.storage.shards, buffers.storage
        parked = [op.parked for op in buffers.plan.ops if op.kind == "offload"]
        shape = torch.Size((len(parked), *buffers.block_input))
        room = host_zeros(shape.numel(), storage.dtypes["value"], storage.device).view(shape)
        self.parked = dict(zip(parked, room, strict=True))

        # Where quantised weights land. Their stream expands them before the next ones come, so each needs only one.
        sizes: dict[tuple[str, str], int] = defaultdict(int)
        for gathers in buffers.plan.gathers.values():
            for (_, kind), span in self._landing_spans(gathers).items():
                sizes[gathers[0].stream, kind] = max(sizes[gathers[0].stream, kind], span.stop)
        self.landing = {key: storage.buffer(key, (size,), torch.uint8) for key, size in sizes.items()}

    def _landing_spans(self, gathers: Sequence[Op]) -> dict[tuple[int, str], slice]:
        """By operation and plane."""
        spans, ends = {}, dict.fromkeys(QDATA_KINDS, 0)
        for op in filter(self.buffers.plan.lands, gathers):
            shard = self.shards[str(op.weight)]
            for kind in shard.quant.qdata if shard.quant and op.region else ():
                size = shard.numel(kind, op.region.size if op.region else 0)
                spans[op.id, kind] = slice(ends[kind], ends[kind] + size)
                ends[kind] += size + -size % _ALIGNMENT
        return spans

    def _destinations(self, op: Op, spans: Mapping[tuple[int, str], slice]) -> dict[str, Tensor]:
        """By kind. Planes that need not travel are expanded from where they are."""
        assert op.weight and op.region
        shard = self.shards[op.weight]
        if shard.quant is None:
            return {"value": self.buffers[op.region]}
        if shard.quant.direct:
            return self.buffers.planes(op.weight, op.region)
        if not self.buffers.plan.lands(op):
            return {kind: shard.tensors[kind] for kind in shard.quant.qdata}
        return {kind: self.landing[op.stream, kind][spans[op.id, kind]] for kind in shard.quant.qdata}

    def _own(self, name: str, kind: str, whole: Tensor) -> Tensor:
        """This rank's part, on the device."""
        own = self.shards[name].tensors[kind]
        on_host = kind in self.shards[name].on_host
        return self.buffers.own_part(name, whole).copy_(own, non_blocking=True) if on_host else own

    def gather(self, op: Op, group: _Group) -> None:
        """The first of those that travel together does the work of all."""
        gathers = [x for x in self.buffers.plan.gathers.get(op.id, ()) if x.region and x.region.size]
        spans = self._landing_spans(gathers)
        wholes = [self._destinations(each, spans) for each in gathers]
        pairs = [
            (whole, self._own(str(each.weight), kind, whole))
            for each, found in zip(gathers, wholes, strict=True)
            for kind, whole in found.items()
        ]
        if group and pairs:
            all_gather_together(pairs, group)
        for each, found in zip(gathers, wholes, strict=True):
            if (form := self.shards[str(each.weight)].quant) and not form.direct and each.region:
                dequantize(self.buffers[each.region], form.format, form.width, list(found.values()))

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

    def offload(self, op: Op, group: _Group) -> None:
        assert op.region
        self.parked[op.parked].copy_(self.buffers[op.region], non_blocking=True)

    def reload(self, op: Op, group: _Group) -> None:
        assert op.region
        self.buffers[op.region].copy_(self.parked[op.parked], non_blocking=True)

    def load(self, op: Op, group: _Group) -> None:
        assert op.weight and op.part
        for kind, staged in self.buffers.staged(op).items():
            if kind not in QDATA_KINDS:  # The update makes these anew.
                staged.copy_(self.shards[op.weight].piece(kind, op.part), non_blocking=True)

    def store(self, op: Op, group: _Group) -> None:
        assert op.weight and op.part
        for kind, staged in self.buffers.staged(op).items():
            if kind != "gradient":
                self.shards[op.weight].piece(kind, op.part).copy_(staged, non_blocking=True)
