"""What stays on the GPU when not everything can: first whatever saves the most time on the host link."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from headrace.planner.machine import Machine
from headrace.planner.strategy import Strategy
from headrace.schedule.placement import Placement, all_on_host

_PIECE_BYTES = 128 << 20  # A copy this long hides its launch, and nine slots of it are small beside a block.
_GOLDEN = 0.6180339887


class _Item(NamedTuple):
    part: str  # a field of `Placement`
    member: str | int
    size: float  # bytes


def _spread(block: int) -> float:
    """An order of blocks of which every beginning is spread evenly, so that the link always has time for the rest.

    The first layer leads. A step starts and ends with it, so no compute would hide its copies.
    """
    return max(block - 1, 0) * _GOLDEN % 1


def _items(strategy: Strategy) -> Iterator[_Item]:
    """A trained value crosses the link four times in a step, and all else twice. Compute hides frozen values best."""
    model_graph, costs, placement = strategy.model_graph, strategy.costs, strategy.placement
    blocks = {weight.name: stage.block for stage in model_graph.stages for weight in stage.weights}
    weights = sorted(model_graph.weights.values(), key=lambda x: (x.is_expert, _spread(blocks[x.name])))
    for part, frozen, size in (
        ("values", False, costs.values),
        ("state", False, costs.state),
        ("gradients", False, lambda _: costs.gradient_size),
        ("values", True, costs.values),
    ):
        for weight in weights:
            if weight.frozen == frozen and weight.name in getattr(placement, part):
                yield _Item(part, weight.name, strategy.mesh.share(weight, 0).size * size(weight))
    for block in sorted(placement.inputs, reverse=True):
        yield _Item("inputs", block, strategy.micro_batches * costs.block_input)


def offload_everything(strategy: Strategy) -> Strategy:
    """With all on the host that its loop order allows."""
    costs, early = strategy.costs, strategy.placement.early
    placement = all_on_host(strategy.model_graph, recompute=strategy.recompute, early=early)
    if not strategy.trains:
        placement = Placement(values=placement.values)
    elif not strategy.by_block:  # Each micro-batch would bring every weight over again.
        placement = Placement(state=placement.state)
    piece = int(_PIECE_BYTES / (costs.value_size + costs.gradient_size + costs.state_size))
    return replace(strategy, placement=replace(placement, piece=piece, accumulates=strategy.placement.accumulates))


def fill_gpu(strategy: Strategy, machine: Machine, sparing: bool) -> Strategy:
    """Moves things to the GPU while there is room or, if `sparing`, only until the host can hold the rest.

    It takes a few rounds, since a chain that has nothing left to move gives up its buffers.
    """
    margin = 0.0
    while True:
        room, host = machine.available - strategy.gpu_bytes - margin, float(strategy.memory.host)
        moved: dict[str, set[Any]] = {}
        for item in _items(strategy):
            if item.size <= room and not (sparing and host <= machine.host):
                moved.setdefault(item.part, set()).add(item.member)
                room, host = room - item.size, host - item.size
        if not moved:
            return strategy
        rest = {part: getattr(strategy.placement, part) - members for part, members in moved.items()}
        fuller = replace(strategy, placement=replace(strategy.placement, **rest))
        if (excess := fuller.gpu_bytes - machine.available) > 0:  # Inputs cost more than their size, for one.
            margin += room + excess
        else:
            strategy, margin = fuller, 0.0
