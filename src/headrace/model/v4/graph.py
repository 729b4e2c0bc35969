"""Autograd for a stage with large matrices: their gradients go straight to their buffers, and they take adapters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.autograd import RMSNorm
from headrace.kernels.dense import accumulate_product
from headrace.model.lora import DenseAdapter
from headrace.model.stage import Gradients, Weight, Weights


class _Handed:
    """What the stage was handed in the current call."""

    def __init__(self, weights: Weights, adapters: Mapping[str, DenseAdapter]) -> None:
        self.weights, self.adapters = weights, adapters
        self.gradients: Gradients = {}


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, handed: _Handed, role: str, groups: int) -> Tensor:
        weight, low = handed.weights[role], None
        if adapter := handed.adapters.get(role):
            y, low = adapter.forward(handed.weights, x, None)
        else:
            y = x.new_empty(len(x), len(weight))
            for inputs, matrix, outputs in zip(
                x.chunk(groups, 1), weight.chunk(groups), y.chunk(groups, 1), strict=True
            ):
                accumulate_product(inputs, matrix.T, outputs, accumulate=False)
        ctx.save_for_backward(x, low)
        ctx.settings = (handed, role, groups)
        return y

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None, None, None]:
        (x, low), (handed, role, groups) = ctx.saved_tensors, ctx.settings
        if adapter := handed.adapters.get(role):
            return adapter.backward(handed.weights, handed.gradients, dy[0], x, low), None, None, None
        dx, gradient = x.new_empty(x.shape), handed.gradients.get(role)
        for group, doutputs in enumerate(dy[0].chunk(groups, 1)):
            matrix = handed.weights[role].chunk(groups)[group]
            accumulate_product(doutputs, matrix, dx.chunk(groups, 1)[group], accumulate=False)
            if gradient:
                buffer = gradient.buffer.chunk(groups)[group]
                accumulate_product(doutputs.T, x.chunk(groups, 1)[group], buffer, gradient.accumulate)
        return dx, None, None, None


class Graph:
    """The record of one forward, in which each weight is used once at most. After `close` it holds none of them."""

    def __init__(self, declared: Mapping[str, Weight], weights: Weights, adapters: Mapping[str, DenseAdapter]) -> None:
        self._declared, self._handed = declared, _Handed(weights, adapters)
        self._copies: dict[str, Tensor] = {}

    def project(self, role: str, x: Tensor, groups: int = 1) -> Tensor:
        """With several groups, each band of the weight's rows takes its own band of the columns of x."""
        return _Project.apply(x, self._handed, role, groups)

    def small(self, role: str) -> Tensor:
        """A copy in fp32, which autograd may keep."""
        copy = self._handed.weights[role].to(torch.float32, copy=True)
        if not self._declared[role].frozen:
            self._copies[role] = copy.requires_grad_()
        return copy

    def norm(self, role: str, x: Tensor, eps: float) -> Tensor:
        return RMSNorm.apply(x, self.small(role), eps)

    def close(self, inputs: list[Tensor], output: Tensor) -> Tensor:
        self._handed.weights, self._inputs, self._output = {}, inputs, output
        return output.detach()

    def backward(self, weights: Weights, gradients: Gradients, doutput: Tensor) -> tuple[Tensor, ...]:
        """The gradients of the inputs."""
        self._handed.weights, self._handed.gradients = weights, gradients
        found = torch.autograd.grad(self._output, [*self._inputs, *self._copies.values()], doutput)
        for role, gradient in zip(self._copies, found[len(self._inputs) :], strict=True):
            gradients[role].add(gradient)
        return found[: len(self._inputs)]
