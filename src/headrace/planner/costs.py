"""The cost model: what a plan's operations ask of the GPU. The simulator and the memory count take these figures."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headrace.base.cost import StageCost, Work
from headrace.planner.hardware import Hardware
from headrace.planner.images import ImageCosts
from headrace.schedule.model_graph import WeightNode
from headrace.schedule.placement import Placement
from headrace.schedule.plan import Op
from headrace.schedule.uses import Use

_less = functools.lru_cache(maxsize=256)(Work.less)  # Layers repeat their costs.


def seconds(work: Work, hardware: Hardware) -> float:
    """The time that the work's kernels take on this hardware."""
    flops = (
        work.dense / hardware.dense_efficiency
        + work.grouped / hardware.grouped_efficiency
        + work.fp8 / (2 * hardware.fp8_efficiency)
        + work.attention / hardware.attention_efficiency
    )
    return (
        flops / (hardware.bf16_tflops * 1e12)
        + work.traffic / (hardware.memory_gb_per_s * 1e9 * hardware.memory_efficiency)
        + work.kernels * hardware.kernel_latency_us * 1e-6
    )


def work_of(use: Use, cost: StageCost) -> Work:
    """The work of one use of a stage."""
    if use.transpose_cache in ("reads", "frees"):
        return replace(cost.backward, traffic=cost.backward.traffic - 2 * cost.backward.transposed)
    if use.differentiates:
        return cost.backward
    if use.phase != "recompute":
        return cost.forward
    work = (None if use.passes_on else cost.saving_only) or cost.recompute or cost.forward
    if use.keeps_attention and cost.from_attention_output:
        work = cost.from_attention_output
    return _less(work, cost.output_work) if use.keeps_output else work


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The work of each stage, and the bytes of all else that a step holds or moves."""

    stages: Sequence[StageCost]  # in the order of the model graph
    value_size: int  # bytes for each element of a weight
    gradient_size: int
    state_size: float
    variance_size: int = 0  # of `state_size`, the second moment, which Muon's weights lack
    precise_size: int = 0  # more state for a quantised weight, where there is no master
    block_input: int = 0  # bytes that recompute keeps of each block
    embedded: int = 0  # bytes that a micro-batch looks up in the embedding
    carried: int = 0  # bytes that a micro-batch has between two blocks beside that
    columns: int = 0  # bytes that a micro-batch has for its objective
    exchange_buffer: int = 0  # bytes that the token dispatcher keeps
    workspace: int = 0  # bytes that Muon's updates share
    step_sums: int = 0  # bytes of the step's sums
    images: ImageCosts = ImageCosts()  # Their work is in the embedding's forward.
    # Kernels that run beside compute take its bandwidth, so they are charged to the `sum` and `end` operations.
    norm: Work = Work()
    update: Work = Work()

    def work(self, op: Op) -> Work:
        if op.use is not None:
            work = work_of(op.use, self.stages[op.use.stage])
            return replace(work, kernels=max(work.kernels - len(op.defers), 0)) if op.defers else work
        if op.kind == "sum":  # A step that defers gradients has idle time, which hides their launches and their norm.
            return Work() if op.frees else self.norm
        return self.update if op.kind == "end" else Work()

    def values(self, weight: WeightNode) -> float:
        """The bytes for each element of the form that is gathered."""
        return weight.quant.element_bytes if weight.quant else self.value_size

    def state(self, weight: WeightNode) -> float:
        """The bytes of optimizer state for each element."""
        if weight.frozen:
            return 0
        size = self.state_size - self.variance_size if weight.muon else self.state_size
        return size + self.precise_size if weight.quantized else size

    def on_host(self, weight: WeightNode, placement: Placement, copy: str | None = None) -> float:
        """The bytes for each element that the host holds, or that a "load" or a "store" moves."""
        size = 0.0
        if placement.holds_on_host(weight) and not (weight.quantized and copy == "load"):
            size += self.values(weight)
        if weight.name in placement.gradients and copy != "store":
            size += self.gradient_size
        if weight.name in placement.state:
            size += self.state(weight)
        return size
