"""Grouped GEMMs in Triton. They gather tokens as they load, so no permuted copy is made, and accumulate as they store.

These serve any GPU, size and LoRA rank. What Hopper's own kernels support goes there.
"""

import inspect
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels import arch
from headrace.kernels.basic.swiglu import Activation
from headrace.kernels.common_triton import jit
from headrace.kernels.m_tiles_triton import find_m_tile
from headrace.kernels.moe import grouped_mm as references
from headrace.kernels.moe import grouped_mm_tma_triton
from headrace.kernels.moe.hopper import support as hopper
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
_BLOCK = tl.constexpr(mxfp8.BLOCK)
# LoRA's GEMMs only stream their wide operand. Few warps and little shared memory let several blocks share a
# multiprocessor, which keeps enough loads in flight. The rank takes the place of the columns.
_LORA = Tile(128, 64, 64, 4, 4)
# Elements, or about four tiles for each multiprocessor. With fewer, no products hide the epilogue of SwiGLU's backward.
_MIN_FUSED_BACKWARD = 1 << 24


def _choose_tile(x: Tensor) -> Tile:
    return _FP32 if x.dtype == torch.float32 else _HOPPER if arch.is_hopper(x.device) else _PORTABLE


def _lora_tile(x: Tensor, rank: int) -> Tile:
    tile = _FP32 if x.dtype == torch.float32 else _LORA
    return tile._replace(columns=min(max(triton.next_power_of_2(rank), 16), tile.columns))  # tl.dot needs 16.


@jit
def _exponents(SCALES: tl.tensor, row: tl.tensor, start: tl.tensor, M: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """The exponents of the blocks of MXFP8 rows, from column `start` on."""
    BLOCKS_PER_ROW: tl.constexpr = (M + _BLOCK - 1) // _BLOCK
    block = start // _BLOCK + tl.arange(0, DEPTH // _BLOCK)[None, :]
    return tl.load(
        SCALES + row.to(tl.int64)[:, None] * BLOCKS_PER_ROW + block, (block < BLOCKS_PER_ROW) | (M % DEPTH == 0), 0
    )


@jit
def _grouped_mm(
    X: tl.tensor,
    W: tl.tensor,
    OFFSETS: tl.tensor,
    TOKENS: tl.tensor,
    OUT: tl.tensor,
    LORA_HIDDEN: tl.tensor,
    LORA_B: tl.tensor,
    BIAS: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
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
    LORA_STRIDE_RANK: tl.constexpr = 0,
    LORA_STRIDE_N: tl.constexpr = 0,
) -> None:
    # The grid has room for any split of the rows. Each program finds the expert that its M tile belongs to.
    m_tile = tl.program_id(0) // tl.cdiv(N, COLUMNS)
    column_tile = tl.program_id(0) % tl.cdiv(N, COLUMNS)
    expert, first, end = find_m_tile(OFFSETS, m_tile, E, BLOCK_E, ROWS)
    if expert >= E:
        return

    perm_row = first + tl.arange(0, ROWS)
    row = tl.minimum(perm_row, end - 1)  # Spare rows repeat the last one, so the loop needs no mask for them.
    if TOKENS is not None:
        row = tl.load(TOKENS + row)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, DEPTH)
    in_columns = (column[None, :] < N) | (N % COLUMNS == 0)
    x_ptrs = X + row.to(tl.int64)[:, None] * M + depth[None, :]
    w_ptrs = W + expert.to(tl.int64) * (M * N) + depth[:, None] * STRIDE_M + column[None, :] * STRIDE_N
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    IS_MX: tl.constexpr = SCALES == "blocks"
    for start in range(0, M, DEPTH):
        in_depth = (depth < M - start) | (M % DEPTH == 0)
        x = tl.load(x_ptrs, in_depth[None, :], 0.0)
        w = tl.load(w_ptrs, in_depth[:, None] & in_columns, 0.0)
        if IS_MX:
            x_scales = _exponents(X_SCALES, row, start, M, DEPTH)
            w_scales = _exponents(W_SCALES, expert * N + tl.minimum(column, N - 1), start, M, DEPTH)
            acc = tl.dot_scaled(x, x_scales, "e4m3", w, w_scales, "e4m3", acc)
        else:
            acc = tl.dot(x, w, acc, input_precision="ieee")
        x_ptrs += DEPTH
        w_ptrs += DEPTH * STRIDE_M
    if X_SCALES is not None and not IS_MX:
        acc *= tl.load(X_SCALES + row)[:, None]
        acc *= (
            tl.load(W_SCALES + expert * N + column[None, :], in_columns, 0.0)
            if SCALES == "rows"
            else tl.load(W_SCALES + expert)
        )
    if LORA_HIDDEN is not None:
        lora_hidden_ptrs = LORA_HIDDEN + tl.minimum(perm_row, end - 1).to(tl.int64)[:, None] * RANK
        lora_b_ptrs = LORA_B + expert.to(tl.int64) * (RANK * N) + column[None, :] * LORA_STRIDE_N
        # In small steps and unpipelined, since the main loop leaves little shared memory.
        for first_rank in tl.range(0, RANK, 16, num_stages=1):
            rank = first_rank + tl.arange(0, 16)
            lora_hidden = tl.load(lora_hidden_ptrs + rank[None, :], rank[None, :] < RANK, 0.0)
            lora_b = tl.load(lora_b_ptrs + rank[:, None] * LORA_STRIDE_RANK, (rank[:, None] < RANK) & in_columns, 0.0)
            acc = tl.dot(lora_hidden, lora_b, acc, input_precision="ieee")
    if scale is not None:
        acc *= scale
    if BIAS is not None:
        bias = tl.load(BIAS + expert * N + column, column < N, 0.0).to(tl.float32)[None, :]
        acc += bias if TOPK_WEIGHTS is None else bias * tl.load(TOPK_WEIGHTS + perm_row, perm_row < end, 0.0)[:, None]
    tl.store(OUT + perm_row.to(tl.int64)[:, None] * N + column[None, :], acc, (perm_row[:, None] < end) & in_columns)


