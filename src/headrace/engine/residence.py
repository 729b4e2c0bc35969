"""Residence: a sampler and a trainer take turns in the same GPU memory.

During a turn every weight is whole and resident, and the sampler has memory for its cache. Both live in views of
memory that training lends, so the CUDA graphs of both sides stay valid. planner/turns.py chooses what is lent.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.engine.accum_step import GradAccumStep
from headrace.engine.graphs import release
from headrace.engine.state import TrainState
from headrace.errors import UserError
from headrace.model.core.stage import StageBase, Weights
from headrace.model.core.stored import stored_entries
from headrace.model.core.weight import Weight
from headrace.planner.request import PlanRequest
from headrace.planner.turn_advice import explain_no_turn
from headrace.planner.turns import Demand, Extent, Piece, TurnPlan, plan_turn, workspace_room
from headrace.runtime.storage import host_zeros
from headrace.runtime.whole_weights import WholeWeights
from headrace.schedule.mesh import Group
from headrace.schedule.plan import COMPUTE, Communicator


def _addresses(pieces: list[Tensor]) -> list[int]:
    return [piece.untyped_storage().data_ptr() for piece in pieces]


class Resident:
    """The weights and the memory of a turn, at fixed addresses. Outside a turn, none of it may be read or written.

    `memory` is byte tensors for the cache. A turn may find anything in them, NaNs too.
    """

    def __init__(self, state: TrainState, plan: TurnPlan, pieces: list[Tensor]) -> None:
        def view(extent: Extent) -> Tensor:
            return pieces[extent.piece].narrow(0, extent.start, extent.size)

        self.plan = plan
        self.pieces = pieces
        self._addresses = _addresses(pieces)
        self.memory = [view(extent) for extent in plan.cache]
        copies = {key: view(extent) for key, extent in plan.weights.items()}
        self.whole = WholeWeights(state.storage, state.world.rank, copies)
        self._entries = {weight.name: self._current(weight) for weight in state.model.weights}
        self._centred = [weight for weight in state.model.weights if weight.centred]

    def is_in(self, pieces: list[Tensor]) -> bool:
        """Whether its views are still views of those pieces, and at the addresses that they first had."""
        return self._addresses == _addresses(self.pieces) == _addresses(pieces)

    def _current(self, weight: Weight) -> Weights:
        return stored_entries(weight.role, weight, self.whole.stored(weight.name))

    def weights(self, stage: StageBase) -> Weights:
        """The weights that a stage of the sampled model is handed. A tied head has the embedding in its own role."""
        return {
            role + key.removeprefix(weight.role): x
            for role, weight in stage.weights.items()
            for key, x in self._entries[weight.name].items()
        }

    def refresh_centred(self) -> None:
        """Brings the centred norms up to date, since their entries are no views."""
        for weight in self._centred:
            self._entries[weight.name][weight.role].copy_(self._current(weight)[weight.role])


class Residence:
    """Gives a sampler its turns on a state. `step` is what trains that state; without it, nothing else may run on it.

    `request` is the one that the state's strategy was planned for.
    """

    def __init__(self, state: TrainState, request: PlanRequest, step: GradAccumStep | None = None) -> None:
        assert state.strategy.trains == (step is not None)
        self._state = state
        self._request = request
        self._step = step
        self._storage = state.storage
        self._device = state.storage.device
        self._resident: Resident | None = None
        self._workspace = 0  # that `_resident` leaves room for
        self._own: dict[str, Tensor] = {}  # its spare and its eager piece
        self._lasting: set[tuple[str, str]] = set()  # copies that are up to date, and stay so
        self._host: dict[str, Tensor] = {}  # where each kind of state is parked
        self._parked: list[str] = []
        self._in_turn = False

    @cached_property
    def workspace_room(self) -> int:
        """The bytes within which a demand should keep its workspace."""
        return workspace_room(self._request, self._state.strategy)

    @contextmanager
    def turn(self, demand: Demand) -> Iterator[Resident]:
        """A turn: the weights are resident, with the values that a forward pass would now use.

        The memory holds `demand.least`, and `demand.wanted` if there is room. While it yields the same object, no
        address has changed. Another object voids all views and graphs of the one before.

        Entering is collective, and all ranks give the same demand. Leaving is not collective.
        """
        self.check_idle()
        self._state.world.check_same({"the memory that their samplers need": demand})
        plan = self._plan(demand)
        self._in_turn = True
        try:
            with self._state.world.heartbeat.step(self._device):
                resident = self._arrange(plan)
                self._park(plan)
                self._fill(resident)
            yield resident
        finally:
            self._in_turn = False
            self._give_back()

    def replan(self, request: PlanRequest) -> None:
        """Frees what the turns keep between them, and plans the next ones for the memory of `request`."""
        self._request = request
        vars(self).pop("workspace_room", None)
        self._resident = None
        self._forget()

    def _forget(self) -> None:
        self._lasting.clear()
        while self._own:
            release(self._own.popitem()[1])

    def check_idle(self) -> None:
        """Makes sure that training has its memory. It must precede all that reads or changes the state."""
        if self._in_turn:
            raise UserError("The Session is sampling, and has lent its memory for that. Call it again once that ends.")
        if self._parked:  # An interrupt has cut `_give_back` short.
            self._give_back()

    def _plan(self, demand: Demand) -> TurnPlan:
        """The last turn's plan if it serves, and else a new one."""
        last = self._resident
        if last and demand.workspace <= self._workspace and last.plan.holds(demand.layout, demand.wanted):
            return last.plan
        strategy = self._state.strategy
        buffers = {key: x.nbytes for key, x in self._storage.buffers.items()} if self._step else {}
        state = {kind: x.nbytes for kind, x in self._storage.parkable.items()}
        plan = plan_turn(self._request, strategy, demand, buffers, state)
        if plan is None:
            raise UserError(explain_no_turn(self._request, strategy, demand))
        self._workspace = demand.workspace
        return plan

    def _arrange(self, plan: TurnPlan) -> Resident:
        last = self._resident
        self._resident = None
        if not (last and last.plan == plan):
            last = None
            self._forget()
        # The graph's piece comes first, since the warm-up for its capture needs the eager one's room.
        borrowed = {piece: self._borrow(piece) for piece in sorted(plan.pieces, key=lambda x: x.source != "graph")}
        pieces = [borrowed[piece] for piece in plan.pieces]
        self._resident = last if last and last.is_in(pieces) else Resident(self._state, plan, pieces)
        return self._resident

    def _borrow(self, piece: Piece) -> Tensor:
        if piece.source == "buffer":
            return self._storage.buffers[piece.key].flatten().view(torch.uint8)
        if piece.source == "state":
            return self._storage.parkable[str(piece.key)].view(torch.uint8)
        if piece.source == "graph":
            assert self._step is not None
            return self._step.lend_activations(piece.size)
        if piece.source not in self._own:
            self._empty_cache()
            self._own[piece.source] = torch.empty(piece.size, dtype=torch.uint8, device=self._device)
        elif not self._own[piece.source].untyped_storage().nbytes():
            self._empty_cache()
            self._own[piece.source].untyped_storage().resize_(piece.size)  # Its views are whole again.
        return self._own[piece.source]

    def _park(self, plan: TurnPlan) -> None:
        kinds = [str(piece.key) for piece in plan.pieces if piece.source == "state"]
        for kind in kinds:
            state = self._storage.parkable[kind]
            if kind not in self._host:  # Pinning is slow, so it is kept.
                self._host[kind] = host_zeros(len(state), state.dtype, self._device)
            self._host[kind].copy_(state, non_blocking=True)
        self._parked = kinds

    def _fill(self, resident: Resident) -> None:
        weights = self._storage.model_graph.weights
        plan = resident.plan
        for (name, kind), extent in plan.weights.items():
            if (name, kind) not in self._lasting:
                resident.whole.fill(name, kind, self._group)
            if plan.pieces[extent.piece].source == "spare" and (weights[name].frozen or not self._step):
                self._lasting.add((name, kind))
        resident.refresh_centred()
        self._synchronize()

    def _group(self, group: Group) -> dist.ProcessGroup:
        """One of the step's own communicators, since another would take more of the GPU's memory."""
        strategy = self._state.strategy
        known = (name for name in strategy.plan.communicators if name.group == group)
        return self._state.world.group(strategy.mesh, next(known, Communicator(group, COMPUTE)), self._device)

    def _give_back(self) -> None:
        self._synchronize()  # The sampler may have streams of its own.
        for kind in self._parked:
            self._storage.parkable[kind].copy_(self._host[kind], non_blocking=True)
        self._synchronize()
        self._parked = []
        if "eager" in self._own:
            release(self._own["eager"])
        if self._step:
            self._empty_cache()

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _empty_cache(self) -> None:
        """Returns what one side's passes have left cached, since the other's tensors have other sizes."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
