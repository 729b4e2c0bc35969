"""Adapters: two thin weights beside a frozen one, which together stand for W + scale * B @ A.

Forward, `low` is scale * x @ A.T, and the result gains low @ B.T. Backward, `dlow` is scale * dy @ B, and the input's
gradient gains dlow @ A. With the scale in these two, the gradients of B and A are just dy.T @ low and dlow.T @ x.
"""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.kernels.dense import accumulate_product, product_fp32
from headrace.kernels.grouped import thin_gradient, thin_product
from headrace.model.spec import Lora
from headrace.model.stage import Gradients, Weight, Weights, by_role


def declare(lora: Lora | None, *weights: Weight) -> dict[str, Weight]:
    """Weights of the base model, which LoRA freezes."""
    return by_role(*(replace(weight, frozen=weight.frozen or lora is not None) for weight in weights))


class Adapter:
    """Each projection that is stacked in a dense weight has its own A and B. An expert's gate and up share an A.

    A `transposed` base is stored as [E, in, out]. A and B keep their shapes, so it gains the transpose of B @ A.
    """

    def __init__(self, base: Weight, lora: Lora, transposed: bool = False) -> None:
        *experts, height, width = base.shape
        if transposed:
            height, width = width, height
        self.transposed = transposed
        self.base, self.rank, self.scale = base, lora.rank, lora.alpha / lora.rank
        self.parts = parts = base.parts if base.parts and not experts else (height,)
        ranks, chain = (lora.rank,) * len(parts), base.chain if experts else None
        self.a = Weight(f"{base.role}_a", base.layer, (*experts, sum(ranks), width), "uniform", ranks, chain=chain)
        self.b = Weight(f"{base.role}_b", base.layer, (*experts, height, lora.rank), "zeros", parts, chain=chain)
        self.weights = by_role(self.a, self.b)


class DenseAdapter(Adapter):
    """The small term is written first and the large product adds to it, so their sum is rounded once."""

    def _diagonal(self, weights: Weights) -> Tensor:
        b = weights[self.b.role]
        return torch.block_diag(*b.split(list(self.parts))) if self.parts[1:] else b

    def _scaled(self, x: Tensor, thin: Tensor) -> Tensor:
        out = x.new_empty(len(x), thin.shape[1])
        accumulate_product(x, thin, out, accumulate=False, scale=self.scale)
        return out

    def forward(self, weights: Weights, x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The adapted projection of x, and `low`."""
        low = self._scaled(x, weights[self.a.role].T)
        y = torch.nn.functional.linear(low, self._diagonal(weights)).addmm_(x, weights[self.base.role].T)
        return y if bias is None else y.add_(bias), low

    def backward(self, weights: Weights, gradients: Gradients, dy: Tensor, x: Tensor, low: Tensor) -> Tensor:
        """The gradient of x."""
        dlow = self._scaled(dy, self._diagonal(weights))
        gradients[self.a.role].add_product(dlow.T, x)
        bands = product_fp32(dy.T, low).split(list(self.parts))
        gradients[self.b.role].add(torch.cat([band.split(self.rank, 1)[part] for part, band in enumerate(bands)]))
        return (dlow @ weights[self.a.role]).addmm_(dy, weights[self.base.role])


class ExpertAdapter(Adapter):
    """`low` and `dlow` have a row for each slot. `tokens` picks each slot's row of x or dy."""

    def low(self, weights: Weights, x: Tensor, offsets: Tensor, tokens: Tensor | None = None) -> Tensor:
        return thin_product(x, weights[self.a.role].mT, offsets, tokens, self.scale)

    def dlow(self, weights: Weights, dy: Tensor, offsets: Tensor, tokens: Tensor | None = None) -> Tensor:
        return thin_product(dy, weights[self.b.role], offsets, tokens, self.scale)

    def add_gradients(
        self,
        gradients: Gradients,
        dy: Tensor,
        x: Tensor,
        dlow: Tensor,
        low: Tensor,
        offsets: Tensor,
        dy_tokens: Tensor | None = None,
        x_tokens: Tensor | None = None,
    ) -> None:
        a, b = gradients[self.a.role], gradients[self.b.role]
        thin_gradient(dlow, x, offsets, a.buffer, a.accumulate, None, x_tokens)
        thin_gradient(dy, low, offsets, b.buffer, b.accumulate, dy_tokens, None)