@jit
def _load_rows(
    X: tl.tensor,
    TOKENS: tl.tensor,
    perm_row: tl.tensor,
    used: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    row = perm_row if TOKENS is None else tl.load(TOKENS + perm_row, used, 0)
    mask = used[:, None] & ((column[None, :] < WIDTH) | (WIDTH % BLOCK == 0))
    return tl.load(X + row.to(tl.int64)[:, None] * WIDTH + column[None, :], mask, 0.0)


@jit
def _grouped_wgrad(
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
    first = tl.load(OFFSETS + expert)
    end = tl.load(OFFSETS + expert + 1)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(first, end, DEPTH):
        perm_row = start + tl.arange(0, DEPTH)
        dy = _load_rows(DY, DY_TOKENS, perm_row, perm_row < end, row, N, ROWS)
        x = _load_rows(X, X_TOKENS, perm_row, perm_row < end, column, M, COLUMNS)
        acc = tl.dot(dy.T, x, acc, input_precision="ieee")
    ptrs = OUT + expert.to(tl.int64) * (N * M) + row[:, None] * M + column[None, :]
    mask = (row[:, None] < N) & (column[None, :] < M)
    if ACCUMULATE:
        acc += tl.load(ptrs, mask, 0.0).to(tl.float32)
    tl.store(ptrs, acc, mask)


def launch_grouped_mm(
    tile: Tile,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    out: Tensor,
    tokens: Tensor | None,
    lora_hidden: Tensor | None = None,
    lora_b: Tensor | None = None,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
    scales: tuple[Tensor, Tensor] | None = None,
    scale: float | None = None,
) -> None:
    experts, depth, width = weight.shape
    adapter = () if lora_b is None else (lora_b.shape[1], *lora_b.stride()[1:])
    scaling = scales and ("blocks" if scales[1].dtype == torch.uint8 else "rows" if scales[1].shape[1] > 1 else "whole")
    m_tiles = len(out) // tile.rows + experts  # Each expert may end in a part-filled tile.
    _grouped_mm[(m_tiles * triton.cdiv(width, tile.columns),)](
        *(
            x,
            weight,
            offsets,
            tokens,
            out,
            lora_hidden,
            lora_b,
            bias,
            topk_weights,
            *(scales or (None, None)),
            scale,
            scaling,
        ),
        *(experts, depth, width, weight.stride(1), weight.stride(2), triton.next_power_of_2(experts)),
        *(tile.rows, tile.columns, tile.depth, *adapter),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _new_output(x: Tensor, weight: Tensor, tokens: Tensor | None) -> Tensor:
    return x.new_empty(len(x if tokens is None else tokens), weight.shape[2])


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
    out = _new_output(x, weight, tokens)
    arguments = (x, weight, offsets, out, tokens, lora_hidden, lora_b, bias, topk_weights)
    if not hopper.supports(x.dtype, weight):
        launch_grouped_mm(_choose_tile(x), *arguments)
    elif tokens is None:
        grouped_mm_tma_triton.grouped_mm_into(x, weight, offsets, out, lora_hidden, lora_b, bias, topk_weights)
    else:
        hopper.load("mm").grouped_mm_into(*arguments)
    return out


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
    arguments = (x, weight, offsets, tokens, lora_hidden, lora_b, bias, topk_weights, activation, keeps_gate_up)
    paired = activation.interleaved or (weight.stride(2) != 1 and bias is None)  # A tile must hold gate and up.
    if hopper.supports(x.dtype, weight) and activation.inputs == 2 and paired and weight.shape[2] % 16 == 0:
        return hopper.load("mm").grouped_mm_swiglu(*arguments)
    return inspect.unwrap(references.grouped_mm_swiglu)(*arguments)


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
    arguments = (dy, weight, offsets, tokens, gate_up, topk_weights, activation, needs_act)
    large = len(tokens) * weight.shape[2] >= _MIN_FUSED_BACKWARD
    if large and hopper.supports(dy.dtype, weight) and activation.inputs == 2 and not activation.interleaved:
        return hopper.load("mm").grouped_mm_swiglu_backward(*arguments)
    return inspect.unwrap(references.grouped_mm_swiglu_backward)(*arguments)


def lora_mm(x: Tensor, weight: Tensor, offsets: Tensor, tokens: Tensor | None, scale: float) -> Tensor:
    out = _new_output(x, weight, tokens)
    launch_grouped_mm(_lora_tile(x, weight.shape[2]), x, weight, offsets, out, tokens, scale=float(scale))
    return out


def grouped_wgrad(
    dy: Tensor,
    x: Tensor,
    offsets: Tensor,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None = None,
    x_tokens: Tensor | None = None,
    measures: bool = False,
    tile: Tile | None = None,
) -> Tensor | None:
    if tile is None and hopper.supports(x.dtype, out) and (dy_tokens is None) != (x_tokens is None):
        return hopper.load("wgrad_gluon").grouped_wgrad(dy, x, offsets, out, accumulate, dy_tokens, x_tokens, measures)
    experts, height, width = out.shape
    tile = tile or _choose_tile(x)
    _grouped_wgrad[(triton.cdiv(width, tile.columns), triton.cdiv(height, tile.rows), experts)](
        *(dy, x, offsets, dy_tokens, x_tokens, out),
        *(accumulate, height, width, tile.rows, tile.columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return None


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
    tile = _lora_tile(x, min(height, width))
    if height < width:
        tile = tile._replace(rows=tile.columns, columns=tile.rows)
    if dy_tokens is not None or x_tokens is not None:
        tile = tile._replace(stages=2 * tile.stages - 1)  # Loading the tokens takes half of the stages.
    grouped_wgrad(dy, x, offsets, out, accumulate, dy_tokens, x_tokens, tile=tile)
