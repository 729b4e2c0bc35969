"""MLA's up-projection as the queries and the output absorb it, so that all heads attend to the latent itself.

A head's rows of the weight map the latent to its key, and then to its value. An adapter is absorbed as its two factors,
and is never merged. These products take no FP8 operands, so a quantised weight is dequantised for each use.
"""

from typing import Literal

import torch
from torch import Tensor

from headrace.kernels.basic.gemm import bmm_into, matmul
from headrace.kernels.quant.fp8 import Fp8Tensor
from headrace.model.core.stage import SCALES, Gradients, Weights
from headrace.model.core.stored import dequantized
from headrace.model.core.weight import Weight

Side = Literal["keys", "values"]


def _plain(weight: Weight, weights: Weights, dtype: torch.dtype) -> Tensor:
    if weight.sampled:
        return dequantized(weight, weights, dtype)
    if weight.role + SCALES in weights:
        return Fp8Tensor(weights[weight.role], weights[weight.role + SCALES], dtype).dequantize().to(dtype)
    return weights[weight.role]


def _outer_sum(x: Tensor, y: Tensor) -> Tensor:
    """Each head's sum over the tokens, of the outer products of x [T, heads, M] and y [T, heads, N]."""
    return matmul(x.permute(1, 2, 0), y.transpose(0, 1))


class AbsorbedProjection:
    """The up-projection for one use. It maps between heads [T, heads, D] and latents [T, heads, C].

    The tokens and heads of both may be strided.
    """

    def __init__(self, weight: Weight, weights: Weights, dtype: torch.dtype) -> None:
        self.weight = weight
        self.up = self._by_side(_plain(weight, weights, dtype))
        if adapter := weight.adapter:
            self.lora_a = weights[adapter.a.role]
            self.lora_b = self._by_side(weights[adapter.b.role])

    def _by_side(self, rows: Tensor) -> dict[Side, Tensor]:
        (band,) = self.weight.bands
        keys, values = rows.unflatten(0, (-1, sum(band.sizes))).split(list(band.sizes), 1)
        return {"keys": keys, "values": values}

    def _times_b(self, side: Side, x: Tensor) -> Tensor:
        return matmul(x.transpose(0, 1), self.lora_b[side]).transpose(0, 1)

    def _times_a(self, latents: Tensor) -> Tensor:
        return matmul(latents.flatten(0, 1), self.lora_a.T).unflatten(0, latents.shape[:2])

    def to_latents(self, side: Side, x: Tensor, out: Tensor) -> None:
        """Writes x @ W to `out`, for each head."""
        adapter = self.weight.adapter
        if adapter:
            lora_a = self.lora_a.expand(x.shape[1], -1, -1)
            bmm_into(self._times_b(side, x).transpose(0, 1), lora_a, out.transpose(0, 1), False, adapter.scale)
        bmm_into(x.transpose(0, 1), self.up[side], out.transpose(0, 1), accumulate=adapter is not None)

    def to_heads(self, side: Side, latents: Tensor, out: Tensor) -> None:
        """Writes latents @ W.T to `out`, for each head."""
        adapter = self.weight.adapter
        if adapter:
            lora_hidden = self._times_a(latents).transpose(0, 1)
            bmm_into(lora_hidden, self.lora_b[side].mT, out.transpose(0, 1), False, adapter.scale)
        bmm_into(latents.transpose(0, 1), self.up[side].mT, out.transpose(0, 1), accumulate=adapter is not None)

    def add_gradients(self, gradients: Gradients, keys: tuple[Tensor, Tensor], values: tuple[Tensor, Tensor]) -> None:
        """Adds the weight gradients. Each side gives heads and latents, of which one is its result's gradient."""
        if gradient := gradients.get(self.weight.role):
            gradient.add(torch.cat([_outer_sum(*keys), _outer_sum(*values)], 1).flatten(0, 1))
        if adapter := self.weight.adapter:
            sides: dict[Side, tuple[Tensor, Tensor]] = {"keys": keys, "values": values}
            da = [_outer_sum(self._times_b(side, x), latents) for side, (x, latents) in sides.items()]
            db = [_outer_sum(x, self._times_a(latents)) for x, latents in sides.values()]
            gradients[adapter.a.role].add(torch.cat(da).sum(0, dtype=torch.float32) * adapter.scale)
            gradients[adapter.b.role].add(torch.cat(db, 1).flatten(0, 1).float() * adapter.scale)
