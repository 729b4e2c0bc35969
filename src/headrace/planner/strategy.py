"""A strategy: one way to run a step, with its plan and its memory."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from headrace.planner.costs import Costs
from headrace.planner.machine import Machine
from headrace.planner.memory import Memory, count_memory, peak_activations
from headrace.schedule.build import Variant, build_plan
from headrace.schedule.deferral import LAG, defer_gradients
from headrace.schedule.mesh import Mesh
from headrace.schedule.model_graph import ModelGraph
from headrace.schedule.placement import Placement
from headrace.schedule.plan import Plan
from headrace.schedule.uses import (
    FULL_RECOMPUTE,
    SelectiveRecompute,
    Use,
    evaluation_uses,
    training_uses,
    with_transpose_cache,
)

_MAX_OVERHEAD = 256 << 20  # cuBLAS's workspaces and the allocator's rounding, which took 0.18 GiB of 24 on an H100
_SMALL_RESIDUAL = 1 << 22  # bytes of a micro-batch's residual stream, up to which its kernels leave the GPU part idle


@lru_cache(maxsize=4)  # All micro-batch sizes, and all choices of what to recompute, share one.
def _short_plan(model_graph: ModelGraph, mesh: Mesh, placement: Placement, passes: int, recompute: bool) -> Plan:
    return build_plan(model_graph, training_uses(model_graph, passes, recompute), mesh, None, placement)


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """The micro-batch size, activation checkpointing, loop order and offloading of a step.

    None of them changes what the step computes, beyond rounding.
    """

    model_graph: ModelGraph
    mesh: Mesh
    costs: Costs
    trains: bool
    evaluates: bool
    micro_batch_size: int  # in sequences
    micro_batches: int
    recompute: bool  # activation checkpointing, less what `selective` saves
    by_block: bool  # Whether all micro-batches pass a block before the next.
    placement: Placement
    selective: SelectiveRecompute = FULL_RECOMPUTE
    caches_transposes: bool = False  # Backward transposes an 8-bit weight once for all micro-batches.

    def training_plan(self, variant: Variant | None = None) -> Plan:
        plan = build_plan(self.model_graph, self._training_uses(), self.mesh, variant, self.placement)
        return defer_gradients(plan) if self.defers_gradients else plan

    def _training_uses(self) -> list[Use]:
        uses = training_uses(self.model_graph, self.trained_together, self.recompute, self.by_block, self.selective)
        return with_transpose_cache(uses) if self.caches_transposes else uses

    def _evaluation_uses(self) -> list[Use]:
        return evaluation_uses(self.model_graph, self.evaluated_together)

    @property
    def defers_gradients(self) -> bool:
        """Whether the step is one small micro-batch on one rank, and trains most of the model."""
        if self.mesh.ranks > 1 or not self.releases_gradients or self.costs.block_input > _SMALL_RESIDUAL:
            return False
        sizes = [(x.frozen, math.prod(x.shape)) for x in self.model_graph.weights.values()]
        return sum(size for frozen, size in sizes if frozen) < sum(size for frozen, size in sizes if not frozen)

    def _deferred_bytes(self) -> int:
        """The most that deferred gradients keep at once. The embedding and the head defer no GEMM."""
        operands = [stage.operands for stage in self.costs.stages[1:-1]]
        return max((sum(operands[first : first + LAG]) for first in range(len(operands))), default=0)

    @property
    def recomputes_all(self) -> bool:
        return self.recompute and self.selective == FULL_RECOMPUTE

    @property
    def recomputed_layers(self) -> int:
        return len(self.model_graph.backward_layers) - len(self.selective.blocks) if self.recompute else 0

    @property
    def trained_together(self) -> int:
        """The micro-batches of one run of the plan. Where sums outlast it, only a shared arrival is worth several."""
        return 1 if self.placement.accumulates and not self.by_block else self.micro_batches

    @property
    def plan_runs(self) -> int:
        """How often the training plan runs for one batch."""
        return self.micro_batches // self.trained_together

    @property
    def releases_gradients(self) -> bool:
        """Whether backward allocates each gradient, in memory that forward has used for activations."""
        return self.trains and self.micro_batches == 1 and not self.placement.accumulates

    @property
    def evaluated_together(self) -> int:
        """The micro-batches of one pass of evaluation. Several share the arrival of weights from the host."""
        return self.micro_batches if self.placement.values else 1

    @cached_property
    def evaluation_plan(self) -> Plan:
        placement = Placement(values=self.placement.values, dequantized=self.placement.dequantized)
        return build_plan(self.model_graph, self._evaluation_uses(), self.mesh, placement=placement)

    @cached_property
    def plan(self) -> Plan:
        return self.training_plan() if self.trains else self.evaluation_plan

    @cached_property
    def short_plan(self) -> Plan:
        """A plan with the same communicators and, but for block inputs, the same buffers. It is quick to build."""
        if not self.trains:
            return replace(self, micro_batches=1).plan
        passes = 1 if self.by_block else min(self.trained_together, 2)  # In the second, a layer may take another slot.
        placement = replace(self.placement, inputs=frozenset())
        return _short_plan(self.model_graph, self.mesh, placement, passes, self.recompute)

    @cached_property
    def memory(self) -> Memory:
        if not self.trains:
            return count_memory(self.short_plan, self.costs, self._evaluation_uses(), self.evaluated_together)
        # Micro-batches that take turns peak alike, but for the first and the last.
        peaking = self if self.by_block else replace(self, micro_batches=min(self.micro_batches, 3))
        uses = peaking._training_uses()
        memory = count_memory(self.short_plan, self.costs, uses, self.trained_together, self.placement)
        if self.defers_gradients:
            kept = self._deferred_bytes()
            memory = replace(memory, activations=memory.activations + kept, peak=memory.peak + kept)
        if not self.evaluates:
            return memory
        more = self._evaluation_bytes
        if not self.placement.accumulates:  # Otherwise forward passes are so frequent that the step's graph stays.
            more = max(more - memory.activations, 0)
        return replace(memory, activations=memory.activations + more, peak=memory.peak + more)

    @property
    def _evaluation_bytes(self) -> int:
        """The peak of an evaluation's own tensors."""
        activations, _ = peak_activations(self.model_graph, Placement(), self._evaluation_uses(), self.costs, {})
        return activations + self.costs.images.features * self.evaluated_together

    @cached_property
    def _transients(self) -> list[int]:
        """The most that each stage allocates and frees again within one use."""
        return [max(x.forward.transient, x.backward.transient if self.trains else 0) for x in self.costs.stages]

    @property
    def fragmentation(self) -> int:
        """The bytes that torch's allocator may leave unused between the activations.

        What one use has freed may be too small for the next's tensors, and a graph's capture can return nothing. In
        slices, only tensors of a few sizes are large. Traced steps then left up to a third of their memory unused.
        """
        activations = self.memory.activations
        return activations // 3 if self.model_graph.slices > 1 else max(self._transients[:-1]) + activations // 20

    @property
    def _margin(self) -> int:
        """The bytes that the step's tensors may need above their peak.

        The head counts apart, since its logits are one tensor that may fit in nothing that the others leave. So does
        the largest gradient, where backward allocates those.
        """
        apart = self._transients[-1]
        if self.releases_gradients:
            resident = [x for x in self.model_graph.trained.values() if not self.placement.sums_in_buffer(x)]
            apart += max((self.mesh.share(x, 0).size for x in resident), default=0) * self.costs.gradient_size
        return apart + self.fragmentation

    @property
    def overhead(self) -> int:
        """The bytes that the allocator holds beside the tensors."""
        return min(self.memory.peak // 32, _MAX_OVERHEAD)

    @cached_property
    def gpu_bytes(self) -> int:
        """The bytes that torch's allocator needs to serve the peak."""
        return self.memory.peak + self._margin + self.overhead

    @property
    def graph_bytes(self) -> int:
        """The size of the block from which a captured step cuts its tensors. Half of the margin stays outside."""
        step = replace(self, evaluates=False)
        memory = step.memory
        lasting = memory.weights + memory.optimizer + memory.buffers + memory.gradients * (not self.releases_gradients)
        return memory.peak - lasting + step._margin // 2

    def evaluates_beside_step(self, machine: Machine) -> bool:
        """Whether an evaluation fits while the step's graph keeps its memory. The allocator may need twice its peak."""
        return self.gpu_bytes + 2 * self._evaluation_bytes <= machine.available

    def fits(self, machine: Machine) -> bool:
        return self.gpu_bytes <= machine.available and self.memory.host <= machine.host
