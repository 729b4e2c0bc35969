"""Grouped GEMMs over stacked experts. Expert e owns the permuted rows from offsets[e] up to offsets[e + 1]."""

from itertools import pairwise

import torch
from torch import Tensor

from headrace.kernels.basic.gemm import matmul, matmul_fp32, matmul_into
from headrace.kernels.basic.swiglu import Activation, swiglu_backward, swiglu_into
from headrace.kernels.quant.fp8 import Operand
from headrace.kernels.selection import kernel


def _take(x: Tensor, tokens: Tensor | None, start: int, end: int) -> Tensor:
    return x[start:end] if tokens is None else x[tokens[start:end]]


def _stacked(matrix: Tensor, more_rows: Tensor) -> Tensor:
    """Appends rows in the matrix's own layout: a copy that transposes it would take longer than the GEMM."""
    return torch.cat([matrix, more_rows]) if matrix.is_contiguous() else torch.cat([matrix.T, more_rows.T], 1).T


@kernel
def grouped_mm(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    tokens: Tensor | None = None,
    lora_hidden: Tensor | None = None,
    lora_b: Tensor | None = None,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> Tensor:
    """The grouped GEMM: each permuted row of x times its expert's matrix in weight [E, M, N].

    x is [A, M], or [T, M] with `tokens` [A] to gather the rows. The weight may be a transposed view. Rows past the last
    offset are undefined. LoRA adds each row of `lora_hidden` [A, r] times its expert's matrix in `lora_b` [E, r, N],
    before rounding. The expert's row of `bias` [E, N] is added too, times `topk_weights` [A] if those are given.
    """
    out = x.new_zeros(len(x if tokens is None else tokens), weight.shape[2])
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        rows = _take(x, tokens, start, end)
        matrix = weight[expert]
        if lora_hidden is not None and lora_b is not None:
            rows = torch.cat([rows, lora_hidden[start:end]], 1)
            matrix = _stacked(matrix, lora_b[expert])
        if bias is None:
            out[start:end] = matmul(rows, matrix)
        else:
            row_weights = 1.0 if topk_weights is None else topk_weights[start:end, None]
            out[start:end] = matmul_fp32(rows, matrix) + row_weights * bias[expert].float()
    return out


@kernel
def grouped_mm_swiglu(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    tokens: Tensor,
    lora_hidden: Tensor | None,
    lora_b: Tensor | None,
    bias: Tensor | None,
    topk_weights: Tensor,
    activation: Activation,
    keeps_gate_up: bool,
) -> tuple[Tensor, Tensor | None]:
    """The activation of `grouped_mm`, times `topk_weights`, and if it is kept that GEMM's own result."""
    gate_up = grouped_mm(x, weight, offsets, tokens, lora_hidden, lora_b, bias)
    act = x.new_empty(len(tokens), weight.shape[2] // activation.inputs)
    swiglu_into(gate_up, topk_weights, offsets[-1:], activation, Operand(act))
    return act, gate_up if keeps_gate_up else None


@kernel
def grouped_mm_swiglu_backward(
    dy: Tensor,
    weight: Tensor,
    offsets: Tensor,
    tokens: Tensor,
    gate_up: Tensor,
    topk_weights: Tensor,
    activation: Activation,
    needs_act: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`swiglu_backward` of `grouped_mm`: the gradients of `gate_up` and `topk_weights`, and any activation."""
    dact = grouped_mm(dy, weight, offsets, tokens)
    dgate_up = torch.empty_like(gate_up)
    act = dact if needs_act else None
    outputs = (Operand(dgate_up), Operand(act))
    return dgate_up, swiglu_backward(dact, gate_up, topk_weights, offsets[-1:], activation, *outputs), act


@kernel
def lora_mm(x: Tensor, weight: Tensor, offsets: Tensor, tokens: Tensor | None, scale: float) -> Tensor:
    """`grouped_mm` times `scale`, where N is a LoRA rank."""
    out = x.new_zeros(len(x if tokens is None else tokens), weight.shape[2])
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        out[start:end] = _take(x, tokens, start, end).float() @ weight[expert].float() * scale
    return out


@kernel
def grouped_wgrad(
    dy: Tensor,
    x: Tensor,
    offsets: Tensor,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None = None,
    x_tokens: Tensor | None = None,
    measures: bool = False,
) -> Tensor | None:
    """The weight gradient: writes, or adds, each expert's dy.T @ x to out [E, N, M]. Tokens may gather dy or x.

    With `measures`, a kernel that has all of `out` in its registers returns the norms of its tiles.
    """
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        matmul_into(_take(dy, dy_tokens, start, end).T, _take(x, x_tokens, start, end), out[expert], accumulate)
    return None


@kernel
def lora_wgrad(
    dy: Tensor,
    x: Tensor,
    offsets: Tensor,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None,
    x_tokens: Tensor | None,
) -> None:
    """`grouped_wgrad`, where N or M is a LoRA rank."""
    grouped_wgrad(dy, x, offsets, out, accumulate, dy_tokens, x_tokens)
