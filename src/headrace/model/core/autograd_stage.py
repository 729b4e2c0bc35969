"""Stages that are written as a forward function, with autograd for their backward.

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


class _CallState:
    """The arguments of the stage's current call. Autograd's graph holds this, and never a weight."""

    def __init__(self, weights: Weights, batch: Batch) -> None:
        self.weights = weights
        self.batch = batch
        self.gradients: Gradients = {}


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, state: _CallState) -> Tensor:
        ctx.weight = weight
        ctx.state = state
        ctx.lora_saved = LoraSaved(state.batch)
        ctx.save_for_backward(x if weight.needs_input else None)
        return linear(weight, state.weights, x, ctx.lora_saved)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        state = ctx.state
        return linear_backward(ctx.weight, state.weights, state.gradients, dy[0], x, ctx.lora_saved), None, None


class Call:
    """The access to weights that `AutogradStage.compute` has. It may use each weight once at most."""

    def __init__(self, declared: Mapping[str, Weight], weights: Weights, flow: Flow, batch: Batch, tape: Tape) -> None:
        self.flow = flow  # No gradient goes back through `flow`.
        self.batch = batch
        self.tape = tape  # for its `kept`
        self.declared = declared
        self.state = _CallState(weights, batch)
        self.leaves: dict[str, Tensor] = {}

    def project(self, role: str, x: Tensor) -> Tensor:
        """The linear layer of that role on x [T, in], with its bias and its adapter."""
        return _Project.apply(x, self.declared[role], self.state)

    def vector(self, role: str) -> Tensor:
        """An fp32 copy of a small weight, which autograd may keep."""
        copy = self.state.weights[role].to(torch.float32, copy=True)
        if not self.declared[role].frozen:
            self.leaves[role] = copy.requires_grad_()
        return copy

    def norm(self, role: str, x: Tensor, eps: float) -> Tensor:
        return RMSNorm.apply(x, self.vector(role), eps)


class _Saved(NamedTuple):
    inputs: list[Tensor]
    output: Tensor
    leaves: dict[str, Tensor]
    state: _CallState


class AutogradStage(Stage):
    """A stage that defines only `compute`."""

    inputs: tuple[str, ...] = ("hidden",)  # the entries of the flow that `compute` takes
    takes: tuple[str, ...] = ()  # those of them that go no further
    sliceable = False  # Whether it is token-wise, with inner tensors that are worth slicing.

    @abstractmethod
    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        """Returns the new "hidden"."""

    def sliced(self, count: int) -> Stage:
        return Sliced([self], count, self.inputs, self.takes) if self.sliceable else self

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        call = Call(self.weights, weights, flow, batch, tape)
        inputs = [flow[name].detach().requires_grad_() for name in self.inputs]
        with torch.set_grad_enabled(tape.saving):
            output = self.compute(call, *inputs)
        call.state.weights = {}
        tape.saved = _Saved(inputs, output, call.leaves, call.state)
        return {**without(flow, *self.takes), "hidden": output.detach()}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        saved: _Saved = tape.saved
        saved.state.weights = weights
        saved.state.gradients = gradients
        grads = torch.autograd.grad(saved.output, [*saved.inputs, *saved.leaves.values()], dflow["hidden"])
        for role, gradient in zip(saved.leaves, grads[len(saved.inputs) :], strict=True):
            gradients[role].add(gradient)
        dflow = dict(dflow)
        for name, gradient in zip(self.inputs, grads, strict=False):
            # The residual stream was replaced; any other input also went on to later stages.
            dflow[name] = gradient if name == "hidden" or name not in dflow else dflow[name] + gradient
        return dflow
