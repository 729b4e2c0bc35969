"""The adapter that makes a stage of a plain forward function, with autograd for its backward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.model.stage import Batch, Flow, Gradients, Tally, Tape, Weight, Weights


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


@dataclass
class PlainStage:
    """`function(weights, *inputs)` gives the new residual stream. `reads` names its inputs in the flow."""

    weights: dict[str, Weight]
    function: Callable[..., Tensor]
    reads: tuple[str, ...] = ("hidden",)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        leaves = {role: x.detach().requires_grad_() for role, x in weights.items() if not self.weights[role].frozen}
        inputs = [flow[name].detach().requires_grad_() for name in self.reads]
        swap = _WeightSwap(weights)
        with torch.set_grad_enabled(tape.saving), torch.autograd.graph.saved_tensors_hooks(swap.pack, swap.unpack):
            hidden = self.function({**weights, **leaves}, *inputs)
        tape.saved = (hidden, inputs, leaves, swap)
        return {**flow, "hidden": hidden.detach()}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        hidden, inputs, leaves, swap = tape.saved
        swap.weights = weights
        found = torch.autograd.grad(hidden, [*inputs, *leaves.values()], dflow["hidden"])
        for role, gradient in zip(leaves, found[len(inputs) :], strict=True):
            gradients[role].add(gradient)
        dflow = dict(dflow)
        for name, gradient in zip(self.reads, found, strict=False):
            # The residual stream was replaced; any other input also went on to later stages.
            dflow[name] = gradient if name == "hidden" or name not in dflow else dflow[name] + gradient
        return dflow
