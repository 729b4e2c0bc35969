"""The gradients of the experts' biases in Triton.

One program sums a bias's gradient over its expert's rows. A top-k weight's is picked from the products of each token
with every bias, since that GEMM reads a token only once.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic.gemm import matmul_fp32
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
    PRODUCTS: tl.tensor,
    OFFSETS: tl.tensor,
    TOKENS: tl.tensor,
    DTOPK_WEIGHTS: tl.tensor,
    E: tl.constexpr,
    BLOCK_E: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    perm_row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    experts = tl.arange(0, BLOCK_E)[None, :]
    ends = tl.load(OFFSETS + experts + 1, experts < E, 0)
    expert = tl.sum(((ends <= perm_row[:, None]) & (experts < E)).to(tl.int32), 1)
    used = expert < E
    product = tl.load(PRODUCTS + tl.load(TOKENS + perm_row, used, 0).to(tl.int64) * E + expert, used)
    tl.store(DTOPK_WEIGHTS + perm_row, tl.load(DTOPK_WEIGHTS + perm_row, used) + product, used)


def grouped_bias_grad(
    dy: Tensor, offsets: Tensor, out: Tensor, accumulate: bool, tokens: Tensor | None, topk_weights: Tensor | None
) -> None:
    experts, width = out.shape
    _grouped_bias_grad[(triton.cdiv(width, 64), experts)](
        dy, offsets, tokens, topk_weights, out, accumulate, width, 64, 64
    )


def add_topk_weight_grad(dy: Tensor, bias: Tensor, offsets: Tensor, tokens: Tensor, dtopk_weights: Tensor) -> None:
    experts = len(bias)
    sizes = (experts, triton.next_power_of_2(experts), 32)
    _add_topk_weight_grad[(triton.cdiv(len(tokens), 32),)](
        matmul_fp32(dy, bias.T), offsets, tokens, dtopk_weights, *sizes
    )
