"""Makes a stage of a plain forward function, with autograd for its backward.

The gradients of matrices go straight to their buffers, and adapters work as in any other stage.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.basic.norm import RMSNorm
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.linear import linear, linear_backward
from headrace.model.core.lora import LoraSaved
from headrace.model.core.sliced import Sliced
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, without
from headrace.model.core.weight import Weight


class _Handed:
    """What the stage was handed in the current call. Autograd's record holds this, and never a weight."""

    def __init__(self, weights: Weights, batch: Batch) -> None:
        self.weights, self.batch = weights, batch
        self.gradients: Gradients = {}


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, handed: _Handed) -> Tensor:
        ctx.weight, ctx.handed, ctx.lora_saved = weight, handed, LoraSaved(handed.batch)
        ctx.save_for_backward(x if weight.needs_input else None)
        return linear(weight, handed.weights, x, ctx.lora_saved)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None, None]:
        (x,), handed = ctx.saved_tensors, ctx.handed
        return linear_backward(ctx.weight, handed.weights, handed.gradients, dy[0], x, ctx.lora_saved), None, None


class Call:
    """What a plain function works with. It uses each weight once at most."""

    def __init__(self, declared: Mapping[str, Weight], weights: Weights, flow: Flow, batch: Batch, tape: Tape) -> None:
        self.flow, self.batch = flow, batch  # No gradient goes back through `flow`.
        self.tape = tape  # for its `choice`
        self.declared, self.handed = declared, _Handed(weights, batch)
        self.leaves: dict[str, Tensor] = {}

    def project(self, role: str, x: Tensor) -> Tensor:
        """x [T, in] by that matrix, with its bias and its adapter."""
        return _Project.apply(x, self.declared[role], self.handed)

    def vector(self, role: str) -> Tensor:
        """A copy in fp32, which autograd may keep."""
        copy = self.handed.weights[role].to(torch.float32, copy=True)
        if not self.declared[role].frozen:
            self.leaves[role] = copy.requires_grad_()
        return copy

    def norm(self, role: str, x: Tensor, eps: float) -> Tensor:
        return RMSNorm.apply(x, self.vector(role), eps)


class _Saved(NamedTuple):
    inputs: list[Tensor]
    output: Tensor
    leaves: dict[str, Tensor]
    handed: _Handed


class AutogradStage(Stage):
    inputs: tuple[str, ...] = ("hidden",)  # the entries of the flow that `compute` takes
    takes: tuple[str, ...] = ()  # those of them that go no further
    wide = False  # Whether it is token-wise, with inner tensors that are worth slicing.

    @abstractmethod
    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        """The new "hidden"."""

    def sliced(self, count: int) -> Stage:
        return Sliced([self], count, self.inputs, self.takes) if self.wide else self

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        call = Call(self.weights, weights, flow, batch, tape)
        inputs = [flow[name].detach().requires_grad_() for name in self.inputs]
        with torch.set_grad_enabled(tape.saving):
            output = self.compute(call, *inputs)
        call.handed.weights = {}
        tape.saved = _Saved(inputs, output, call.leaves, call.handed)
        return {**without(flow, *self.takes), "hidden": output.detach()}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        saved: _Saved = tape.saved
        saved.handed.weights, saved.handed.gradients = weights, gradients
        found = torch.autograd.grad(saved.output, [*saved.inputs, *saved.leaves.values()], dflow["hidden"])
        for role, gradient in zip(saved.leaves, found[len(saved.inputs) :], strict=True):
            gradients[role].add(gradient)
        dflow = dict(dflow)
        for name, gradient in zip(self.inputs, found, strict=False):
            # The residual stream was replaced; any other input also went on to later stages.
            dflow[name] = gradient if name == "hidden" or name not in dflow else dflow[name] + gradient
        return dflow
