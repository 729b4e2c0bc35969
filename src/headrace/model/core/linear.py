"""Multiplying by a weight, with its bias and its adapter: dense, and grouped by experts.

Forward, `low` is scale * x @ A.T, and the result gains low @ B.T. Backward, `dlow` is scale * dy @ B, and the input's
gradient gains dlow @ A. With the scale in these two, the gradients of B and A are just dy.T @ low and dlow.T @ x.
The small term is written first and the large product adds to it, so their sum is rounded once.
Dropout zeroes elements of the x that an adapter sees, and its scale makes up for them. Backward draws the mask again.
Beside an 8-bit product, the adapter takes its operands unquantised.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from headrace.kernels.basic import gemm
from headrace.kernels.basic.gemm import addmm, addmm_, matmul, matmul_into
from headrace.kernels.moe.grouped_bias import grouped_bias_grad
from headrace.kernels.moe.grouped_mm import grouped_mm, grouped_wgrad, lora_mm, lora_wgrad
from headrace.kernels.moe.scaled_mm import one_expert, scaled_grouped_mm, scaled_grouped_wgrad, scaled_wgrad
from headrace.kernels.quant.fp8 import Fp8Tensor, Operand
from headrace.model.core.lora import LoraSaved, lora_backward, lora_factors
from headrace.model.core.quant import Slots, fp8_weight, plain, scaled
from headrace.model.core.stage import Gradients, Weights
from headrace.model.core.weight import Weight


def _bands(weight: Weight, x: Tensor, values: Tensor, y: Tensor) -> Iterable[tuple[Tensor, Tensor, Tensor]]:
    return zip(x.chunk(weight.groups, 1), values.chunk(weight.groups), y.chunk(weight.groups, 1), strict=True)


def _scaled_dense(
    weight: Weight, weights: Weights, x: Fp8Tensor, over_rows: bool, low: Tensor | None, lift: Tensor | None
) -> Tensor:
    stack, thin = fp8_weight(weight, weights, x, over_rows), (low, None if lift is None else lift[None])
    return scaled_grouped_mm(one_expert(x), x, stack, None, *thin)


def linear(
    weight: Weight,
    weights: Weights,
    x: Tensor | Operand,
    lora_saved: LoraSaved,
    onto: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The projection of x; or `onto` plus `scale` times that."""
    values, bias, low, lift = weights[weight.role], weights.get(f"{weight.role}_bias"), None, None
    if weight.adapter:
        low, lift = lora_factors(weight, weight.adapter, weights, plain(x), lora_saved)
    if weight.matmul:
        y = _scaled_dense(weight, weights, scaled(weight, x), False, low, lift)
    elif low is not None and lift is not None:
        y = addmm_(matmul(low, lift), plain(x), values.T)
    elif weight.groups > 1:
        y = values.new_empty(len(plain(x)), len(values))
        for inputs, band, outputs in _bands(weight, plain(x), values, y):
            matmul_into(inputs, band.T, outputs, accumulate=False)
    elif onto is None:
        return gemm.linear(plain(x), values, bias)
    else:
        y = addmm(onto, plain(x), values.T, scale)
        return y if bias is None else y.add_(bias, alpha=scale)
    if bias is not None:
        y.add_(bias)
    return y if onto is None else torch.add(onto, y, alpha=scale, out=y)


def linear_backward(
    weight: Weight,
    weights: Weights,
    gradients: Gradients,
    dy: Tensor,
    x: Tensor | Operand | None,
    lora_saved: LoraSaved,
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
        dlow, drop = lora_backward(weight, adapter, weights, gradients, dy, plain(x), lora_saved)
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
        return scaled_grouped_mm(x.offsets, eight, fp8_weight(weight, weights, eight, over_rows), x.tokens, *more)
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
