"""The memory that one rank needs for a plan. Only uses allocate and free, in order, so timing plays no part."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.planner.costs import Costs, work_of
from headrace.schedule.model_graph import ModelGraph
from headrace.schedule.placement import Placement
from headrace.schedule.plan import Buffer, Plan
from headrace.schedule.uses import Use


@dataclass(frozen=True)
class Memory:
    """One rank's memory in bytes, with padding. The peak is below the sum where gradients replace activations."""

    weights: int
    gradients: int
    optimizer: int
    buffers: int
    activations: int
    peak: int
    host: int = 0  # All others are the GPU's.


def buffer_bytes(plan: Plan, costs: Costs) -> dict[Buffer, int]:
    """The size of each of the chains' buffers, and of those in which quantised weights land."""
    each = {"values": costs.value_size, "gradients": costs.gradient_size, "inputs": costs.block_input, "state": 0}
    sizes = {buffer: size * each[buffer.holds] for buffer, size in plan.buffers.items()}
    for op in plan.ops:
        if op.kind == "load" and op.region:
            size = math.ceil(op.region.size * costs.on_host(plan.weight_of(op), plan.placement))
            sizes[op.region.buffer] = max(sizes[op.region.buffer], size)
    for gathers in plan.gathers.values():
        landing = [(op.region, plan.weight_of(op)) for op in gathers if op.region and plan.lands(op)]
        if landing:
            buffer = landing[0][0].buffer._replace(slot="landing")
            size = math.ceil(sum(region.size * costs.values(weight) for region, weight in landing))
            sizes[buffer] = max(sizes.get(buffer, 0), size)
    return sizes


def peak_activations(
    model_graph: ModelGraph, placement: Placement, uses: Sequence[Use], costs: Costs, gradients: dict[str, int]
) -> tuple[int, int]:
    """The peak of the activations, alone and together with the resident `gradients`, which are bytes by weight."""
    offloaded = {model_graph.blocks[block][0] for block in placement.inputs}
    revisited = {use.stage for use in uses if use.phase in ("recompute", "backward")}
    # With one micro-batch the engine allocates each gradient when backward first needs it.
    absent = {} if placement.accumulates or any(use.micro_batch for use in uses) else dict(gradients)
    allocated = sum(gradients.values()) - sum(absent.values())
    kept: dict[int, dict[int, int]] = {}  # by micro-batch under way, and stage
    activations = 0
    with_gradients = 0
    held = sum(costs.stages[use.stage].scores for use in uses if use.phase == "eval_loss")
    for use in uses:
        stage = costs.stages[use.stage]
        own = kept.setdefault(use.micro_batch, {})
        if use.differentiates:
            allocated += sum(absent.pop(weight.name, 0) for weight in model_graph.stages[use.stage].weights)
        held -= own.pop(use.stage, 0)
        if use.transpose_cache == "fills":
            held += stage.backward.transposed

        # Each other micro-batch waits between two blocks, and a rerun block has the gradient of its output beside it.
        residuals = len(kept) if use.phase == "recompute" else len(kept) - 1
        waiting = residuals * costs.block_input + len(kept) * costs.carried
        during = held + stage.saved + work_of(use, stage).transient + waiting
        activations = max(activations, during)
        with_gradients = max(with_gradients, during + allocated)

        if use.keeps == "activations":
            own[use.stage] = stage.saved
        elif use.phase == "forward" and use.stage in revisited:
            own[use.stage] = stage.always_saved
            if use.keeps == "inputs" and use.stage not in offloaded:
                own[use.stage] += costs.block_input
            if use.keeps_attention:
                own[use.stage] += stage.attention_output
            if use.keeps_output:
                own[use.stage] += stage.output
        held += own.get(use.stage, 0)
        if use.transpose_cache == "frees":
            held -= stage.backward.transposed
        if not use.passes_on and use.phase != "recompute":
            held -= sum(kept.pop(use.micro_batch).values())
    return activations, with_gradients


def count_memory(
    plan: Plan, costs: Costs, uses: Sequence[Use] = (), micro_batches: int = 0, placement: Placement | None = None
) -> Memory:
    """The memory of a plan, or of a step of `micro_batches` with the peak of `uses`, whose weights move as the plan's.

    The second form spares building a long plan, or one for each choice of what to recompute and which block inputs to
    offload. Only in those may `placement` differ from the plan's.
    """
    uses = uses or [op.use for op in plan.ops if op.use]
    micro_batches = micro_batches or max(use.micro_batch for use in uses) + 1
    placement = placement or plan.placement
    model_graph = plan.model_graph
    shards = [(weight, plan.mesh.share(weight, 0).size) for weight in model_graph.weights.values()]
    values = math.ceil(sum(size * costs.values(x) for x, size in shards if not placement.holds_on_host(x)))
    values += sum(size * costs.value_size for x, size in shards if x.name in placement.dequantized)
    values += costs.images.weights
    state = math.ceil(sum(size * costs.state(x) for x, size in shards if x.name not in placement.state))
    gradients = {
        weight.name: size * costs.gradient_size
        for weight, size in shards
        if not (weight.frozen or placement.sums_in_buffer(weight))
    }
    in_slots = min(len(placement.inputs), 2)  # The last two blocks' inputs never travel.
    buffers = sum(size for buffer, size in buffer_bytes(plan, costs).items() if buffer.holds != "inputs")
    buffers += in_slots * micro_batches * costs.block_input
    buffers += costs.exchange_buffer + costs.workspace + costs.columns * micro_batches
    buffers += costs.images.workspace + costs.images.features * micro_batches
    activations, with_gradients = peak_activations(model_graph, placement, uses, costs, gradients)
    host = math.ceil(sum(size * costs.on_host(weight, placement) for weight, size in shards))
    host += (len(placement.inputs) - in_slots) * micro_batches * costs.block_input
    peak = values + state + buffers + with_gradients
    return Memory(values, sum(gradients.values()), state, buffers, activations, peak, host)
