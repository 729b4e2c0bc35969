"""Linear layers with their bias and LoRA adapter, forward and backward: dense, and as grouped GEMMs for experts.

LoRA's term is added before the large GEMM's sum is rounded. Beside an FP8 GEMM, the adapter takes its operands
unquantised. See `lora` for `lora_hidden`, and `stored_linear` for a sampler's weights.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.basic import gemm
from headrace.kernels.basic.gemm import addmm, addmm_, matmul, matmul_into
from headrace.kernels.basic.swiglu import Activation
from headrace.kernels.moe.fp4_mm import fp4_grouped_mm
from headrace.kernels.moe.grouped_bias import grouped_bias_grad
from headrace.kernels.moe.grouped_mm import (
    grouped_mm,
    grouped_mm_swiglu,
    grouped_mm_swiglu_backward,
    grouped_wgrad,
    lora_mm,
    lora_wgrad,
)
from headrace.kernels.moe.lora_backward import lora_b_backward
from headrace.kernels.moe.lora_matmul import lora_matmul
from headrace.kernels.moe.scaled_mm import one_expert, scaled_grouped_mm, scaled_grouped_wgrad, scaled_wgrad
from headrace.kernels.quant.fp8 import Fp8Tensor, Operand
from headrace.kernels.quant.requantize import requantize
from headrace.model.core.lora import LoraSaved, lora_backward, lora_factors
from headrace.model.core.quant import as_fp8, fp8_weight, unquantized
from headrace.model.core.stage import Gradients, Tape, Weights
from headrace.model.core.stored import stored_stack
from headrace.model.core.stored_linear import stored_grouped_linear, stored_linear, takes_gemv
from headrace.model.core.weight import Weight


def _split_groups(weight: Weight, x: Tensor, values: Tensor, y: Tensor) -> Iterable[tuple[Tensor, Tensor, Tensor]]:
    """The input, the weight and the output of each group of a block-diagonal matrix."""
    return zip(x.chunk(weight.groups, 1), values.chunk(weight.groups), y.chunk(weight.groups, 1), strict=True)


def _fp8_linear(
    weight: Weight,
    weights: Weights,
    x: Fp8Tensor,
    transpose: bool,
    lora_hidden: Tensor | None,
    lora_factor: Tensor | None,
    bias: Tensor | None = None,
    onto: Tensor | None = None,
) -> Tensor:
    stack = fp8_weight(weight, weights, x, transpose)
    lora = (lora_hidden, None if lora_factor is None else lora_factor[None])
    return scaled_grouped_mm(one_expert(x), x, stack, None, *lora, bias if bias is None else bias[None], None, onto)


def linear(
    weight: Weight,
    weights: Weights,
    x: Tensor | Operand,
    lora_saved: LoraSaved,
    onto: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Returns x @ W.T with its bias and its adapter; or `onto` plus `scale` times that."""
    if weight.sampled and takes_gemv(weight, len(unquantized(x))):
        return stored_linear(weight, weights, unquantized(x), onto, scale)
    values = weights[weight.role]
    bias = weights.get(f"{weight.role}_bias")
    lora_hidden = None
    lora_b = None
    if weight.adapter:
        lora_hidden, lora_b = lora_factors(weight, weight.adapter, weights, unquantized(x), lora_saved)
    addends = (bias, onto if scale == 1 else None)
    if weight.matmul:
        y = _fp8_linear(weight, weights, as_fp8(weight, x), False, lora_hidden, lora_b, *addends)
    elif lora_hidden is not None and lora_b is not None:
        y = lora_matmul(unquantized(x), values.T, lora_hidden, lora_b, *addends)
    elif weight.groups > 1:
        y = values.new_empty(len(unquantized(x)), len(values))
        for inputs, group, outputs in _split_groups(weight, unquantized(x), values, y):
            matmul_into(inputs, group.T, outputs, accumulate=False)
        if bias is not None:
            y.add_(bias)
        return y if onto is None else torch.add(onto, y, alpha=scale, out=y)
    elif onto is None:
        return gemm.linear(unquantized(x), values, bias)
    else:
        y = addmm(onto, unquantized(x), values.T, scale)
        return y if bias is None else y.add_(bias, alpha=scale)
    return y if onto is None or scale == 1 else torch.add(onto, y, alpha=scale, out=y)


