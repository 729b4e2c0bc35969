"""The memory of a sampler's turn: which of training's memory it borrows, and where the weights and its cache go.

Between two steps, the chains' buffers and the activations' memory hold nothing. The gradient sums and the optimizer
state can be parked on the host. A turn borrows only as many of these as it needs.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from headrace.model.core.cache import CacheLayout
from headrace.planner.memory import buffer_bytes
from headrace.planner.request import PlanRequest
from headrace.planner.strategy import Strategy
from headrace.runtime.storage import PARKABLE, state_dtypes, state_numel, stored_kinds
from headrace.runtime.whole_weights import copy_bytes

_ALIGNMENT = 256  # bytes


class CacheSize(NamedTuple):
    slots: int
    pages: int


@dataclass(frozen=True)
class Demand:
    """The memory that a sampler needs beside the weights."""

    layout: CacheLayout
    least: CacheSize  # with which it can finish
    wanted: CacheSize  # with which no sequence waits
    workspace: int = 0  # bytes that it allocates itself: a prefill's activations, and the decode step's

    @property
    def least_bytes(self) -> int:
        return self.layout.nbytes(*self.least)

    @property
    def wanted_bytes(self) -> int:
        return self.layout.nbytes(*self.wanted)


class Piece(NamedTuple):
    """A contiguous piece of a GPU's memory that a turn can borrow.

    "spare" is what training leaves of the budget. "graph" holds the activations of a captured step. "eager" is the room
    of eager passes, which a turn allocates and frees, so that it alone may move.
    """

    source: Literal["spare", "buffer", "graph", "state", "eager"]
    key: Hashable  # which buffer, or which kind of state
    size: int


class Extent(NamedTuple):
    """A range of bytes in one of a turn's pieces."""

    piece: int
    start: int
    size: int


@dataclass(frozen=True)
class TurnPlan:
    """The pieces that a turn borrows, and their division."""

    pieces: tuple[Piece, ...]
    weights: Mapping[tuple[str, str], Extent]  # the copies, by weight and kind of tensor
    cache: tuple[Extent, ...]  # all that they leave

    @property
    def parked(self) -> int:
        """The bytes that wait on the host."""
        return sum(piece.size for piece in self.pieces if piece.source == "state")

    def holds(self, layout: CacheLayout, size: CacheSize) -> bool:
        return layout.place([extent.size for extent in self.cache], *size) is not None


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _pack(sizes: Sequence[int], rooms: Sequence[int]) -> list[Extent] | None:
    """First-fit-decreasing bin packing: the place of each size, or None if they do not fit."""
    used = [0] * len(rooms)
    places = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        size = sizes[index]
        piece = next((piece for piece, room in enumerate(rooms) if used[piece] + _aligned(size) <= room), None)
        if piece is None:
            return None
        places[index] = Extent(piece, used[piece], size)
        used[piece] += _aligned(size)
    return [places[index] for index in range(len(sizes))]


def _divide(pieces: Sequence[Piece], copies: Mapping[tuple[str, str], int]) -> TurnPlan | None:
    """Puts the copies into the smallest pieces first, which leaves the cache's memory in few."""
    ordered = sorted(pieces, key=lambda piece: piece.size)
    places = _pack(list(copies.values()), [piece.size for piece in ordered])
    if places is None:
        return None
    used = [0] * len(ordered)
    for place in places:
        used[place.piece] += _aligned(place.size)
    rest = [Extent(index, used[index], piece.size - used[index]) for index, piece in enumerate(ordered)]
    return TurnPlan(tuple(ordered), dict(zip(copies, places, strict=True)), tuple(x for x in rest if x.size))


def weight_copies(strategy: Strategy) -> dict[tuple[str, str], int]:
    """The bytes of each tensor that a turn copies from the host or gathers, by weight and kind."""
    return copy_bytes(strategy.model_graph, strategy.mesh, strategy.placement, strategy.costs.value_size)


def _graph_bytes(request: PlanRequest, strategy: Strategy) -> int:
    """The size of one block for a captured step's activations. There, the logits reuse what others have freed."""
    if not strategy.trains or request.options.cuda_graph == "off":
        return 0
    step = replace(strategy, evaluates=False)
    return _aligned(step.memory.activations + step.fragmentation)


