"""Multiplying by a weight, with its bias and its adapter: dense, and grouped by experts.

Forward, `low` is scale * x @ A.T, and the result gains low @ B.T. Backward, `dlow` is scale * dy @ B, and the input's
gradient gains dlow @ A. With the scale in these two, the gradients of B and A are just dy.T @ low and dlow.T @ x.
The small term is written first and the large product adds to it, so their sum is rounded once.
Dropout zeroes elements of the x that an adapter sees, and its scale makes up for them. Backward draws the mask again.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.bias import bias_gradient
from headrace.kernels.dense import accumulate_product, add_product, product, product_fp32, project, sum_with_product
from headrace.kernels.grouped import grouped_gradient, grouped_product, thin_gradient, thin_product
from headrace.kernels.noise import dropped, make_key
from headrace.model.sizes import Sizes
from headrace.model.stage import Batch, Gradients, Weights
from headrace.model.weight import Adapter, Weight
from headrace.work import Work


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
        mask = dropped(batch.noise, make_key(weight.name), weight.shape[1], adapter.dropout)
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


def _scaled(x: Tensor, thin: Tensor, scale: float) -> Tensor:
    out = x.new_empty(len(x), thin.shape[1])
    accumulate_product(x, thin, out, accumulate=False, scale=scale)
    return out


def _bands(weight: Weight, x: Tensor, values: Tensor, y: Tensor) -> Iterable[tuple[Tensor, Tensor, Tensor]]:
    return zip(x.chunk(weight.groups, 1), values.chunk(weight.groups), y.chunk(weight.groups, 1), strict=True)


def dense(
    weight: Weight, weights: Weights, x: Tensor, lows: Lows, onto: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """The projection of x; or `onto` plus `scale` times that."""
    values, bias = weights[weight.role], weights.get(f"{weight.role}_bias")
    if adapter := weight.adapter:
        drop = Dropout.of(weight, lows.batch)
        low = lows[weight.role] = _scaled(drop(x), weights[adapter.a.role].T, drop.scale)
        y = add_product(project(low, _diagonal(weight, adapter, weights)), x, values.T)
    elif weight.groups > 1:
        y = x.new_empty(len(x), len(values))
        for inputs, band, outputs in _bands(weight, x, values, y):
            accumulate_product(inputs, band.T, outputs, accumulate=False)
    elif onto is None:
        return project(x, values, bias)
    else:
        y = sum_with_product(onto, x, values.T, scale)
        return y if bias is None else y.add_(bias, alpha=scale)
    if bias is not None:
        y.add_(bias)
    return y if onto is None else torch.add(onto, y, alpha=scale, out=y)


def dense_backward(
    weight: Weight,
    weights: Weights,
    gradients: Gradients,
    dy: Tensor,
    x: Tensor | None,
    lows: Lows,
    dx: Tensor | None = None,
) -> Tensor:
    """The gradient of x, which is needed only if something is trained. `dx` has that of its other uses."""
    values = weights[weight.role]
    if gradient := gradients.get(weight.role):
        assert x is not None
        for inputs, band, doutputs in _bands(weight, x, gradient.buffer, dy):
            accumulate_product(doutputs.T, inputs, band, gradient.accumulate)
    if gradient := gradients.get(f"{weight.role}_bias"):
        gradient.add(dy.sum(0, dtype=torch.float32))

    if adapter := weight.adapter:
        assert x is not None
        drop = Dropout.of(weight, lows.batch)
        dlow = _scaled(dy, _diagonal(weight, adapter, weights), drop.scale)
        gradients[adapter.a.role].add_product(dlow.T, drop(x))
        stacked = product_fp32(dy.T, lows[weight.role]).split(list(weight.sides[0]))
        bands = [band for number, band in enumerate(stacked) if number not in adapter.skipped]
        gradients[adapter.b.role].add(torch.cat([band.split(adapter.rank, 1)[n] for n, band in enumerate(bands)]))
        own = add_product(drop(product(dlow, weights[adapter.a.role])), dy, values)
    elif weight.groups > 1:
        own = dy.new_empty(len(dy), weight.groups * values.shape[1])
        for dinputs, band, doutputs in _bands(weight, own, values, dy):
            accumulate_product(doutputs, band, dinputs, accumulate=False)
    else:
        return product(dy, values) if dx is None else add_product(dx, dy, values)
    return own if dx is None else dx.add_(own)


class Slots(NamedTuple):
    """Rows for the experts: those of `values` that `tokens` picks, or all. Expert e's start at offsets[e]."""

    values: Tensor
    offsets: Tensor
    tokens: Tensor | None = None