def output_linear(
    tape: Tape,
    weight: Weight,
    weights: Weights,
    x: Tensor | Operand,
    lora_saved: LoraSaved,
    onto: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`linear` as a stage's last matmul, whose result recompute may find on the tape."""
    own = LoraSaved(lora_saved.batch)
    y, own = tape.output_of(lambda: (linear(weight, weights, x, own, onto, scale), own))
    lora_saved.update(own)
    return y


def linear_backward(
    weight: Weight,
    weights: Weights,
    gradients: Gradients,
    dy: Tensor,
    x: Tensor | Operand | None,
    lora_saved: LoraSaved,
    dx: Tensor | None = None,
) -> Tensor:
    """Adds the weight gradients, and returns the gradient of x, added to `dx` if that is given.

    x itself is needed only if something is trained.
    """
    values = weights[weight.role]
    dy_fp8 = as_fp8(weight, dy) if weight.matmul else None
    gradient = gradients.get(weight.role)
    if gradient and dy_fp8:
        scaled_wgrad(gradient.buffer, dy_fp8, as_fp8(weight, x), gradient.accumulate)
    elif gradient and weight.groups == 1:
        gradient.write(partial(matmul_into, dy.T, unquantized(x)))
    elif gradient:
        for inputs, group, doutputs in _split_groups(weight, unquantized(x), gradient.buffer, dy):
            matmul_into(doutputs.T, inputs, group, gradient.accumulate)
    if gradient := gradients.get(f"{weight.role}_bias"):
        gradient.add(dy.sum(0, dtype=torch.float32))

    if adapter := weight.adapter:
        dlora_hidden, dropout = lora_backward(weight, adapter, weights, gradients, dy, unquantized(x), lora_saved)
        lora_a = weights[adapter.a.role]
        if dy_fp8 is None and dropout.mask is None:
            dinput = lora_matmul(dy, values, dlora_hidden, lora_a, None, None)
        elif dy_fp8 is None:
            dinput = addmm_(dropout(matmul(dlora_hidden, lora_a)), dy, values)
        elif dropout.mask is None:
            dinput = _fp8_linear(weight, weights, dy_fp8, True, dlora_hidden, lora_a)
        else:
            dinput = _fp8_linear(weight, weights, dy_fp8, True, None, None).add_(dropout(matmul(dlora_hidden, lora_a)))
    elif dy_fp8:
        dinput = _fp8_linear(weight, weights, dy_fp8, True, None, None)
    elif weight.groups > 1:
        dinput = dy.new_empty(len(dy), weight.groups * values.shape[1])
        for dinputs, group, doutputs in _split_groups(weight, dinput, values, dy):
            matmul_into(doutputs, group, dinputs, accumulate=False)
    else:
        return matmul(dy, values) if dx is None else addmm_(dx, dy, values)
    return dinput if dx is None else dx.add_(dinput)


class GroupedInput(NamedTuple):
    """The rows of a grouped GEMM: those of `values` that `tokens` picks, or all. Expert e's start at offsets[e]."""

    values: Operand
    offsets: Tensor
    tokens: Tensor | None = None

    @classmethod
    def of(cls, weight: Weight, x: Tensor | Operand, offsets: Tensor, tokens: Tensor | None = None) -> "GroupedInput":
        """Wraps x in each form that the weight's GEMMs take."""
        values = x if isinstance(x, Operand) else Operand(x)
        return cls(values._replace(fp8=as_fp8(weight, x)) if weight.matmul else values, offsets, tokens)


def _grouped_mm(weight: Weight, weights: Weights, x: GroupedInput, backward: bool, *epilogue: Tensor | None) -> Tensor:
    """The grouped GEMM of forward or of dgrad. `epilogue` has the adapter's operands, and then the bias's."""
    if weight.in_4_bits and not weight.matmul:
        stored = stored_stack(weight, weights, len(x.offsets) - 1)
        return fp4_grouped_mm(unquantized(x.values), stored, backward, x.offsets, x.tokens, *epilogue)
    if weight.in_4_bits and (x_fp8 := x.values.fp8):
        codes, scales, factors, format, _ = stored_stack(weight, weights, len(x.offsets) - 1)
        assert scales is not None and format is not None
        stack = Fp8Tensor(*requantize(codes, scales, factors, format, backward), x_fp8.dtype)
        return scaled_grouped_mm(x.offsets, x_fp8, stack, x.tokens, *epilogue)
    transpose = weight.transposed != backward
    values = weights[weight.role]
    if x_fp8 := x.values.fp8:
        return scaled_grouped_mm(x.offsets, x_fp8, fp8_weight(weight, weights, x_fp8, transpose), x.tokens, *epilogue)
    return grouped_mm(unquantized(x.values), values if transpose else values.mT, x.offsets, x.tokens, *epilogue)


def grouped_lora_hidden(weight: Weight, weights: Weights, x: GroupedInput) -> Tensor | None:
    if weight.adapter is None:
        return None
    return lora_mm(unquantized(x.values), weights[weight.adapter.a.role].mT, x.offsets, x.tokens, weight.adapter.scale)


def grouped_linear(
    weight: Weight,
    weights: Weights,
    x: GroupedInput,
    topk_weights: Tensor | None = None,
    lora_hidden: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns each slot's projection by its expert, and `lora_hidden`, which it computes unless that is given.

    x has been multiplied by `topk_weights`, and the bias has not.
    """
    if weight.sampled and takes_gemv(weight, len(unquantized(x.values) if x.tokens is None else x.tokens)):
        return stored_grouped_linear(weight, weights, unquantized(x.values), x.offsets, x.tokens, topk_weights), None
    if lora_hidden is None:
        lora_hidden = grouped_lora_hidden(weight, weights, x)
    lora_b = weights[weight.adapter.b.role].mT if weight.adapter else None
    bias = (weights[f"{weight.role}_bias"], topk_weights) if f"{weight.role}_bias" in weights else ()
    return _grouped_mm(weight, weights, x, False, lora_hidden, lora_b, *bias), lora_hidden


def grouped_linear_swiglu(
    weight: Weight, weights: Weights, x: GroupedInput, topk_weights: Tensor, activation: Activation, keeps_gate_up: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the activation of `grouped_linear`, times `topk_weights`, then the projection and `lora_hidden`.

    The projection is None unless it is kept. The weight must be multiplied in the activations' dtype.
    """
    assert x.tokens is not None
    values = weights[weight.role]
    lora_hidden = grouped_lora_hidden(weight, weights, x)
    lora_b = weights[weight.adapter.b.role].mT if weight.adapter else None
    operands = (unquantized(x.values), values if weight.transposed else values.mT, x.offsets, x.tokens)
    bias = weights.get(f"{weight.role}_bias")
    act, gate_up = grouped_mm_swiglu(*operands, lora_hidden, lora_b, bias, topk_weights, activation, keeps_gate_up)
    return act, gate_up, lora_hidden


def grouped_linear_swiglu_backward(
    weight: Weight, weights: Weights, dy: GroupedInput, gate_up: Tensor, topk_weights: Tensor, activation: Activation
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The dgrad of a plain weight, and the backward of the activation before it.

    Returns the gradients of `gate_up` and `topk_weights`, and the activation if the weight's gradient needs it.
    """
    assert dy.tokens is not None
    values = weights[weight.role]
    operands = (unquantized(dy.values), values.mT if weight.transposed else values, dy.offsets, dy.tokens)
    return grouped_mm_swiglu_backward(*operands, gate_up, topk_weights, activation, weight.needs_input)


def grouped_lora_backward(
    weight: Weight, weights: Weights, gradients: Gradients, dy: GroupedInput, lora_hidden: Tensor | None
) -> Tensor | None:
    """Returns `dlora_hidden`. With `lora_hidden`, the same pass over dy adds the gradient of B."""
    adapter = weight.adapter
    if adapter is None:
        return None
    operands = (unquantized(dy.values), weights[adapter.b.role], dy.offsets, dy.tokens, adapter.scale)
    if lora_hidden is None:
        return lora_mm(*operands)
    db = gradients[adapter.b.role]
    return lora_b_backward(*operands, lora_hidden, db.buffer, db.accumulate)


def grouped_linear_backward(weight: Weight, weights: Weights, dy: GroupedInput, dlora_hidden: Tensor | None) -> Tensor:
    """Returns the gradient of each slot's input (dgrad)."""
    lora_a = weights[weight.adapter.a.role] if weight.adapter else None
    return _grouped_mm(weight, weights, dy, True, dlora_hidden, lora_a)


def grouped_linear_wgrad(
    weight: Weight,
    gradients: Gradients,
    dy: GroupedInput,
    x: GroupedInput,
    dlora_hidden: Tensor | None,
    lora_hidden: Tensor | None,
    topk_weights: Tensor | None = None,
) -> None:
    """Adds the gradients of the experts' weight, their bias and their adapter: of its B only with `lora_hidden`."""
    offsets = x.offsets
    if gradient := gradients.get(weight.role):
        left, right = (x, dy) if weight.transposed else (dy, x)
        if weight.matmul:
            rest = (gradient.buffer, gradient.accumulate, left.tokens, right.tokens)
            scaled_grouped_wgrad(offsets, as_fp8(weight, left.values), as_fp8(weight, right.values), *rest)
        else:
            wgrad = partial(grouped_wgrad, unquantized(left.values), unquantized(right.values), offsets)
            gradient.write(partial(wgrad, dy_tokens=left.tokens, x_tokens=right.tokens, measures=gradient.defers))
    if bias := gradients.get(f"{weight.role}_bias"):
        grouped_bias_grad(unquantized(dy.values), offsets, bias.buffer, bias.accumulate, dy.tokens, topk_weights)
    if adapter := weight.adapter:
        assert dlora_hidden is not None
        a = gradients[adapter.a.role]
        b = gradients[adapter.b.role]
        lora_wgrad(dlora_hidden, unquantized(x.values), offsets, a.buffer, a.accumulate, None, x.tokens)
        if lora_hidden is not None:
            lora_wgrad(unquantized(dy.values), lora_hidden, offsets, b.buffer, b.accumulate, dy.tokens, None)
