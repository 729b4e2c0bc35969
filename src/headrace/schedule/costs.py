"""What a plan's operations ask of the GPU. The simulator and the memory count are given these figures."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.schedule.hardware import Hardware
from headrace.schedule.outline import WeightOutline
from headrace.schedule.placement import Placement
from headrace.schedule.plan import Op
from headrace.schedule.uses import Use


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a use, or the optimizer, asks of the GPU."""

    dense: float = 0  # FLOPs
    grouped: float = 0
    attention: float = 0
    traffic: float = 0  # bytes to and from the GPU's memory
    kernels: int = 0
    transient: int = 0  # the most bytes that it holds at once, beyond what stages have saved
    messages: tuple[int, ...] = ()  # for each of its all-to-alls, the bytes to each other rank

    def seconds(self, hardware: Hardware) -> float:
        flops = (
            self.dense / hardware.dense_efficiency
            + self.grouped / hardware.grouped_efficiency
            + self.attention / hardware.attention_efficiency
        )
        return (
            flops / (hardware.bf16_tflops * 1e12)
            + self.traffic / (hardware.memory_gb_per_s * 1e9 * hardware.memory_efficiency)
            + self.kernels * hardware.kernel_latency_us * 1e-6
        )


@dataclass(frozen=True)
class StageCost:
    """For one micro-batch. The head's `backward` is its whole "loss" use."""

    forward: Work
    backward: Work
    saved: int = 0  # bytes, from forward until backward
    choice: int = 0  # bytes of those that stay under recompute too
    recompute: Work | None = None  # where it differs from `forward`
    saving_only: Work | None = None  # where it differs from `recompute` when nothing reads the result

    def work(self, use: Use) -> Work:
        if use.differentiates:
            return self.backward
        if use.phase != "recompute":
            return self.forward
        return (None if use.passes_on else self.saving_only) or self.recompute or self.forward


@dataclass(frozen=True, kw_only=True)
class Costs:
    stages: Sequence[StageCost]  # in the order of the outline
    value_size: int  # bytes for each element of a weight
    gradient_size: int
    state_size: float
    precise_size: int = 0  # more state for a quantised weight, where there is no master
    block_input: int = 0  # bytes that recompute keeps of each block
    carried: int = 0  # bytes that a micro-batch has between two blocks beside that
    totals: int = 0  # bytes of the step's sums
    # Kernels that run beside compute take its bandwidth, so they are charged to the `sum` and `end` operations.
    norm: Work = Work()
    update: Work = Work()

    def work(self, op: Op) -> Work:
        if op.use is not None:
            return self.stages[op.use.stage].work(op.use)
        return self.norm if op.kind == "sum" else self.update if op.kind == "end" else Work()

    def values(self, weight: WeightOutline) -> float:
        """The bytes for each element of the form that is gathered."""
        width = max(weight.shape[-1], 1)
        return 1 + -(-width // 32) / width if weight.quantized else self.value_size

    def state(self, weight: WeightOutline) -> float:
        return 0 if weight.frozen else self.state_size + self.precise_size * weight.quantized

    def on_host(self, weight: WeightOutline, placement: Placement, copy: str | None = None) -> float:
        """The bytes for each element that the host holds, or that a "load" or a "store" moves."""
        return (
            self.values(weight) * (weight.name in placement.values and not (weight.quantized and copy == "load"))
            + self.gradient_size * (weight.name in placement.gradients and copy != "store")
            + self.state(weight) * (weight.name in placement.state)
        )
