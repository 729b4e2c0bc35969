"""Of the ways to run a step that the options leave open, the fastest that fits."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch

from headrace.config import Options
from headrace.planner.costs import seconds, work_of
from headrace.planner.estimate import estimate_costs
from headrace.planner.machine import Machine
from headrace.planner.offload_policy import fill_gpu, offload_everything
from headrace.planner.request import PlanRequest
from headrace.planner.simulate import simulate
from headrace.planner.strategy import Strategy
from headrace.runtime.program import build_model_graph
from headrace.schedule.placement import Placement
from headrace.schedule.uses import SelectiveRecompute, training_uses


def _sparing(strategy: Strategy, count: int) -> Strategy:
    model_graph, blocks = strategy.model_graph, strategy.model_graph.backward_layers[::-1]
    results = [
        stage
        for block in blocks
        for stage in model_graph.blocks[block]
        if strategy.costs.stages[stage].attention_output
    ]
    # With every block selective, it would be another candidate.
    whole = blocks[:-1][: max(count - len(results), 0)]
    return replace(strategy, selective=SelectiveRecompute(frozenset(results[:count]), frozenset(whole)))


def spare_most(strategy: Strategy) -> Strategy:
    return _sparing(strategy, len(strategy.model_graph.stages))


def spare(strategy: Strategy, machine: Machine) -> Strategy:
    """`strategy` fits."""
    counts = range(1, 1 + sum(map(len, spare_most(strategy).selective)))
    return _sparing(strategy, bisect_left(counts, True, key=lambda count: not _sparing(strategy, count).fits(machine)))


_MOST_TOKENS = 32768  # in a micro-batch. The GEMMs gain nothing from more.
_SLICE_TOKENS = 16384  # in each slice of a micro-batch that is too long to take whole
WORTHWHILE = 0.98  # A strategy that could not even be this much faster than the best so far is not tried.


def _sizes(options: Options, rows: int) -> list[int]:
    if options.micro_batch_size or options.device == "cpu":  # A CPU is no faster on more rows.
        return [options.micro_batch_size or 1]
    return [
        size
        for size in range(max(min(rows, _MOST_TOKENS * (options.cp or 1) // options.row_length), 1), 0, -1)
        if rows % size == 0
    ]


def candidates(job: PlanRequest) -> Iterator[Strategy]:
    """With everything resident. The last needs the least memory."""
    options, mesh, training = job.options, job.mesh, job.training
    model = job.build_model(torch.device("cpu"))
    rows = max(options.batch_rows // mesh.dp_size, 1)
    early = options.early_update and training
    sizes = _sizes(options, rows)
    ways = [(size, 1) for size in sizes]
    if (slices := -(-sizes[-1] * options.row_length // (mesh.cp * _SLICE_TOKENS))) > 1:
        ways.append((sizes[-1], slices))
    outlines = {slices: build_model_graph(model, mesh, slices) for slices in dict.fromkeys(x for _, x in ways)}
    for size, slices in ways:
        model_graph = outlines[slices]
        micro_batches = max(rows // size, 1)
        costs = estimate_costs(job, model, model_graph, size)
        recomputes = [False, True] if options.recompute is None and training else [bool(options.recompute and training)]
        orders = [False, True] if job.may_offload else [False]
        if early or micro_batches == 1 or job.must_offload or not training:
            orders = [True]
        for recompute, by_block in product(recomputes, orders):
            yield Strategy(
                model_graph=model_graph,
                mesh=mesh,
                costs=costs,
                trains=training,
                evaluates=bool(options.eval_data or options.eval_split or job.accumulates),
                micro_batch_size=size,
                micro_batches=micro_batches,
                recompute=recompute,
                by_block=by_block,
                placement=Placement(early=early, accumulates=job.accumulates),
            )


def _kernel_seconds(strategy: Strategy, machine: Machine) -> float:
    """No placement makes a step shorter than this."""
    costs, hardware = strategy.costs, machine.hardware
    works = [stage.forward for stage in costs.stages[:-1]]
    if strategy.trains:
        uses = training_uses(strategy.model_graph, 1, strategy.recompute, selective=strategy.selective)
        works = [work_of(use, costs.stages[use.stage]) for use in uses]
    return strategy.micro_batches * sum(seconds(work, hardware) for work in works) + seconds(costs.update, hardware)


def simulated_seconds(strategy: Strategy, machine: Machine) -> float:
    return simulate(strategy.plan, machine.hardware, strategy.costs).step * (
        strategy.micro_batches / strategy.trained_together
    )


def _is_hopeless(strategy: Strategy, machine: Machine, offloads: bool) -> bool:
    """A quick bound, which spares building the plan."""
    costs, shards = strategy.costs, {x: strategy.mesh.share(x, 0).size for x in strategy.model_graph.weights.values()}
    trained = sum(size for weight, size in shards.items() if not weight.frozen)
    values, state = (sum(size * each(x) for x, size in shards.items()) for each in (costs.values, costs.state))
    gradients = 0 if strategy.placement.early else trained * costs.gradient_size
    saving = costs.stages[strategy.model_graph.first_trained :]
    saved = sum(stage.saved for stage in saving) * (strategy.trains and not strategy.recompute)
    pinned_down = saved * strategy.micro_batches if strategy.by_block else saved + values + gradients
    inputs = (
        costs.block_input
        * len(strategy.model_graph.backward_layers)
        * (strategy.micro_batches if strategy.by_block else 1)
    )
    room = machine.available + machine.host * offloads
    return pinned_down > machine.available or values + gradients + state + inputs * strategy.recompute > room


def _place(strategy: Strategy, job: PlanRequest) -> Strategy | None:
    if _is_hopeless(strategy, job.room, job.may_offload):
        return None
    if job.machine.unified:  # The host has no other memory to offload to.
        return strategy if strategy.fits(job.room) else None
    if not job.must_offload and strategy.fits(job.room):
        return strategy
    if not job.may_offload:
        return None
    strategy = fill_gpu(offload_everything(strategy), job.room, sparing=job.must_offload)
    return strategy if strategy.fits(job.room) else None


def can_fit(job: PlanRequest) -> bool:
    return any(_place(candidate, job) for candidate in candidates(job))


def _may_spare(strategy: Strategy, job: PlanRequest) -> bool:
    """Weights on the host have the first claim on any room."""
    return (
        strategy.recompute and job.options.recompute is None and not (job.must_offload or strategy.placement.offloads)
    )


def _sharing_transposes(strategy: Strategy, job: PlanRequest) -> Strategy:
    """With the room that is left. Block by block they are so few that what is offloaded makes way for them."""
    has_any = any(stage.backward.transposed for stage in strategy.costs.stages[:-1])
    if not (has_any and strategy.trains and strategy.trained_together > 1 and strategy.model_graph.slices == 1):
        return strategy
    sharing = replace(strategy, caches_transposes=True)
    if strategy.by_block and strategy.placement.offloads:
        sharing = fill_gpu(offload_everything(sharing), job.room, sparing=job.must_offload)
    return sharing if sharing.fits(job.room) else strategy


def search(job: PlanRequest) -> Strategy | None:
    best, shortest = None, math.inf
    bounds = [(_kernel_seconds(spare_most(x) if _may_spare(x, job) else x, job.machine), x) for x in candidates(job)]
    for bound, candidate in sorted(bounds, key=lambda pair: pair[0]):
        if bound > WORTHWHILE * shortest:
            break
        if (strategy := _place(candidate, job)) is None:
            continue
        if _may_spare(strategy, job):
            strategy = spare(strategy, job.room)
        # Within one mesh, the links between GPUs are left out: they have never been measured.
        step = (simulated_seconds if strategy.placement.offloads else _kernel_seconds)(strategy, job.machine)
        if step < shortest:
            best, shortest = strategy, step
    return best and _sharing_transposes(best, job)
