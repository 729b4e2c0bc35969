"""The transport: how a weight arrives and its gradient leaves, through the host link, between ranks, or both.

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
from headrace.runtime.distributed.nccl import all_gather_together, reduce_scatter
from headrace.runtime.storage import host_zeros
from headrace.schedule.plan import Op

_Group = dist.ProcessGroup | None
_ALIGNMENT = 16  # bytes


class Transport:
    """Performs each kind of operation that moves a weight, its gradient, its state or a block input."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self.shards = buffers.storage.shards
        storage = buffers.storage
        keys = [op.input_key for op in buffers.plan.ops if op.kind == "offload"]
        shape = torch.Size((len(keys), *buffers.input_shape))
        pinned = host_zeros(shape.numel(), storage.dtypes["value"], storage.device).view(shape)
        self.host_inputs = dict(zip(keys, pinned, strict=True))

        # Where quantised weights land. Their stream dequantises them before the next come, so each needs only one.
        sizes: dict[tuple[str, str], int] = defaultdict(int)
        for gathers in buffers.plan.gathers.values():
            for (_, kind), extent in self._landing_slices(gathers).items():
                sizes[gathers[0].stream, kind] = max(sizes[gathers[0].stream, kind], extent.stop)
        self.landing = {key: storage.buffer(key, (size,), torch.uint8) for key, size in sizes.items()}
        # An unsharded weight lands in the same place for each of its gathers.
        self._gather_of = {op.weight: op for op in buffers.plan.ops if op.kind == "gather"}

    def perform(self, op: Op, group: _Group) -> None:
        match op.kind:
            case "land":
                self.land(op)
            case "gather":
                self.gather(op, group)
            case "reduce_scatter":
                self.reduce_scatter(op, group)
            case "all_reduce":
                dist.all_reduce(self.buffers.gradient(op), group=group)
            case "evict":
                self.evict(op)
            case "offload":
                self.offload(op)
            case "reload":
                self.reload(op)
            case "load":
                self.load(op)
            case "store":
                self.store(op)
            case _:
                raise AssertionError(f"{op.kind} is no operation of the transport.")

    def _landing_slices(self, gathers: Sequence[Op]) -> dict[tuple[int, str], slice]:
        """The place of each quantised tensor in its landing buffer, by operation and kind."""
        slices = {}
        ends = dict.fromkeys(QDATA_KINDS, 0)
        for op in filter(self.buffers.plan.lands, gathers):
            shard = self.shards[op.weight_name]
            for kind in shard.quant.qdata if shard.quant and op.region else ():
                size = shard.numel(kind, op.region.size if op.region else 0)
                slices[op.id, kind] = slice(ends[kind], ends[kind] + size)
                ends[kind] += size + -size % _ALIGNMENT
        return slices

    def _destinations(self, op: Op, slices: Mapping[tuple[int, str], slice]) -> dict[str, Tensor]:
        """The tensors that a gather fills, by kind. Quantised data that need not travel is read where it is."""
        assert op.weight and op.region
        shard = self.shards[op.weight]
        if shard.quant is None:
            return {"value": self.buffers[op.region]}
        if shard.quant.direct:
            return self.buffers.quant_tensors(op.weight, op.region)
        if not self.buffers.plan.lands(op):
            return {kind: shard.tensors[kind] for kind in shard.quant.qdata}
        return {kind: self.landing[op.stream, kind][slices[op.id, kind]] for kind in shard.quant.qdata}

    def _own(self, name: str, kind: str, whole: Tensor) -> Tensor:
        """This rank's part, on the device."""
        own = self.shards[name].tensors[kind]
        on_host = kind in self.shards[name].on_host
        return self.buffers.own_part(name, whole).copy_(own, non_blocking=True) if on_host else own

    def land(self, op: Op) -> None:
        gather = self._gather_of[op.weight]
        for kind, landing in self._destinations(gather, self._landing_slices([gather])).items():
            landing.copy_(self.shards[op.weight_name].tensors[kind], non_blocking=True)

    def gather(self, op: Op, group: _Group) -> None:
        """All-gathers weights, and dequantises them. The first of those that are coalesced does the work of all."""
        gathers = [x for x in self.buffers.plan.gathers.get(op.id, ()) if x.region and x.region.size]
        slices = self._landing_slices(gathers)
        wholes = [self._destinations(each, slices) for each in gathers]
        pairs = [
            (whole, self._own(each.weight_name, kind, whole))
            for each, by_kind in zip(gathers, wholes, strict=True)
            if group or not self.buffers.plan.lands(each)
            for kind, whole in by_kind.items()
        ]
        if group and pairs:
            all_gather_together(pairs, group)
        for each, by_kind in zip(gathers, wholes, strict=True):
            quant = self.shards[each.weight_name].quant
            if quant and not quant.direct and each.region:
                dequantize(self.buffers[each.region], quant.format, quant.width, list(by_kind.values()))

    def reduce_scatter(self, op: Op, group: _Group) -> None:
        """Sums the ranks' regions into the shard's gradient, or onto it."""
        assert op.weight and op.region
        region = self.buffers[op.region]
        total = self.buffers.gradient(op)
        padding = region[math.prod(self.shards[op.weight].share.shape) :]
        if len(padding):
            padding.zero_()  # No stage writes it, and the buffer held another weight's gradient before.
        adds = not (op.starts or op.sums)
        own = self.buffers.own(op.weight, op.region) if adds else total
        reduce_scatter(own, region, group=group)
        if adds:
            total += own

    def evict(self, op: Op) -> None:
        self.shards[op.weight_name].tensors["gradient"].copy_(self.buffers.gradient(op), non_blocking=True)

    def offload(self, op: Op) -> None:
        assert op.region
        self.host_inputs[op.input_key].copy_(self.buffers[op.region], non_blocking=True)

    def reload(self, op: Op) -> None:
        assert op.region
        self.buffers[op.region].copy_(self.host_inputs[op.input_key], non_blocking=True)

    def load(self, op: Op) -> None:
        assert op.weight and op.part
        for kind, staged in self.buffers.staged(op).items():
            if kind not in QDATA_KINDS:  # The update makes these anew.
                staged.copy_(self.shards[op.weight].piece(kind, op.part), non_blocking=True)

    def store(self, op: Op) -> None:
        assert op.weight and op.part
        for kind, staged in self.buffers.staged(op).items():
            if kind != "gradient":
                self.shards[op.weight].piece(kind, op.part).copy_(staged, non_blocking=True)
