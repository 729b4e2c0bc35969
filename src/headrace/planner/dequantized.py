"""Frozen weights that stay dequantised: the last use of spare memory, after it has saved all the recompute it can."""

from bisect import bisect_left
from dataclasses import replace

from headrace.planner.request import PlanRequest
from headrace.planner.strategy import Strategy

_CHAINS = ("dense", "fc2", "fc1")  # The smallest goes first, since a chain with nothing left gives up its buffers.


def _has_spare_memory(strategy: Strategy, request: PlanRequest) -> bool:
    """Whether memory that the step leaves is of no other use, and the host may take the weights' quantised form.

    A sampler has its cache there, and --recompute asks for little memory.
    """
    is_free = strategy.trains and not (request.accumulates or request.options.recompute or strategy.placement.offloads)
    return is_free and request.may_offload and not request.machine.unified


def dequantize_what_fits(strategy: Strategy, request: PlanRequest) -> Strategy:
    """Spends the memory that a fitting strategy leaves on dequantising weights once, instead of for each use."""
    weights = strategy.model_graph.weights.values()
    whole = [x for x in weights if x.frozen and x.dequantizes and strategy.mesh.share(x, 0).shards == 1]
    names = [x.name for chain in _CHAINS for x in whole if x.chain == chain]
    if not (names and _has_spare_memory(strategy, request)):
        return strategy
    room = request.room
    keeps_graph = strategy.evaluates and strategy.evaluates_beside_step(room)

    def with_first(count: int) -> Strategy:
        return replace(strategy, placement=replace(strategy.placement, dequantized=frozenset(names[:count])))

    def overflows(count: int) -> bool:
        fuller = with_first(count)
        return not fuller.fits(room) or (keeps_graph and not fuller.evaluates_beside_step(room))

    return with_first(bisect_left(range(1, len(names)), True, key=overflows) if overflows(len(names)) else len(names))
