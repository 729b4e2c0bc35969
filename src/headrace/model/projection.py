"""What the attention stages share: projections that may have a bias and an adapter, and norms."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from headrace.kernels.norm import rms_norm_backward
from headrace.model.lora import DenseAdapter, declare
from headrace.model.spec import Lora
from headrace.model.stage import Gradients, Weight, Weights

Lows = dict[str, Tensor]  # what the adapters keep for backward, by role


class Projections:
    """The base of a stage whose matrices are all projections. The bias of one has its role, with `_bias` added."""

    def __init__(self, weights: list[Weight], lora: Lora | None) -> None:
        self.weights = declare(lora, *weights)
        matrices = [weight for weight in self.weights.values() if len(weight.shape) == 2]
        self.adapters = {weight.role: DenseAdapter(weight, lora) for weight in matrices} if lora else {}
        for adapter in self.adapters.values():
            self.weights |= adapter.weights

    def project(self, role: str, weights: Weights, x: Tensor, lows: Lows) -> Tensor:
        if not self.adapters:
            return linear(x, weights[role], weights.get(f"{role}_bias"))
        y, lows[role] = self.adapters[role].forward(weights, x, weights.get(f"{role}_bias"))
        return y

    def project_onto(self, hidden: Tensor, scale: float, role: str, weights: Weights, x: Tensor, lows: Lows) -> Tensor:
        """`hidden` plus `scale` times the projection."""
        if self.adapters:
            y = self.project(role, weights, x, lows)
            return torch.add(hidden, y, alpha=scale, out=y)
        hidden = torch.addmm(hidden, x, weights[role].T, alpha=scale)
        return hidden.add_(weights[f"{role}_bias"], alpha=scale) if f"{role}_bias" in weights else hidden

    def project_backward(
        self,
        role: str,
        weights: Weights,
        gradients: Gradients,
        dy: Tensor,
        x: Tensor,
        lows: Lows,
        dx: Tensor | None = None,
    ) -> Tensor:
        """The gradient of x. Where x has other uses, `dx` has their gradient, and is added to."""
        if role in gradients:
            gradients[role].add_product(dy.T, x)
        if bias := gradients.get(f"{role}_bias"):
            bias.add(dy.sum(0, dtype=torch.float32))
        if self.adapters:
            own = self.adapters[role].backward(weights, gradients, dy, x, lows[role])
            return own if dx is None else dx.add_(own)
        return dy @ weights[role] if dx is None else dx.addmm_(dy, weights[role])


def norm_backward(
    role: str, weights: Weights, gradients: Gradients, dy: Tensor, x: Tensor, eps: float, residual: Tensor | None = None
) -> Tensor:
    """The gradient of x, plus that in `residual`."""
    dx, dweight = rms_norm_backward(dy, x, weights[role], eps, residual, role in gradients)
    if dweight is not None:
        gradients[role].add(dweight)
    return dx
