"""The offload policy: what stays on the GPU when not everything can. First comes what saves most on the host link."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from headrace.planner.machine import Machine
from headrace.planner.strategy import Strategy
from headrace.schedule.model_graph import ModelGraph, WeightNode
from headrace.schedule.placement import Placement, all_on_host

_PIECE_BYTES = 128 << 20  # A copy this long hides its launch, and nine slots of it are small beside a block.
_GOLDEN = 0.6180339887


class _Item(NamedTuple):
    """Something that is offloaded: a weight's value, state or gradient, or a block's inputs."""

    kind: str  # a field of `Placement`
    member: str | int
    size: float  # bytes


def _interleaved(block: int) -> float:
    """A sort key for blocks, such that every prefix is spread evenly and the link always has time for the rest.

    The first layer leads. A step starts and ends with it, so no compute would hide its copies.
    """
    return max(block - 1, 0) * _GOLDEN % 1


def _is_stack(weight: WeightNode) -> bool:
    return weight.frozen and weight.is_expert and len(weight.shape) == 3


def _return_order(weight: WeightNode, block: int) -> tuple[int, float]:
    """A sort key: the dense weights, the experts, and then the embedding if only its rows would cross the link.

    Of frozen experts, every FC1 comes before FC2. That is half as large, and so takes smaller buffers and shorter
    copies.
    """
    if weight.looked_up:
        return 4, 0
    if _is_stack(weight) and block > 1:
        return 2 + (weight.chain == "fc2"), _interleaved(block)
    return weight.is_expert, _interleaved(block)


def _spread(model_graph: ModelGraph, values: frozenset[str]) -> frozenset[str]:
    """`values` with as many frozen experts of each shape, but at equal distances, and ending with the last layer's."""
    alike = defaultdict(list)
    for weight in filter(_is_stack, model_graph.weights.values()):
        alike[weight.chain, weight.shape, weight.quant].append(weight.name)
    for names in alike.values():
        count = len(values.intersection(names))
        values = values.difference(names).union(names[~(turn * len(names) // count)] for turn in range(count))
    return values


def _offloaded(strategy: Strategy) -> Iterator[_Item]:
    """All that the strategy offloads, in the order in which it returns to the GPU.

    A trained value crosses the link four times in a step, and all else twice. Compute hides frozen values best.
    """
    model_graph = strategy.model_graph
    costs = strategy.costs
    placement = strategy.placement
    blocks = {weight.name: stage.block for stage in model_graph.stages for weight in stage.weights}
    weights = sorted(model_graph.weights.values(), key=lambda x: _return_order(x, blocks[x.name]))
    for kind, frozen, size in (
        ("values", False, costs.values),
        ("state", False, costs.state),
        ("gradients", False, lambda _: costs.gradient_size),
        ("values", True, costs.values),
    ):
        for weight in weights:
            if weight.frozen == frozen and weight.name in getattr(placement, kind):
                yield _Item(kind, weight.name, strategy.mesh.share(weight, 0).size * size(weight))
    for block in sorted(placement.inputs, reverse=True):
        yield _Item("inputs", block, strategy.micro_batches * costs.block_input)


def offload_everything(strategy: Strategy) -> Strategy:
    """The strategy with all on the host that its loop order allows."""
    costs = strategy.costs
    early = strategy.placement.early
    placement = all_on_host(strategy.model_graph, recompute=strategy.recompute, early=early)
    if not strategy.trains:
        placement = Placement(values=placement.values)
    elif not strategy.by_block:  # Each micro-batch would bring every weight over again.
        placement = Placement(state=placement.state)
    piece = int(_PIECE_BYTES / (costs.value_size + costs.gradient_size + costs.state_size))
    return replace(strategy, placement=replace(placement, piece=piece, accumulates=strategy.placement.accumulates))


def _make_resident(strategy: Strategy, items: Sequence[_Item]) -> Strategy:
    rest = {
        kind: getattr(strategy.placement, kind) - {item.member for item in items if item.kind == kind}
        for kind in {item.kind for item in items}
    }
    if "values" in rest:
        rest["values"] = _spread(strategy.model_graph, rest["values"])
    return replace(strategy, placement=replace(strategy.placement, **rest))


def _take_free(strategy: Strategy, machine: Machine) -> Strategy:
    """Moves to the GPU as many of the next small items as leave the peak where it is.

    With one micro-batch, most gradients are allocated after the peak. Rounds of `fill_gpu` would take one each.
    """
    room = machine.available - strategy.gpu_bytes
    items = [item for item in _offloaded(strategy) if item.size <= room]

    def raises_peak(count: int) -> bool:
        return _make_resident(strategy, items[:count]).gpu_bytes > strategy.gpu_bytes

    return _make_resident(strategy, items[: bisect_left(range(1, len(items) + 1), True, key=raises_peak)])


def fill_gpu(strategy: Strategy, machine: Machine, only_overflow: bool) -> Strategy:
    """Moves things to the GPU while there is room or, with `only_overflow`, until the host can hold the rest.

    It takes a few rounds, since a chain that has nothing left to move gives up its buffers.
    """
    margin = 0.0
    while True:
        room = machine.available - strategy.gpu_bytes - margin
        host = float(strategy.memory.host)
        moved = []
        for item in _offloaded(strategy):
            if item.size <= room and not (only_overflow and host <= machine.host):
                moved.append(item)
                room -= item.size
                host -= item.size
        if not moved:
            return strategy
        fuller = _make_resident(strategy, moved)
        excess = fuller.gpu_bytes - machine.available
        if excess > 0:  # Inputs cost more than their size, for one.
            margin += room + excess
            continue
        was_free = fuller.gpu_bytes == strategy.gpu_bytes
        strategy = _take_free(fuller, machine) if was_free and not only_overflow else fuller
        margin = 0.0
