"""Weights, gradients and optimizer state, resident on one device as flat tensors that share one layout."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from headrace.model.stage import Weight

_ALIGNMENT = 128  # elements; the gaps stay zero


class Span(NamedTuple):
    """A run of elements that one optimizer launch updates."""

    value: Tensor
    master: Tensor | None
    gradient: Tensor
    mean: Tensor
    variance: Tensor
    first: int  # the logical index of its first element
    decays: bool


def state_dtypes(dtype: torch.dtype, state: Literal["fp32", "bf16"] | None) -> dict[str, torch.dtype]:
    """The tensors kept for each weight. Without `state` the weights are not trained."""
    if state is None:
        return {"value": dtype}
    if state == "bf16":
        return {"value": dtype, "gradient": dtype, "mean": torch.bfloat16, "variance": torch.bfloat16}
    wide = ["gradient", "mean", "variance"] + ([] if dtype == torch.float32 else ["master"])
    return {"value": dtype, **dict.fromkeys(wide, torch.float32)}


class Storage:
    def __init__(
        self,
        weights: Sequence[Weight],
        dtype: torch.dtype,
        state: Literal["fp32", "bf16"] | None,
        device: torch.device,
    ) -> None:
        self.device = device
        # Matrices decay and vectors (norms, biases) do not. With the matrices first, each kind is one span.
        self._starts: dict[Weight, int] = {}
        size = self._decayed = 0
        for weight in sorted(weights, key=lambda weight: len(weight.shape) == 1):
            self._starts[weight] = size
            size += -(-weight.size // _ALIGNMENT) * _ALIGNMENT
            if len(weight.shape) > 1:
                self._decayed = size
        self._flat = {
            kind: torch.zeros(size, dtype=kind_dtype, device=device)
            for kind, kind_dtype in state_dtypes(dtype, state).items()
        }

    def _view(self, kind: str, weight: Weight) -> Tensor:
        return self._flat[kind].narrow(0, self._starts[weight], weight.size).view(weight.shape)

    def value(self, weight: Weight) -> Tensor:
        """What stages compute with."""
        return self._view("value", weight)

    def gradient(self, weight: Weight) -> Tensor:
        return self._view("gradient", weight)

    def read(self, weight: Weight, start: int, count: int) -> Tensor:
        """A flat view of some of the weight's elements, from its most precise copy."""
        return self._view("master" if "master" in self._flat else "value", weight).view(-1).narrow(0, start, count)

    def write(self, weight: Weight, start: int, values: Tensor) -> None:
        """Sets the weight's elements from `start` on."""
        precise = self.read(weight, start, values.numel()).copy_(values.flatten())
        self.value(weight).view(-1).narrow(0, start, values.numel()).copy_(precise)

    def spans(self) -> list[Span]:
        spans = []
        for part, decays in ((slice(0, self._decayed), True), (slice(self._decayed, None), False)):
            flat = {kind: tensor[part] for kind, tensor in self._flat.items()}
            spans.append(Span(master=flat.pop("master", None), first=part.start, decays=decays, **flat))
        return spans
