"""The reference policy of --kl-coef: the weights that a run starts from, which take turns with the trained ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from headrace.engine.state import TrainState
from headrace.model.parts.router import EXPERT_BIAS
from headrace.runtime.storage import used_kinds

_PIECE = 1 << 24  # elements


class ReferencePolicy:
    """A copy on the host of all that training changes in this rank's shards. Under LoRA that is just the adapters."""

    def __init__(self, state: TrainState) -> None:
        """`state` must be as the run starts."""
        storage = state.storage
        graph = storage.model_graph
        biases = [weight.name for weight in state.model.weights if weight.role == EXPERT_BIAS]
        names = dict.fromkeys([*graph.trained, *biases])
        self._device = storage.device
        self._live = [storage.shards[name].tensors[kind] for name in names for kind in used_kinds(graph.weights[name])]
        self._synchronize()
        self._other = [tensor.to("cpu", copy=True) for tensor in self._live]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Gives forward passes the reference's weights. No address changes, so the CUDA graphs stay valid."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        self._synchronize()  # An offloaded shard may be on its way to or from the GPU.
        for live, other in zip(self._live, self._other, strict=True):
            for piece, other_piece in zip(live.split(_PIECE), other.split(_PIECE), strict=True):
                held = piece.to("cpu", copy=True)
                piece.copy_(other_piece)
                other_piece.copy_(held)
        self._synchronize()

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
