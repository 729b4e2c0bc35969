"""Forward and backward passes over any number of examples, for a `Session` and for RL."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from torch import Tensor

from headrace.base.sharing import Sharing
from headrace.data.images.reader import ImageReader
from headrace.engine.accum_step import GradAccumStep
from headrace.engine.examples import Examples, Packed
from headrace.engine.forward_step import ForwardStep, passes_over
from headrace.engine.runner import StepConfig
from headrace.engine.state import TrainState
from headrace.kernels.attention.backend import Packing
from headrace.model.from_options import replay_columns
from headrace.model.objectives.policy import POLICY
from headrace.model.parts.router import REPLAY
from headrace.runtime.distributed.context import DistContext

_Result = TypeVar("_Result")


class Added(NamedTuple):
    """The result of the passes that added to the gradients."""

    loss: float
    logprobs: list[Tensor]
    input_tokens: int
    computed_tokens: int


def in_order(world: DistContext, own: Mapping[int, _Result]) -> list[_Result]:
    """The results of all ranks, by their indices. Collective: all ranks must call it."""
    by_index = {index: x for theirs in world.all_gather_object(own) for index, x in theirs.items()}
    return [by_index[index] for index in range(len(by_index))]


class Passes:
    """Packs examples, and runs as many passes as they fill. Collective: all ranks give the same examples."""

    def __init__(self, state: TrainState, config: StepConfig, sharing: Sharing | None) -> None:
        packing = Packing(state.seq_len, one_per_row=False, branch_multiple=sharing.multiple if sharing else 0)
        replay = replay_columns(state.model.spec)
        self._state = state
        self._sharing = sharing
        self._columns = {**POLICY.columns, **replay}
        self._forward_step = ForwardStep(state, packing, POLICY, replay)
        self.accum_step = GradAccumStep(state, config, packing, replay)

    def pack(self, examples: Examples, reader: ImageReader | None = None) -> Packed:
        return Packed(examples, self._state.model.spec, self._state.seq_len, self._sharing, reader)

    def accept_images(self) -> None:
        """Loads the tower for passes that were built for text. Their sums stay, and the next one is captured anew."""
        tower = self._state.tower
        assert tower is not None
        self.accum_step.close()
        tower.load()
        for inputs in (self._forward_step.inputs, self.accum_step.inputs):
            inputs.accept_images(tower)

    def score(self, packed: Packed, routes: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """Each example's log-probabilities and, with `routes`, the experts that its tokens took."""
        inputs = self._forward_step.inputs
        layers = list(self._state.model.spec.routers)
        logprobs: dict[int, Tensor] = {}
        routing: dict[int, Tensor] = {}
        for indices in passes_over(len(packed.rows), inputs.sequences_per_pass):
            self._forward_step.score(packed.take(indices, self._columns))
            logprobs |= packed.unpack_logprobs(indices[inputs.local], inputs.read_scores()[0])
            if routes:
                routing |= packed.unpack_routing(indices[inputs.local], inputs.read(REPLAY)[:, :, layers])
        return in_order(self._state.world, logprobs), in_order(self._state.world, routing)

    def add(self, packed: Packed) -> Added:
        """Adds the gradient of the loss that the examples' columns describe."""
        inputs = self.accum_step.inputs
        loss = 0.0
        logprobs: dict[int, Tensor] = {}
        input_tokens = 0
        computed_tokens = 0
        for indices in passes_over(len(packed.rows), inputs.sequences_per_pass):
            batch = packed.take(indices, self._columns)
            loss += self.accum_step.add(batch)
            input_tokens += batch.input_tokens
            computed_tokens += batch.computed_tokens
            logprobs |= packed.unpack_logprobs(indices[inputs.local], inputs.read_scores()[0])
        return Added(loss, in_order(self._state.world, logprobs), input_tokens, computed_tokens)
