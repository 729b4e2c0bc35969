"""The memory that one rank needs for a plan. Only uses allocate and free, in order, so timing plays no part."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.planner.costs import Costs, work_of
from headrace.schedule.plan import Buffer, Plan
from headrace.schedule.uses import Use


@dataclass(frozen=True)
class Memory:
    """In bytes, with padding. The peak is below the sum where gradients take the place of activations."""

    weights: int
    gradients: int
    optimizer: int
    buffers: int
    activations: int
    peak: int
    host: int = 0  # All others are the GPU's.


def buffer_bytes(plan: Plan, costs: Costs) -> dict[Buffer, int]:
    each = {"values": costs.value_size, "gradients": costs.gradient_size, "inputs": costs.block_input, "state": 0}
    sizes = {buffer: size * each[buffer.holds] for buffer, size in plan.buffers.items()}
    for op in plan.ops:
        if op.kind == "load" and op.region:
            size = math.ceil(op.region.size * costs.on_host(plan.model_graph.weights[str(op.weight)], plan.placement))
            sizes[op.region.buffer] = max(sizes[op.region.buffer], size)
    for gathers in plan.gathers.values():
        if landing := [
            (op.region, plan.model_graph.weights[str(op.weight)]) for op in gathers if op.region and plan.lands(op)
        ]:
            buffer = landing[0][0].buffer._replace(slot="landing")
            size = math.ceil(sum(region.size * costs.values(weight) for region, weight in landing))
            sizes[buffer] = max(sizes.get(buffer, 0), size)
    return sizes


def _activations(plan: Plan, uses: Sequence[Use], costs: Costs, gradients: dict[str, int]) -> tuple[int, int]:
    """Their peak, alone and together with the resident gradients."""
    parked = {plan.model_graph.blocks[block][0] for block in plan.placement.inputs}
    revisited = {use.stage for use in uses if use.phase in ("recompute", "backward")}
    # With one micro-batch the trainer allocates each gradient when backward first needs it.
    absent = {} if plan.placement.accumulates or any(use.micro_batch for use in uses) else dict(gradients)
    allocated = sum(gradients.values()) - sum(absent.values())
    kept: dict[int, dict[int, int]] = {}  # by micro-batch under way, and stage
    activations = both = 0
    held = sum(costs.stages[use.stage].scores for use in uses if use.phase == "eval_loss")
    for use in uses:
        stage, own = costs.stages[use.stage], kept.setdefault(use.micro_batch, {})
        if use.differentiates:
            allocated += sum(absent.pop(weight.name, 0) for weight in plan.model_graph.stages[use.stage].weights)
        held += stage.backward.transposed * (use.transposes == "makes") - own.pop(use.stage, 0)
        # Each other micro-batch waits between two blocks, and a rerun block has the gradient of its output beside it.
        waiting = (len(kept) - 1 + (use.phase == "recompute")) * costs.block_input + len(kept) * costs.carried
        during = held + stage.saved + work_of(use, stage).transient + waiting
        activations, both = max(activations, during), max(both, during + allocated)
        if use.keeps == "activations":
            own[use.stage] = stage.saved
        elif use.phase == "forward" and use.stage in revisited:
            own[use.stage] = stage.always_saved + costs.block_input * (
                use.keeps == "inputs" and use.stage not in parked
            )
            own[use.stage] += stage.attention_output * use.keeps_result
        held += own.get(use.stage, 0) - stage.backward.transposed * (use.transposes == "frees")
        if not use.passes_on and use.phase != "recompute":
            held -= sum(kept.pop(use.micro_batch).values())
    return activations, both


def count_memory(plan: Plan, costs: Costs, uses: Sequence[Use] | None = None) -> Memory:
    """With `uses`, the plan may have fewer micro-batches than those. That spares building a long one."""
    planned = [op.use for op in plan.ops if op.use]
    uses = uses or planned
    scale = len(uses) / len(planned) if planned else 1
    placement, model_graph = plan.placement, plan.model_graph
    shards = {weight: plan.mesh.share(weight, 0).size for weight in model_graph.weights.values()}
    values = math.ceil(sum(size * costs.values(x) for x, size in shards.items() if x.name not in placement.values))
    state = math.ceil(sum(size * costs.state(x) for x, size in shards.items() if x.name not in placement.state))
    gradients = {
        name: shards[weight] * costs.gradient_size
        for name, weight in model_graph.trained.items()
        if not placement.sums_in_buffer(weight)
    }
    buffers = sum(round(size * scale) if x.holds == "inputs" else size for x, size in buffer_bytes(plan, costs).items())
    buffers += costs.window + costs.columns * len({use.micro_batch for use in uses})
    activations, both = _activations(plan, uses, costs, gradients)
    host = math.ceil(sum(size * costs.on_host(weight, placement) for weight, size in shards.items()))
    host += round(sum(op.kind == "offload" for op in plan.ops) * scale) * costs.block_input
    return Memory(values, sum(gradients.values()), state, buffers, activations, values + state + buffers + both, host)
