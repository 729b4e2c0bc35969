"""Grouped GEMMs. They pick tokens as they load, so no permuted copy is made, and add gradients as they store.

These serve any GPU, size and adapter. What `grouped_tma.py` takes goes there.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels import arch
from headrace.kernels.common_triton import jit
from headrace.kernels.moe import grouped_mm_tma_triton
from headrace.kernels.quant import mxfp8


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


_FP32 = Tile(64, 64, 32, 4, 2)
_PORTABLE = Tile(128, 128, 32, 4, 4)  # Fits the 99 KiB of shared memory that Ampere and Ada give a block.
_HOPPER = Tile(128, 256, 64, 8, 4)
_FP8, _MXFP8 = Tile(128, 128, 64, 4, 4), Tile(128, 128, 128, 8, 2)
_BLOCK = tl.constexpr(mxfp8.BLOCK)
# An adapter's products only stream their wide operand. Few warps and little shared memory let several blocks share a
# multiprocessor, which keeps enough loads in flight. The rank takes the place of the columns.
_THIN = Tile(128, 64, 64, 4, 4)


def _choose_tile(x: Tensor) -> Tile:
    return _FP32 if x.dtype == torch.float32 else _HOPPER if arch.is_hopper(x.device) else _PORTABLE


def _thin_tile(x: Tensor, rank: int) -> Tile:
    tile = _FP32 if x.dtype == torch.float32 else _THIN
    return tile._replace(columns=min(max(triton.next_power_of_2(rank), 16), tile.columns))  # tl.dot needs 16.


@jit
def _exponents(SCALES: tl.tensor, row: tl.tensor, start: tl.tensor, M: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Those of the blocks of MXFP8 rows, from column `start` on."""
    IN_ROW: tl.constexpr = (M + _BLOCK - 1) // _BLOCK
    block = start // _BLOCK + tl.arange(0, DEPTH // _BLOCK)[None, :]
    return tl.load(SCALES + row.to(tl.int64)[:, None] * IN_ROW + block, (block < IN_ROW) | (M % DEPTH == 0), 0)


