"""A plain stage whose weights' gradients autograd returns, in the weights' own precision."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from headrace.model.plain import Call, PlainStage, _Saved
from headrace.model.stage import Batch, Flow, Tally, Tape, Weights


class _WeightView(NamedTuple):
    """Stands in autograd's record for a view of a weight, which may be elsewhere by the time of backward."""

    role: str
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _WeightSwap:
    """Hooks for autograd's saved tensors."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def pack(self, tensor: Tensor) -> Tensor | _WeightView:
        for role, weight in self.weights.items():
            if 0 <= (offset := tensor.data_ptr() - weight.data_ptr()) < weight.nbytes:
                return _WeightView(role, tensor.shape, tensor.stride(), offset // weight.itemsize)
        return tensor.detach()

    def unpack(self, packed: Tensor | _WeightView) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        weight = self.weights[packed.role]
        return weight.as_strided(packed.shape, packed.stride, int(weight.storage_offset()) + packed.offset)


class _Call(Call):
    def project(self, role: str, x: Tensor) -> Tensor:
        return linear(x, self.handed.weights[role])

    def vector(self, role: str) -> Tensor:
        return self.handed.weights[role]


class AutogradStage(PlainStage):
    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        leaves = {role: x.detach().requires_grad_() for role, x in weights.items() if not self.weights[role].frozen}
        inputs = [flow[name].detach().requires_grad_() for name in self.inputs]
        swap: Any = _WeightSwap(weights)
        with torch.set_grad_enabled(tape.saving), torch.autograd.graph.saved_tensors_hooks(swap.pack, swap.unpack):
            hidden = self.compute(_Call(self.weights, {**weights, **leaves}, flow, batch, tape), *inputs)
        tape.saved = _Saved(inputs, hidden, leaves, swap)
        return {**flow, "hidden": hidden.detach()}
