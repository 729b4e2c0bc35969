"""The gradients of the experts' biases in Triton. One program does each sum.

A bias's gradient sums over an expert's rows, and a top-k weight's along one row.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit


@jit
def _grouped_bias_grad(
    DY: tl.tensor,
    OFFSETS: tl.tensor,
    TOKENS: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    OUT: tl.tensor,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    first = tl.load(OFFSETS + expert)
    end = tl.load(OFFSETS + expert + 1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    partial = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(first, end, ROWS):
        perm_row = start + tl.arange(0, ROWS)
        row = perm_row if TOKENS is None else tl.load(TOKENS + perm_row, perm_row < end, 0)
        mask = (perm_row[:, None] < end) & (column[None, :] < N)
        dy = tl.load(DY + row.to(tl.int64)[:, None] * N + column[None, :], mask, 0.0).to(tl.float32)
        partial += dy if TOPK_WEIGHTS is None else dy * tl.load(TOPK_WEIGHTS + perm_row, perm_row < end, 0.0)[:, None]
    acc = tl.sum(partial, 0)
    if ACCUMULATE:
        acc += tl.load(OUT + expert * N + column, column < N, 0.0).to(tl.float32)
    tl.store(OUT + expert * N + column, acc, column < N)


@jit
def _add_topk_weight_grad(
    DY: tl.tensor,
    BIAS: tl.tensor,
    OFFSETS: tl.tensor,
    TOKENS: tl.tensor,
    DTOPK_WEIGHTS: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    perm_row = tl.program_id(0)
    experts = tl.arange(0, BLOCK_E)
    expert = tl.sum(((tl.load(OFFSETS + experts + 1, experts < E, 0) <= perm_row) & (experts < E)).to(tl.int32))
    if expert >= E:
        return
    column = tl.arange(0, BLOCK_N)
    dy = tl.load(DY + tl.load(TOKENS + perm_row).to(tl.int64) * N + column, column < N, 0.0).to(tl.float32)
    bias = tl.load(BIAS + expert * N + column, column < N, 0.0).to(tl.float32)
    tl.store(DTOPK_WEIGHTS + perm_row, tl.load(DTOPK_WEIGHTS + perm_row) + tl.sum(dy * bias))


def grouped_bias_grad(
    dy: Tensor, offsets: Tensor, out: Tensor, accumulate: bool, tokens: Tensor | None, topk_weights: Tensor | None
) -> None:
    experts, width = out.shape
    _grouped_bias_grad[(triton.cdiv(width, 64), experts)](
        dy, offsets, tokens, topk_weights, out, accumulate, width, 64, 64
    )


def add_topk_weight_grad(dy: Tensor, bias: Tensor, offsets: Tensor, tokens: Tensor, dtopk_weights: Tensor) -> None:
    blocks = map(triton.next_power_of_2, bias.shape)
    _add_topk_weight_grad[(len(tokens),)](dy, bias, offsets, tokens, dtopk_weights, *bias.shape, *blocks)