def _matrices(weight: Weight, weights: Weights) -> Tensor:
    """[E, out, in]"""
    return weights[weight.role].mT if weight.transposed else weights[weight.role]


def grouped_low(weight: Weight, weights: Weights, x: Slots) -> Tensor | None:
    if weight.adapter is None:
        return None
    return thin_product(x.values, weights[weight.adapter.a.role].mT, x.offsets, x.tokens, weight.adapter.scale)


def grouped(weight: Weight, weights: Weights, x: Slots, gates: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Each slot's projection by its expert, and `low`. x has been multiplied by `gates`, and the bias has not."""
    low = grouped_low(weight, weights, x)
    lift = weights[weight.adapter.b.role].mT if weight.adapter else None
    bias = (weights[f"{weight.role}_bias"], gates) if f"{weight.role}_bias" in weights else ()
    return grouped_product(x.values, _matrices(weight, weights).mT, x.offsets, x.tokens, low, lift, *bias), low


def grouped_backward(weight: Weight, weights: Weights, dy: Slots) -> tuple[Tensor, Tensor | None]:
    """The gradient of each slot's input, and `dlow`."""
    dlow = lift = None
    if adapter := weight.adapter:
        dlow = thin_product(dy.values, weights[adapter.b.role], dy.offsets, dy.tokens, adapter.scale)
        lift = weights[adapter.a.role]
    return grouped_product(dy.values, _matrices(weight, weights), dy.offsets, dy.tokens, dlow, lift), dlow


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
        grouped_gradient(left.values, right.values, offsets, own.buffer, own.accumulate, left.tokens, right.tokens)
    if bias := gradients.get(f"{weight.role}_bias"):
        bias_gradient(dy.values, offsets, bias.buffer, bias.accumulate, dy.tokens, gates)
    if adapter := weight.adapter:
        assert dlow is not None and low is not None
        a, b = gradients[adapter.a.role], gradients[adapter.b.role]
        thin_gradient(dlow, x.values, offsets, a.buffer, a.accumulate, None, x.tokens)
        thin_gradient(dy.values, low, offsets, b.buffer, b.accumulate, dy.tokens, None)


class Products(NamedTuple):
    forward: Work
    backward: Work


def cost_of_products(weights: Iterable[Weight], sizes: Sizes) -> Products:
    """Of taking each token through each matrix, and each slot through its expert. Other weights count nothing."""
    weights = list(weights)
    thin = {x.role for weight in weights if weight.adapter for x in (weight.adapter.a, weight.adapter.b)}
    forward = backward = Work()
    for weight in weights:
        if weight.kind not in ("matrix", "table", "experts") or weight.role in thin:
            continue
        routed = weight.kind == "experts"
        rows = sizes.filled if routed else sizes.tokens
        flops = 2 * rows * weight.shape[-2] * weight.shape[-1]
        product = Work(grouped=flops) if routed else Work(dense=flops)
        forward += product
        backward += product if weight.frozen else product + product
        if adapter := weight.adapter:
            # Thin products only stream activations. For experts, the second of each pair is part of the large one.
            inputs, outputs = (rows * sizes.element * width for width in (adapter.a.shape[-1], adapter.b.shape[-2]))
            forward += Work(traffic=inputs + (0 if routed else 2 * outputs), kernels=2)
            backward += Work(traffic=(1 if routed else 3) * inputs + 2 * outputs, kernels=4)
    masks = [sizes.tokens * x.shape[1] for x in weights if x.adapter and x.adapter.dropout]
    # An element takes 4 bytes of noise and one of the mask. One mask is held at a time.
    drawing = Work(traffic=9 * sum(masks), kernels=20 * len(masks), transient=5 * max(masks, default=0))
    masking = Work(traffic=(1 + 4 * sizes.element) * sum(masks), kernels=2 * len(masks))
    return Products(forward + drawing + masking, backward + drawing + masking + masking)
