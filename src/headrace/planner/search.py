"""The strategy search: of the ways to run a step that the options leave open, the fastest that fits."""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

import torch

from headrace.model.build import Model
from headrace.planner.bounds import exchanging_seconds, is_hopeless, kernel_seconds, late_load_seconds
from headrace.planner.dequantized import dequantize_what_fits
from headrace.planner.estimate import estimate_costs
from headrace.planner.machine import Machine
from headrace.planner.offload_policy import fill_gpu, offload_everything
from headrace.planner.request import PlanRequest
from headrace.planner.selective import least_recompute, save_what_fits
from headrace.planner.simulate import simulate
from headrace.planner.strategy import Strategy
from headrace.runtime.parallelize import build_model_graph
from headrace.runtime.streams import gc_paused
from headrace.schedule.placement import Placement

_MAX_TOKENS = 32768  # in a micro-batch. The GEMMs gain little from more.
_SLICE_TOKENS = 16384  # in each slice of a micro-batch that is too long to take whole
WORTHWHILE = 0.98  # A strategy that could not even be this much faster than the best so far is not tried.


def _micro_batch_sizes(request: PlanRequest, sequences: int) -> list[int]:
    """The sizes that divide a rank's sequences, largest first."""
    options = request.options
    if options.micro_batch_size or options.device == "cpu":  # A CPU is no faster on more sequences.
        return [options.micro_batch_size or 1]
    most = _MAX_TOKENS * (options.cp or 1) // options.sequence_length
    trains_fp8 = options.matmul == "fp8" and request.training and not options.lora_rank and request.mesh.ep == 1
    if trains_fp8 and sequences <= 2 * most:  # Beside so fast a sum, accumulating the experts' gradients costs more.
        most = sequences
    largest = max(min(sequences, most), 1)
    return [size for size in range(largest, 0, -1) if sequences % size == 0]


def candidates(request: PlanRequest, model: Model | None = None) -> Iterator[Strategy]:
    """The strategies that the options allow, with everything resident. The last needs the least memory."""
    options = request.options
    mesh = request.mesh
    training = request.training
    model = model or request.build_model(torch.device("cpu"))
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


def simulated_seconds(strategy: Strategy, machine: Machine) -> float:
    """The time of a step, with its transfers. Of many micro-batches that take turns, it plays only the first two."""
    if strategy.trains and not strategy.by_block and strategy.trained_together > 3:
        one = simulated_seconds(replace(strategy, micro_batches=1, caches_transposes=False), machine)
        two = simulated_seconds(replace(strategy, micro_batches=2), machine)
        return one + (strategy.micro_batches - 1) * (two - one)
    return simulate(strategy.plan, machine.hardware, strategy.costs).step * strategy.plan_runs


def _place(strategy: Strategy, request: PlanRequest) -> Strategy | None:
    """The strategy with as much offloaded as it needs to fit, or None if it cannot."""
    if is_hopeless(strategy, request.room, request.may_offload):
        return None
    if request.machine.unified:  # The host has no other memory to offload to.
        return strategy if strategy.fits(request.room) else None
    if not request.must_offload and strategy.fits(request.room):
        return strategy
    if not request.may_offload:
        return None
    strategy = fill_gpu(offload_everything(strategy), request.room, only_overflow=request.must_offload)
    return strategy if strategy.fits(request.room) else None


@gc_paused()
def can_fit(request: PlanRequest) -> bool:
    return any(_place(candidate, request) for candidate in candidates(request))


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


def _at_best(candidate: Strategy, request: PlanRequest) -> Strategy:
    """The candidate as it would run with memory to spare."""
    return least_recompute(candidate) if _may_recompute_less(candidate, request) else candidate


def may_beat(candidate: Strategy, request: PlanRequest, seconds: float) -> bool:
    """Whether the candidate's simulated step could be clearly under `seconds`, wherever its weights live."""
    return exchanging_seconds(_at_best(candidate, request), request.machine) <= WORTHWHILE * seconds


def _bound_within_memory(candidate: Strategy, request: PlanRequest) -> float:
    """The seconds that a candidate takes at least because it must offload, or 0 if it need not."""
    if is_hopeless(candidate, request.room, request.may_offload):
        return math.inf
    if candidate.fits(request.room):
        return 0.0
    return exchanging_seconds(candidate, request.machine) + late_load_seconds(candidate, request.room)


def fastest_of(allowed: Iterable[Strategy], request: PlanRequest, to_beat: float = math.inf) -> Strategy | None:
    """The fastest candidate that fits, if any does. It tries none that cannot be clearly under `to_beat` seconds.

    It is a best-first search. A candidate's turn comes by the time of its kernels. If it must offload, it then queues
    again, by the time that this takes at least. So few are placed and simulated.
    """
    best = None
    shortest = math.inf
    queue = [(kernel_seconds(_at_best(x, request), request.machine), order, x) for order, x in enumerate(allowed)]
    heapq.heapify(queue)
    while queue and queue[0][0] < WORTHWHILE * min(shortest, to_beat):
        bound, order, candidate = heapq.heappop(queue)
        tighter = _bound_within_memory(candidate, request)
        if tighter > bound:
            heapq.heappush(queue, (tighter, order, candidate))
            continue
        strategy = _place(candidate, request)
        if strategy is None:
            continue
        if _may_recompute_less(strategy, request):
            strategy = save_what_fits(strategy, request.room)
        # Within one mesh, the links between GPUs are left out: they have never been measured.
        step = (simulated_seconds if strategy.placement.offloads else kernel_seconds)(strategy, request.machine)
        if step < shortest:
            best = strategy
            shortest = step
    return best and dequantize_what_fits(_cache_transposes(best, request), request)


@gc_paused()  # It would spend as long on torch's objects as the search takes.
def search(request: PlanRequest) -> Strategy | None:
    """The fastest strategy that the options allow and that fits, if any does."""
    return fastest_of(candidates(request), request)
