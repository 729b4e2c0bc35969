"""The strategy search: of the ways to run a step that the options leave open, the fastest that fits."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch

from headrace.planner.costs import seconds, work_of
from headrace.planner.estimate import estimate_costs
from headrace.planner.machine import Machine
from headrace.planner.offload_policy import fill_gpu, offload_everything
from headrace.planner.request import PlanRequest
from headrace.planner.simulate import simulate
from headrace.planner.strategy import Strategy
from headrace.runtime.parallelize import build_model_graph
from headrace.schedule.placement import Placement
from headrace.schedule.uses import SelectiveRecompute, training_uses

_MAX_TOKENS = 32768  # in a micro-batch. The GEMMs gain nothing from more.
_SLICE_TOKENS = 16384  # in each slice of a micro-batch that is too long to take whole
WORTHWHILE = 0.98  # A strategy that could not even be this much faster than the best so far is not tried.


def _micro_batch_sizes(request: PlanRequest, sequences: int) -> list[int]:
    """The sizes that divide a rank's sequences, largest first."""
    options = request.options
    if options.micro_batch_size or options.device == "cpu":  # A CPU is no faster on more sequences.
        return [options.micro_batch_size or 1]
    largest = max(min(sequences, _MAX_TOKENS * (options.cp or 1) // options.sequence_length), 1)
    return [size for size in range(largest, 0, -1) if sequences % size == 0]


def candidates(request: PlanRequest) -> Iterator[Strategy]:
    """The strategies that the options allow, with everything resident. The last needs the least memory."""
    options = request.options
    mesh = request.mesh
    training = request.training
    model = request.build_model(torch.device("cpu"))
    sequences = max(options.batch_sequences // mesh.dp_size, 1)
    early = options.early_update and training
    sizes = _micro_batch_sizes(request, sequences)
    unsliced = build_model_graph(model, mesh)
    shapes = [(size, unsliced) for size in sizes]
    slices = -(-sizes[-1] * options.sequence_length // (mesh.cp * _SLICE_TOKENS))
    if slices > 1:
        shapes.append((sizes[-1], build_model_graph(model, mesh, slices)))
    recomputes = [False, True] if options.recompute is None and training else [bool(options.recompute and training)]
    for size, model_graph in shapes:
        micro_batches = max(sequences // size, 1)
        costs = estimate_costs(request, model, model_graph, size)
        orders = [False, True] if request.may_offload else [False]
        if early or micro_batches == 1 or request.must_offload or not training:
            orders = [True]
        for recompute, by_block in product(recomputes, orders):
            yield Strategy(
                model_graph=model_graph,
                mesh=mesh,
                costs=costs,
                trains=training,
                evaluates=bool(options.eval_data or options.eval_split or request.accumulates),
                micro_batch_size=size,
                micro_batches=micro_batches,
                recompute=recompute,
                by_block=by_block,
                placement=Placement(early=early, accumulates=request.accumulates),
            )


def _kernel_seconds(strategy: Strategy, machine: Machine) -> float:
    """The time of a step's kernels. No placement makes the step shorter than this."""
    costs = strategy.costs
    hardware = machine.hardware
    works = [stage.forward for stage in costs.stages[:-1]]
    if strategy.trains:
        uses = training_uses(strategy.model_graph, 1, strategy.recompute, selective=strategy.selective)
        works = [work_of(use, costs.stages[use.stage]) for use in uses]
    return strategy.micro_batches * sum(seconds(work, hardware) for work in works) + seconds(costs.update, hardware)


def simulated_seconds(strategy: Strategy, machine: Machine) -> float:
    """The time of a step, with its transfers."""
    runs = strategy.micro_batches / strategy.trained_together
    return simulate(strategy.plan, machine.hardware, strategy.costs).step * runs


def _is_hopeless(strategy: Strategy, machine: Machine, offloads: bool) -> bool:
    """Whether a lower bound on the memory already exceeds the machine. It spares building the plan."""
    costs = strategy.costs
    model_graph = strategy.model_graph
    shards = {weight: strategy.mesh.share(weight, 0).size for weight in model_graph.weights.values()}
    values = sum(size * costs.values(weight) for weight, size in shards.items())
    state = sum(size * costs.state(weight) for weight, size in shards.items())
    trained = sum(size for weight, size in shards.items() if not weight.frozen)
    gradients = 0 if strategy.placement.early else trained * costs.gradient_size
    in_flight = strategy.micro_batches if strategy.by_block else 1
    saved = 0
    inputs = 0
    if strategy.recompute:
        inputs = costs.block_input * len(model_graph.backward_layers) * in_flight
    elif strategy.trains:
        saved = sum(stage.saved for stage in costs.stages[model_graph.first_trained :]) * in_flight
    on_gpu = saved if strategy.by_block else saved + values + gradients
    room = machine.available + machine.host if offloads else machine.available
    return on_gpu > machine.available or values + gradients + state + inputs > room


def _place(strategy: Strategy, request: PlanRequest) -> Strategy | None:
    """The strategy with as much offloaded as it needs to fit, or None if it cannot."""
    if _is_hopeless(strategy, request.room, request.may_offload):
        return None
    if request.machine.unified:  # The host has no other memory to offload to.
        return strategy if strategy.fits(request.room) else None
    if not request.must_offload and strategy.fits(request.room):
        return strategy
    if not request.may_offload:
        return None
    strategy = fill_gpu(offload_everything(strategy), request.room, only_overflow=request.must_offload)
    return strategy if strategy.fits(request.room) else None


def can_fit(request: PlanRequest) -> bool:
    return any(_place(candidate, request) for candidate in candidates(request))


def _with_selective_recompute(strategy: Strategy, count: int) -> Strategy:
    """Selective activation checkpointing that saves `count` things: first attention outputs, then whole blocks.

    An attention output saves the most time for its size, and more so the longer the sequences. Late blocks go first,
    since backward frees their memory before it reruns the others.
    """
    model_graph = strategy.model_graph
    blocks = model_graph.backward_layers[::-1]
    stages = [stage for block in blocks for stage in model_graph.blocks[block]]
    attention = [stage for stage in stages if strategy.costs.stages[stage].attention_output]
    # With every block saved, it would be another candidate.
    whole = blocks[:-1][: max(count - len(attention), 0)]
    return replace(strategy, selective=SelectiveRecompute(frozenset(attention[:count]), frozenset(whole)))


def least_recompute(strategy: Strategy) -> Strategy:
    """The strategy with all saved that selective activation checkpointing can save, whether or not it fits."""
    return _with_selective_recompute(strategy, len(strategy.model_graph.stages))


def _save_what_fits(strategy: Strategy, machine: Machine) -> Strategy:
    """Spends the memory that a fitting strategy leaves on recomputing less."""

    def overflows(count: int) -> bool:
        return not _with_selective_recompute(strategy, count).fits(machine)

    counts = range(1, 1 + sum(map(len, least_recompute(strategy).selective)))
    return _with_selective_recompute(strategy, bisect_left(counts, True, key=overflows))


def _may_recompute_less(strategy: Strategy, request: PlanRequest) -> bool:
    """Whether the planner may save more than block inputs. Weights on the host have the first claim on any room."""
    offloads = request.must_offload or strategy.placement.offloads
    return strategy.recompute and request.options.recompute is None and not offloads


def _cache_transposes(strategy: Strategy, request: PlanRequest) -> Strategy:
    """Adds the FP8 weight-transpose cache if there is room.

    Block by block the transposes are so few that what is offloaded makes way for them.
    """
    has_any = any(stage.backward.transposed for stage in strategy.costs.stages[:-1])
    if not (has_any and strategy.trains and strategy.trained_together > 1 and strategy.model_graph.slices == 1):
        return strategy
    caching = replace(strategy, caches_transposes=True)
    if strategy.by_block and strategy.placement.offloads:
        caching = fill_gpu(offload_everything(caching), request.room, only_overflow=request.must_offload)
    return caching if caching.fits(request.room) else strategy


def _lower_bound(candidate: Strategy, request: PlanRequest) -> float:
    """The seconds that a candidate takes at least, wherever its weights live."""
    fastest = least_recompute(candidate) if _may_recompute_less(candidate, request) else candidate
    return _kernel_seconds(fastest, request.machine)


def search(request: PlanRequest, to_beat: float = math.inf) -> Strategy | None:
    """The fastest strategy that fits, if any does. It tries none that cannot be clearly under `to_beat` seconds."""
    best = None
    shortest = math.inf
    bounds = [(_lower_bound(candidate, request), candidate) for candidate in candidates(request)]
    for bound, candidate in sorted(bounds, key=lambda pair: pair[0]):
        if bound > WORTHWHILE * min(shortest, to_beat):
            break
        strategy = _place(candidate, request)
        if strategy is None:
            continue
        if _may_recompute_less(strategy, request):
            strategy = _save_what_fits(strategy, request.room)
        # Within one mesh, the links between GPUs are left out: they have never been measured.
        step = (simulated_seconds if strategy.placement.offloads else _kernel_seconds)(strategy, request.machine)
        if step < shortest:
            best = strategy
            shortest = step
    return best and _cache_transposes(best, request)