@jit
def _grouped_product(
    X: tl.tensor,
    W: tl.tensor,
    OFFSETS: tl.tensor,
    TOKENS: tl.tensor,
    OUT: tl.tensor,
    LOW: tl.tensor,
    LIFT: tl.tensor,
    BIAS: tl.tensor,
    GATES: tl.tensor,
    X_SCALES: tl.tensor,
    W_SCALES: tl.tensor,
    scale: tl.tensor,
    SCALES: tl.constexpr,
    E: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    STRIDE_M: tl.constexpr,
    STRIDE_N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RANK: tl.constexpr = 0,
    LIFT_STRIDE_RANK: tl.constexpr = 0,
    LIFT_STRIDE_N: tl.constexpr = 0,
) -> None:
    # The grid has room for any split of the slots. Each program finds the expert that its band of rows belongs to.
    band, column_tile = tl.program_id(0) // tl.cdiv(N, COLUMNS), tl.program_id(0) % tl.cdiv(N, COLUMNS)
    experts = tl.arange(0, BLOCK_E)
    starts, ends = tl.load(OFFSETS + experts, experts < E, 0), tl.load(OFFSETS + experts + 1, experts < E, 0)
    bands = tl.cdiv(ends - starts, ROWS)
    bands_through = tl.cumsum(bands, 0)
    expert = tl.sum((bands_through <= band).to(tl.int32))
    if expert >= E:
        return
    first = tl.sum(tl.where(experts == expert, starts + (band - bands_through + bands) * ROWS, 0))
    end = tl.sum(tl.where(experts == expert, ends, 0))

    slot = first + tl.arange(0, ROWS)
    row = tl.minimum(slot, end - 1)  # Spare rows repeat the last one, so the loop needs no mask for them.
    if TOKENS is not None:
        row = tl.load(TOKENS + row)
    column, depth = column_tile * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    in_columns = (column[None, :] < N) | (N % COLUMNS == 0)
    x_at = X + row.to(tl.int64)[:, None] * M + depth[None, :]
    w_at = W + expert.to(tl.int64) * (M * N) + depth[:, None] * STRIDE_M + column[None, :] * STRIDE_N
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    IN_BLOCKS: tl.constexpr = SCALES == "blocks"
    for start in range(0, M, DEPTH):
        in_depth = (depth < M - start) | (M % DEPTH == 0)
        x = tl.load(x_at, in_depth[None, :], 0.0)
        w = tl.load(w_at, in_depth[:, None] & in_columns, 0.0)
        if IN_BLOCKS:
            x_scales = _exponents(X_SCALES, row, start, M, DEPTH)
            w_scales = _exponents(W_SCALES, expert * N + tl.minimum(column, N - 1), start, M, DEPTH)
            total = tl.dot_scaled(x, x_scales, "e4m3", w, w_scales, "e4m3", total)
        else:
            total = tl.dot(x, w, total, input_precision="ieee")
        x_at += DEPTH
        w_at += DEPTH * STRIDE_M
    if X_SCALES is not None and not IN_BLOCKS:
        total *= tl.load(X_SCALES + row)[:, None]
        total *= (
            tl.load(W_SCALES + expert * N + column[None, :], in_columns, 0.0)
            if SCALES == "rows"
            else tl.load(W_SCALES + expert)
        )
    if LOW is not None:
        low_at = LOW + tl.minimum(slot, end - 1).to(tl.int64)[:, None] * RANK
        lift_at = LIFT + expert.to(tl.int64) * (RANK * N) + column[None, :] * LIFT_STRIDE_N
        # In small steps and unpipelined, since the main loop leaves little shared memory.
        for first_rank in tl.range(0, RANK, 16, num_stages=1):
            rank = first_rank + tl.arange(0, 16)
            low = tl.load(low_at + rank[None, :], rank[None, :] < RANK, 0.0)
            lift = tl.load(lift_at + rank[:, None] * LIFT_STRIDE_RANK, (rank[:, None] < RANK) & in_columns, 0.0)
            total = tl.dot(low, lift, total, input_precision="ieee")
    if scale is not None:
        total *= scale
    if BIAS is not None:
        bias = tl.load(BIAS + expert * N + column, column < N, 0.0).to(tl.float32)[None, :]
        total += bias if GATES is None else bias * tl.load(GATES + slot, slot < end, 0.0)[:, None]
    tl.store(OUT + slot.to(tl.int64)[:, None] * N + column[None, :], total, (slot[:, None] < end) & in_columns)


