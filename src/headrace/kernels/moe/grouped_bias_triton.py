"""A bias's gradient sums along an expert's slots, and a gate's along a row. One program does each sum."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit


@jit
def _bias_gradient(
    DY: tl.tensor,
    OFFSETS: tl.tensor,
    TOKENS: tl.tensor,
    GATES: tl.tensor,
    OUT: tl.tensor,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    first, end = tl.load(OFFSETS + expert), tl.load(OFFSETS + expert + 1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    partial = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(first, end, ROWS):
        slot = start + tl.arange(0, ROWS)
        row = slot if TOKENS is None else tl.load(TOKENS + slot, slot < end, 0)
        inside = (slot[:, None] < end) & (column[None, :] < N)
        dy = tl.load(DY + row.to(tl.int64)[:, None] * N + column[None, :], inside, 0.0).to(tl.float32)
        partial += dy if GATES is None else dy * tl.load(GATES + slot, slot < end, 0.0)[:, None]
    total = tl.sum(partial, 0)
    if ACCUMULATE:
        total += tl.load(OUT + expert * N + column, column < N, 0.0).to(tl.float32)
    tl.store(OUT + expert * N + column, total, column < N)


@jit
def _add_gate_gradient(
    DY: tl.tensor,
    BIAS: tl.tensor,
    OFFSETS: tl.tensor,
    TOKENS: tl.tensor,
    DGATES: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    slot, experts = tl.program_id(0), tl.arange(0, BLOCK_E)
    expert = tl.sum(((tl.load(OFFSETS + experts + 1, experts < E, 0) <= slot) & (experts < E)).to(tl.int32))
    if expert >= E:
        return
    column = tl.arange(0, BLOCK_N)
    dy = tl.load(DY + tl.load(TOKENS + slot).to(tl.int64) * N + column, column < N, 0.0).to(tl.float32)
    bias = tl.load(BIAS + expert * N + column, column < N, 0.0).to(tl.float32)
    tl.store(DGATES + slot, tl.load(DGATES + slot) + tl.sum(dy * bias))


def grouped_bias_grad(
    dy: Tensor, offsets: Tensor, out: Tensor, accumulate: bool, tokens: Tensor | None, gates: Tensor | None
) -> None:
    experts, width = out.shape
    _bias_gradient[(triton.cdiv(width, 64), experts)](dy, offsets, tokens, gates, out, accumulate, width, 64, 64)


def add_topk_weight_grad(dy: Tensor, bias: Tensor, offsets: Tensor, tokens: Tensor, dgates: Tensor) -> None:
    blocks = map(triton.next_power_of_2, bias.shape)
    _add_gate_gradient[(len(tokens),)](dy, bias, offsets, tokens, dgates, *bias.shape, *blocks)
