"""Matrix products over stacked experts. Expert e owns the slots from offsets[e] up to offsets[e + 1]."""

from itertools import pairwise

import torch
from torch import Tensor

from headrace.kernels.basic.gemm import matmul, matmul_fp32, matmul_into
from headrace.kernels.dispatch import kernel


def _take(x: Tensor, tokens: Tensor | None, start: int, end: int) -> Tensor:
    return x[start:end] if tokens is None else x[tokens[start:end]]


def _stacked(matrix: Tensor, more_rows: Tensor) -> Tensor:
    """In the matrix's own layout: a copy that transposes it would take longer than the product."""
    return torch.cat([matrix, more_rows]) if matrix.is_contiguous() else torch.cat([matrix.T, more_rows.T], 1).T


@kernel
def grouped_mm(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    tokens: Tensor | None = None,
    low: Tensor | None = None,
    lift: Tensor | None = None,
    bias: Tensor | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    """Each slot's row of x times its expert's matrix in weight [E, M, N], which may be a transposed view.

    x is [A, M], or [T, M] with `tokens` [A] to pick each slot's row. Slots past the last offset are undefined.
    An adapter adds each slot's row of `low` [A, r] times its expert's matrix in `lift` [E, r, N], before rounding.
    Its expert's row of `bias` [E, N] is added too, times the slot's entry in `gates` [A] if those are given.
    """
    out = x.new_zeros(len(x if tokens is None else tokens), weight.shape[2])
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        rows, matrix = _take(x, tokens, start, end), weight[expert]
        if low is not None and lift is not None:
            rows, matrix = torch.cat([rows, low[start:end]], 1), _stacked(matrix, lift[expert])
        if bias is None:
            out[start:end] = matmul(rows, matrix)
        else:
            share = 1.0 if gates is None else gates[start:end, None]
            out[start:end] = matmul_fp32(rows, matrix) + share * bias[expert].float()
    return out


@kernel
def lora_mm(x: Tensor, weight: Tensor, offsets: Tensor, tokens: Tensor | None, scale: float) -> Tensor:
    """`grouped_mm` times `scale`, where N is an adapter's rank."""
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
) -> None:
    """Writes, or adds, each expert's dy.T @ x to out [E, N, M]. Either operand may be picked by tokens."""
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        matmul_into(_take(dy, dy_tokens, start, end).T, _take(x, x_tokens, start, end), out[expert], accumulate)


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
    """`grouped_wgrad`, where N or M is an adapter's rank."""
    grouped_wgrad(dy, x, offsets, out, accumulate, dy_tokens, x_tokens)