@jit
def _slot_rows(
    X: tl.tensor,
    TOKENS: tl.tensor,
    slot: tl.tensor,
    used: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    row = slot if TOKENS is None else tl.load(TOKENS + slot, used, 0)
    inside = used[:, None] & ((column[None, :] < WIDTH) | (WIDTH % BLOCK == 0))
    return tl.load(X + row.to(tl.int64)[:, None] * WIDTH + column[None, :], inside, 0.0)


@jit
def _grouped_gradient(
    DY: tl.tensor,
    X: tl.tensor,
    OFFSETS: tl.tensor,
    DY_TOKENS: tl.tensor,
    X_TOKENS: tl.tensor,
    OUT: tl.tensor,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    first, end = tl.load(OFFSETS + expert), tl.load(OFFSETS + expert + 1)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(first, end, DEPTH):
        slot = start + tl.arange(0, DEPTH)
        dy = _slot_rows(DY, DY_TOKENS, slot, slot < end, row, N, ROWS)
        x = _slot_rows(X, X_TOKENS, slot, slot < end, column, M, COLUMNS)
        total = tl.dot(dy.T, x, total, input_precision="ieee")
    at = OUT + expert.to(tl.int64) * (N * M) + row[:, None] * M + column[None, :]
    inside = (row[:, None] < N) & (column[None, :] < M)
    if ACCUMULATE:
        total += tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, total, inside)


def _product(
    tile: Tile,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    out: Tensor,
    tokens: Tensor | None,
    low: Tensor | None = None,
    lift: Tensor | None = None,
    bias: Tensor | None = None,
    gates: Tensor | None = None,
    scales: tuple[Tensor, Tensor] | None = None,
    scale: float | None = None,
) -> None:
    experts, depth, width = weight.shape
    adapter = () if lift is None else (lift.shape[1], *lift.stride()[1:])
    scaling = scales and ("blocks" if scales[1].dtype == torch.uint8 else "rows" if scales[1].shape[1] > 1 else "whole")
    bands = len(out) // tile.rows + experts  # Each expert may end in a part-filled band.
    _grouped_product[(bands * triton.cdiv(width, tile.columns),)](
        *(x, weight, offsets, tokens, out, low, lift, bias, gates, *(scales or (None, None)), scale, scaling),
        *(experts, depth, width, weight.stride(1), weight.stride(2), triton.next_power_of_2(experts)),
        *(tile.rows, tile.columns, tile.depth, *adapter),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def multiply(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    out: Tensor,
    tokens: Tensor | None,
    low: Tensor | None,
    lift: Tensor | None,
    bias: Tensor | None,
    gates: Tensor | None,
    scales: tuple[Tensor, Tensor] | None = None,
) -> None:
    """With `scales`, x and the weight are 8-bit codes."""
    arguments = (x, weight, offsets, out, tokens, low, lift, bias, gates, scales)
    rank = 0 if low is None else low.shape[1]
    if scales and scales[0].dtype == torch.uint8:
        _product(_MXFP8, *arguments)
    elif grouped_mm_tma_triton.supports(out.dtype, weight) and not (
        scales and rank > grouped_mm_tma_triton.MOST_RANK_BESIDE_FP8
    ):
        grouped_mm_tma_triton.grouped_mm_into(*arguments)
    else:
        _product(_FP8 if scales else _choose_tile(x), *arguments)


def _room(x: Tensor, weight: Tensor, tokens: Tensor | None) -> Tensor:
    return x.new_empty(len(x if tokens is None else tokens), weight.shape[2])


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
    multiply(x, weight, offsets, out := _room(x, weight, tokens), tokens, low, lift, bias, gates)
    return out


def lora_mm(x: Tensor, weight: Tensor, offsets: Tensor, tokens: Tensor | None, scale: float) -> Tensor:
    out = _room(x, weight, tokens)
    _product(_thin_tile(x, weight.shape[2]), x, weight, offsets, out, tokens, scale=float(scale))
    return out


def grouped_wgrad(
    dy: Tensor,
    x: Tensor,
    offsets: Tensor,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None = None,
    x_tokens: Tensor | None = None,
    tile: Tile | None = None,
) -> None:
    if tile is None and grouped_mm_tma_triton.supports(x.dtype, out):
        grouped_mm_tma_triton.grouped_wgrad(dy, x, offsets, out, accumulate, dy_tokens, x_tokens)
        return
    (experts, height, width), tile = out.shape, tile or _choose_tile(x)
    _grouped_gradient[(triton.cdiv(width, tile.columns), triton.cdiv(height, tile.rows), experts)](
        *(dy, x, offsets, dy_tokens, x_tokens, out),
        *(accumulate, height, width, tile.rows, tile.columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def lora_wgrad(
    dy: Tensor,
    x: Tensor,
    offsets: Tensor,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None,
    x_tokens: Tensor | None,
) -> None:
    _, height, width = out.shape
    tile = _thin_tile(x, min(height, width))
    if height < width:
        tile = tile._replace(rows=tile.columns, columns=tile.rows)
    if dy_tokens is not None or x_tokens is not None:
        tile = tile._replace(stages=2 * tile.stages - 1)  # Loading the tokens takes half of the stages.
    grouped_wgrad(dy, x, offsets, out, accumulate, dy_tokens, x_tokens, tile)
