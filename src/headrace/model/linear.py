"""Multiplying by a weight, with its bias and its adapter: dense, and grouped by experts.

Forward, `low` is scale * x @ A.T, and the result gains low @ B.T. Backward, `dlow` is scale * dy @ B, and the input's
gradient gains dlow @ A. With the scale in these two, the gradients of B and A are just dy.T @ low and dlow.T @ x.
The small term is written first and the large product adds to it, so their sum is rounded once.
Dropout zeroes elements of the x that an adapter sees, and its scale makes up for them. Backward draws the mask again.
Beside an 8-bit product, the adapter takes its operands unquantised.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.basic.gemm import addmm, addmm_, linear, matmul, matmul_fp32, matmul_into
from headrace.kernels.basic.rng import dropout_mask, make_key
from headrace.kernels.moe.grouped_bias import grouped_bias_grad
from headrace.kernels.moe.grouped_mm import grouped_mm, grouped_wgrad, lora_mm, lora_wgrad
from headrace.kernels.moe.scaled_mm import one_expert, scaled_grouped_mm, scaled_grouped_wgrad, scaled_wgrad
from headrace.kernels.quant.fp8 import Fp8Tensor, Operand
from headrace.model.operands import Slots, plain, scaled, scaled_weight
from headrace.model.stage import Batch, Gradients, Weights
from headrace.model.weight import Adapter, Weight


class Lows(dict[str, Tensor]):
    """What adapters keep of one micro-batch for backward, by role."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch = batch


class Dropout(NamedTuple):
    """How an adapter sees its input in one micro-batch."""

    mask: Tensor | None
    scale: float

    @classmethod
    def of(cls, weight: Weight, batch: Batch) -> "Dropout":
        adapter = weight.adapter
        assert adapter is not None
        if not adapter.dropout or batch.noise is None:
            return cls(None, adapter.scale)
        mask = dropout_mask(batch.noise, make_key(weight.name), weight.shape[1], adapter.dropout)
        return cls(mask, adapter.scale / (1 - adapter.dropout))

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.mask is None else x.masked_fill(self.mask, 0)


def _diagonal(weight: Weight, adapter: Adapter, weights: Weights) -> Tensor:
    b, (heights, _) = weights[adapter.b.role], weight.sides
    if not heights[1:]:
        return b
    blocks = list(b.split(list(adapter.b.parts)))
    for number in adapter.skipped:
        blocks.insert(number, b.new_empty(heights[number], 0))
    return torch.block_diag(*blocks)


def _thin(x: Tensor, thin: Tensor, scale: float) -> Tensor:
    out = x.new_empty(len(x), thin.shape[1])
    matmul_into(x, thin, out, accumulate=False, scale=scale)
    return out


def _bands(weight: Weight, x: Tensor, values: Tensor, y: Tensor) -> Iterable[tuple[Tensor, Tensor, Tensor]]:
    return zip(x.chunk(weight.groups, 1), values.chunk(weight.groups), y.chunk(weight.groups, 1), strict=True)


def _scaled_dense(
    weight: Weight, weights: Weights, x: Fp8Tensor, over_rows: bool, low: Tensor | None, lift: Tensor | None
) -> Tensor:
    stack, thin = scaled_weight(weight, weights, x, over_rows), (low, None if lift is None else lift[None])
    return scaled_grouped_mm(one_expert(x), x, stack, None, *thin)


def adapter_factors(weight: Weight, adapter: Adapter, weights: Weights, x: Tensor, lows: Lows) -> tuple[Tensor, Tensor]:
    """The two factors whose product the adapter adds to the projection of x. `lows` keeps the first for backward."""
    drop = Dropout.of(weight, lows.batch)
    lows[weight.role] = _thin(drop(x), weights[adapter.a.role].T, drop.scale)
    return lows[weight.role], _diagonal(weight, adapter, weights).T