def _idle_pieces(request: PlanRequest, strategy: Strategy, workspace: int) -> tuple[Piece, Piece, Piece]:
    """The spare, the graph's and the eager piece. The workspace comes out of the last, and then out of the first."""
    memory = strategy.memory
    without_training = memory.weights + strategy.costs.images.workspace
    taken = strategy.gpu_bytes if strategy.trains else without_training
    lasting = memory.peak - memory.activations if strategy.trains else without_training
    graph = _graph_bytes(request, strategy)
    eager = taken - lasting - graph - workspace - strategy.overhead * strategy.trains
    spare = int(request.room.available) - taken + min(eager, 0)
    return Piece("spare", None, spare), Piece("graph", None, graph), Piece("eager", None, max(eager, 0))


def resident_bytes(strategy: Strategy) -> int:
    """The bytes of all weights on one GPU during a turn. A rank's shards stay beside the gathered copies."""
    return strategy.memory.weights + sum(weight_copies(strategy).values())


def workspace_room(request: PlanRequest, strategy: Strategy) -> int:
    """The bytes that a sampler should allocate itself at most: what training frees, rather than only lends.

    The cache keeps at least half of what the weights leave.
    """
    spare, _, eager = _idle_pieces(request, strategy, 0)
    return min(spare.size + eager.size, (int(request.room.available) - resident_bytes(strategy)) // 2)


def _host_room(request: PlanRequest, strategy: Strategy) -> float:
    """The bytes that can be parked. Where the device's memory is the host's, parking would free nothing."""
    if request.machine.unified or (request.options.device == "cpu" and not request.options.gpu_memory):
        return 0
    return request.room.host - strategy.memory.host


def plan_turn(
    request: PlanRequest,
    strategy: Strategy,
    demand: Demand,
    buffers: Mapping[Hashable, int],
    state: Mapping[str, int],
) -> TurnPlan | None:
    """The plan that borrows least for the wanted cache, or else all that it can. None if the least cache does not fit.

    `buffers` and `state` are the bytes of the chains' buffers and of each kind of state on the GPU.
    """
    spare, graph, eager = _idle_pieces(request, strategy, demand.workspace)
    if spare.size < 0:
        return None
    copies = weight_copies(strategy)
    total = sum(map(_aligned, copies.values())) + demand.wanted_bytes
    if total <= spare.size:
        return _divide([spare._replace(size=total)], copies)

    loans = [[Piece("buffer", key, size) for key, size in buffers.items()], [graph if graph.size else eager]]
    host = _host_room(request, strategy)
    for kind in PARKABLE:
        if 0 < state.get(kind, 0) <= host:
            loans.append([Piece("state", kind, state[kind])])
            host -= state[kind]
    if graph.size:  # It comes last, since the decode step must be captured anew if it moves.
        loans.append([eager])
    pieces = [spare]
    for loan in loans:
        pieces += loan
        plan = _divide([piece for piece in pieces if piece.size], copies)
        if plan and plan.holds(demand.layout, demand.wanted):
            return plan
    return plan if plan and plan.holds(demand.layout, demand.least) else None


def estimate_turn(request: PlanRequest, strategy: Strategy, demand: Demand) -> TurnPlan | None:
    """`plan_turn` for a run that is not loaded. It counts the tensors that it could borrow without their padding."""
    if not strategy.trains:
        return plan_turn(request, strategy, demand, {}, {})
    options = request.options
    dtypes = state_dtypes(getattr(torch, options.dtype), options.optimizer_state, math.inf)
    state: Counter[str] = Counter()
    for weight in strategy.model_graph.trained.values():
        elements = strategy.mesh.share(weight, 0).size
        for kind, on_host in stored_kinds(weight, dtypes, strategy.placement).items():
            if kind in PARKABLE and not on_host:
                state[kind] += state_numel(kind, elements, weight.shape) * dtypes[kind].itemsize
    # Codes and scales land in tensors of their own, of which only the sum is known here.
    sizes = buffer_bytes(strategy.plan, strategy.costs)
    buffers: dict[Hashable, int] = {buffer: size for buffer, size in sizes.items() if buffer.slot != "landing"}
    return plan_turn(request, strategy, demand, buffers, state)
