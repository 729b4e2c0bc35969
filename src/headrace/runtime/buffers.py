"""A plan's fixed tensors on the device: the chains' buffers, and the sums of a step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from headrace.model.core.batch import LossSums
from headrace.model.spec import Spec
from headrace.runtime.moe.token_dispatcher import Capacity
from headrace.runtime.storage import Storage
from headrace.schedule.mesh import groups_of
from headrace.schedule.plan import Op, Plan, Region

_ALIGNMENT = 256  # bytes


class Buffers:
    """The chains' buffers, indexed by a plan's regions.

    `input_shape` is that of the residual stream. A state slot is plain bytes, which each part divides anew.
    """

    def __init__(self, plan: Plan, storage: Storage, rank: int, input_shape: tuple[int, ...]) -> None:
        self.plan = plan
        self.storage = storage
        self.rank = rank
        self.input_shape = input_shape
        sizes = {buffer: 0 if buffer.holds == "state" else size for buffer, size in plan.buffers.items()}
        for op in plan.ops:
            if op.kind == "load" and op.region:
                sizes[op.region.buffer] = max(
                    sizes[op.region.buffer], *(x.stop for x in self._state_slices(op).values())
                )
        dtypes = {"gradients": storage.dtypes.get("gradient"), "state": torch.uint8}
        self.tensors = {
            buffer: storage.buffer(
                buffer,
                (size, *input_shape) if buffer.holds == "inputs" else (size,),
                dtypes.get(buffer.holds) or storage.dtypes["value"],
            )
            for buffer, size in sizes.items()
        }

    def __getitem__(self, region: Region) -> Tensor:
        tensor = self.tensors[region.buffer]
        if region.buffer.holds == "state":
            return tensor
        return tensor[region.start] if region.buffer.holds == "inputs" else tensor.narrow(0, region.start, region.size)

    def quant_tensors(self, name: str, region: Region) -> dict[str, Tensor]:
        """The codes and scales of a weight that stays quantised in its region."""
        shard = self.storage.shards[name]
        assert shard.quant is not None
        raw = self[region].view(torch.uint8)
        return {kind: raw[extent] for kind, extent in shard.quant.packed(shard.share.size * shard.share.shards).items()}

    def own(self, name: str, region: Region) -> Tensor:
        """This rank's shard of the weight, or of its gradient, within a region."""
        return self.own_part(name, self[region])

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        group = groups_of(self.plan.model_graph.weights[name])[0]
        return (
            whole.tensor_split(self.plan.mesh.size(group))[self.plan.mesh.index(group, self.rank)] if group else whole
        )

    def gradient(self, op: Op) -> Tensor:
        """The sum of the shard's gradient on the GPU."""
        name = op.weight_name
        return self.own(name, op.sums) if op.sums else self.storage.gradient(name)

    def _state_slices(self, op: Op) -> dict[str, slice]:
        shard = self.storage.shards[op.weight_name]
        slices = {}
        start = 0
        for kind in sorted(shard.on_host):
            size = shard.numel(kind, len(op.part or ())) * shard.tensors[kind].itemsize
            slices[kind] = slice(start, start + size)
            start += -(-size // _ALIGNMENT) * _ALIGNMENT
        return slices

    def staged(self, op: Op) -> Mapping[str, Tensor]:
        """The GPU's copies of what the host holds of the operation's part, by kind."""
        if op.region is None:
            return {}
        held = self.storage.shards[op.weight_name].tensors
        return {kind: self[op.region][extent].view(held[kind].dtype) for kind, extent in self._state_slices(op).items()}


_MAX_METRICS = 4  # of an objective


def _sizes(spec: Spec, ranks: int) -> list[int]:
    return [4, _MAX_METRICS, 2 * ranks, len(spec.trained_blocks) * spec.experts]


class StepSums:
    """Everything that a step sums over its ranks, as views of one tensor, so that one all-reduce serves.

    `flat` is fp64, and so holds counts exactly.
    """

    def __init__(self, flat: Tensor, spec: Spec, ranks: int) -> None:
        self.flat = flat
        self._spec = spec
        self._ranks = ranks
        scalars, metrics, demand, assignments = flat.split(_sizes(spec, ranks))
        by_layer = assignments.view(len(spec.trained_blocks), spec.experts)
        self.loss_sums = LossSums(scalars[0], scalars[1], scalars[2], by_layer, metrics)
        self.grad_norm_sq = scalars[3]
        self.demand = demand.view(ranks, 2)  # Each rank fills its own row, so the sum lists them all.

    @classmethod
    def zeros(cls, spec: Spec, ranks: int, device: torch.device) -> "StepSums":
        return cls(torch.zeros(sum(_sizes(spec, ranks)), dtype=torch.float64, device=device), spec, ranks)

    def to_host(self) -> "StepSums":
        """A copy that is valid once the current stream has got this far."""
        return StepSums(self.flat.to("cpu", non_blocking=True, copy=True), self._spec, self._ranks)

    def exceeds(self, capacity: Capacity) -> Tensor:
        return ((self.demand[:, 0] > capacity.tokens_per_peer) | (self.demand[:, 1] > capacity.assignments)).any()

    def max_demand(self) -> Capacity:
        return Capacity(*map(int, self.demand.amax(0).tolist()))