def dense(
    weight: Weight, weights: Weights, x: Tensor | Operand, lows: Lows, onto: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """The projection of x; or `onto` plus `scale` times that."""
    values, bias, low, lift = weights[weight.role], weights.get(f"{weight.role}_bias"), None, None
    if weight.adapter:
        low, lift = adapter_factors(weight, weight.adapter, weights, plain(x), lows)
    if weight.matmul:
        y = _scaled_dense(weight, weights, scaled(weight, x), False, low, lift)
    elif low is not None and lift is not None:
        y = addmm_(matmul(low, lift), plain(x), values.T)
    elif weight.groups > 1:
        y = values.new_empty(len(plain(x)), len(values))
        for inputs, band, outputs in _bands(weight, plain(x), values, y):
            matmul_into(inputs, band.T, outputs, accumulate=False)
    elif onto is None:
        return linear(plain(x), values, bias)
    else:
        y = addmm(onto, plain(x), values.T, scale)
        return y if bias is None else y.add_(bias, alpha=scale)
    if bias is not None:
        y.add_(bias)
    return y if onto is None else torch.add(onto, y, alpha=scale, out=y)


def _adapter_backward(
    weight: Weight, adapter: Adapter, weights: Weights, gradients: Gradients, dy: Tensor, x: Tensor, lows: Lows
) -> tuple[Tensor, Dropout]:
    """Adds the adapter's gradients, and returns `dlow`."""
    drop = Dropout.of(weight, lows.batch)
    dlow = _thin(dy, _diagonal(weight, adapter, weights), drop.scale)
    gradients[adapter.a.role].add_product(dlow.T, drop(x))
    stacked = matmul_fp32(dy.T, lows[weight.role]).split(list(weight.sides[0]))
    bands = [band for number, band in enumerate(stacked) if number not in adapter.skipped]
    gradients[adapter.b.role].add(torch.cat([band.split(adapter.rank, 1)[n] for n, band in enumerate(bands)]))
    return dlow, drop


def dense_backward(
    weight: Weight,
    weights: Weights,
    gradients: Gradients,
    dy: Tensor,
    x: Tensor | Operand | None,
    lows: Lows,
    dx: Tensor | None = None,
) -> Tensor:
    """The gradient of x, which is needed only if something is trained. `dx` has that of its other uses."""
    values, eight = weights[weight.role], scaled(weight, dy) if weight.matmul else None
    if (gradient := gradients.get(weight.role)) and eight:
        scaled_wgrad(gradient.buffer, eight, scaled(weight, x), gradient.accumulate)
    elif gradient:
        for inputs, band, doutputs in _bands(weight, plain(x), gradient.buffer, dy):
            matmul_into(doutputs.T, inputs, band, gradient.accumulate)
    if gradient := gradients.get(f"{weight.role}_bias"):
        gradient.add(dy.sum(0, dtype=torch.float32))

    if adapter := weight.adapter:
        dlow, drop = _adapter_backward(weight, adapter, weights, gradients, dy, plain(x), lows)
        lift = weights[adapter.a.role]
        if eight is None:
            own = addmm_(drop(matmul(dlow, lift)), dy, values)
        elif drop.mask is None:
            own = _scaled_dense(weight, weights, eight, True, dlow, lift)
        else:
            own = _scaled_dense(weight, weights, eight, True, None, None).add_(drop(matmul(dlow, lift)))
    elif eight:
        own = _scaled_dense(weight, weights, eight, True, None, None)
    elif weight.groups > 1:
        own = dy.new_empty(len(dy), weight.groups * values.shape[1])
        for dinputs, band, doutputs in _bands(weight, own, values, dy):
            matmul_into(doutputs, band, dinputs, accumulate=False)
    else:
        return matmul(dy, values) if dx is None else addmm_(dx, dy, values)
    return own if dx is None else dx.add_(own)


def _by_experts(weight: Weight, weights: Weights, x: Slots, backward: bool, *more: Tensor | None) -> Tensor:
    """`more` are the adapter's operands, and then the bias's."""
    over_rows, values = weight.transposed != backward, weights[weight.role]
    if eight := x.values.fp8:
        return scaled_grouped_mm(x.offsets, eight, scaled_weight(weight, weights, eight, over_rows), x.tokens, *more)
    return grouped_mm(plain(x.values), values if over_rows else values.mT, x.offsets, x.tokens, *more)


def grouped_low(weight: Weight, weights: Weights, x: Slots) -> Tensor | None:
    if weight.adapter is None:
        return None
    return lora_mm(plain(x.values), weights[weight.adapter.a.role].mT, x.offsets, x.tokens, weight.adapter.scale)


def grouped(weight: Weight, weights: Weights, x: Slots, gates: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Each slot's projection by its expert, and `low`. x has been multiplied by `gates`, and the bias has not."""
    low = grouped_low(weight, weights, x)
    lift = weights[weight.adapter.b.role].mT if weight.adapter else None
    bias = (weights[f"{weight.role}_bias"], gates) if f"{weight.role}_bias" in weights else ()
    return _by_experts(weight, weights, x, False, low, lift, *bias), low


def grouped_backward(weight: Weight, weights: Weights, dy: Slots) -> tuple[Tensor, Tensor | None]:
    """The gradient of each slot's input, and `dlow`."""
    dlow = lift = None
    if adapter := weight.adapter:
        dlow = lora_mm(plain(dy.values), weights[adapter.b.role], dy.offsets, dy.tokens, adapter.scale)
        lift = weights[adapter.a.role]
    return _by_experts(weight, weights, dy, True, dlow, lift), dlow


def add_grouped_gradients(
    weight: Weight,
    gradients: Gradients,
    dy: Slots,
    x: Slots,
    dlow: Tensor | None,
    low: Tensor | None,
    gates: Tensor | None = None,
) -> None:
    offsets = x.offsets
    if own := gradients.get(weight.role):
        left, right = (x, dy) if weight.transposed else (dy, x)
        rest = (own.buffer, own.accumulate, left.tokens, right.tokens)
        if weight.matmul:
            scaled_grouped_wgrad(offsets, scaled(weight, left.values), scaled(weight, right.values), *rest)
        else:
            grouped_wgrad(plain(left.values), plain(right.values), offsets, *rest)
    if bias := gradients.get(f"{weight.role}_bias"):
        grouped_bias_grad(plain(dy.values), offsets, bias.buffer, bias.accumulate, dy.tokens, gates)
    if adapter := weight.adapter:
        assert dlow is not None and low is not None
        a, b = gradients[adapter.a.role], gradients[adapter.b.role]
        lora_wgrad(dlow, plain(x.values), offsets, a.buffer, a.accumulate, None, x.tokens)
        lora_wgrad(plain(dy.values), low, offsets, b.buffer, b.accumulate, dy.tokens, None)
