"""FP8 grouped GEMMs in Triton. Forward and dgrad take the kernels of bf16, and wgrad goes over transposed M tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels import arch
from headrace.kernels.common_triton import jit
from headrace.kernels.m_tiles_triton import ROWS, list_m_tiles
from headrace.kernels.moe.grouped_mm_triton import Tile, launch_grouped_mm
from headrace.kernels.moe.hopper import support as hopper
from headrace.kernels.moe.scaled_mm import one_expert
from headrace.kernels.quant.fp8 import Fp8Tensor
from headrace.kernels.quant.fp8_triton import BLOCK, transpose_m_tiles, transpose_matrices

_FP8 = Tile(128, 128, 64, 4, 4)
_MXFP8 = Tile(128, 128, 128, 8, 2)
_WGRAD_TILE = 128  # rows and columns
# Hopper's instruction keeps about 14 bits of a sum, and moving it to fp32 as it goes halves the speed.
_MAX_FAST_ACCUM_ROWS = 16384  # rows of an expert, on average


@jit
def _lines(
    X: tl.tensor, m_tile: tl.tensor, first: tl.tensor, LINES: tl.constexpr, COUNT: tl.constexpr, LENGTH: tl.constexpr
) -> tl.tensor:
    """A block [COUNT, LENGTH] of X [M tiles, LINES, LENGTH]. Lines past the last are undefined."""
    line = tl.minimum(first + tl.arange(0, COUNT), LINES - 1)[:, None]
    return tl.load(X + tl.cast(m_tile, tl.int64) * (LINES * LENGTH) + (line * LENGTH + tl.arange(0, LENGTH)[None, :]))


@jit
def _scaled_wgrad(
    DY: tl.tensor,
    X: tl.tensor,
    OUT: tl.tensor,
    DY_SCALES: tl.tensor,
    X_SCALES: tl.tensor,
    FIRST_TILES: tl.tensor,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    IS_MX: tl.constexpr = X_SCALES.dtype.element_ty == tl.uint8
    expert = tl.program_id(2)
    top = tl.program_id(1) * TILE
    left = tl.program_id(0) * TILE
    acc = tl.zeros([TILE, TILE], tl.float32)
    for m_tile in range(tl.load(FIRST_TILES + expert), tl.load(FIRST_TILES + expert + 1)):
        dy = _lines(DY, m_tile, top, N, TILE, ROWS)
        x = _lines(X, m_tile, left, M, TILE, ROWS)
        if IS_MX:
            dy_scales = _lines(DY_SCALES, m_tile, top, N, TILE, ROWS // BLOCK)
            x_scales = _lines(X_SCALES, m_tile, left, M, TILE, ROWS // BLOCK)
            acc = tl.dot_scaled(dy, dy_scales, "e4m3", x.T, x_scales, "e4m3", acc)
        else:
            acc = tl.dot(dy, x.T, acc, max_num_imprecise_acc=ROWS)
    if not IS_MX:
        acc *= tl.load(DY_SCALES + expert) * tl.load(X_SCALES + expert)
    row = top + tl.arange(0, TILE)[:, None]
    column = left + tl.arange(0, TILE)[None, :]
    ptrs = OUT + expert.to(tl.int64) * (N * M) + row * M + column
    mask = (row < N) & (column < M)
    if ACCUMULATE:
        acc += tl.load(ptrs, mask, 0.0).to(tl.float32)
    tl.store(ptrs, acc, mask)


def scaled_grouped_mm(
    offsets: Tensor,
    x: Fp8Tensor,
    weight: Fp8Tensor,
    tokens: Tensor | None = None,
    lora_hidden: Tensor | None = None,
    lora_b: Tensor | None = None,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
    onto: Tensor | None = None,
) -> Tensor:
    qdata, scales, _ = weight
    out = offsets.new_empty(len(x.qdata if tokens is None else tokens), qdata.shape[1], dtype=x.dtype)
    arguments = (x.qdata, qdata.mT, offsets, out, tokens, lora_hidden, lora_b, bias, topk_weights)
    if not x.is_mx and hopper.supports(x.dtype, qdata):
        hopper.load("mm").grouped_mm_into(*arguments, onto, (x.scales, scales))
        return out
    launch_grouped_mm(_MXFP8 if x.is_mx else _FP8, *arguments, (x.scales, scales))
    return out if onto is None else out.add_(onto)


def scaled_grouped_wgrad(
    offsets: Tensor,
    dy: Fp8Tensor,
    x: Fp8Tensor,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None = None,
    x_tokens: Tensor | None = None,
) -> None:
    num_rows = len(x.qdata if x_tokens is None else x_tokens)
    m_tiles = list_m_tiles(offsets, num_rows, min_tiles=1)
    dy = transpose_m_tiles(dy, offsets, dy_tokens, m_tiles)
    x = transpose_m_tiles(x, offsets, x_tokens, m_tiles)
    experts, height, width = out.shape
    short = not x.is_mx and num_rows <= experts * _MAX_FAST_ACCUM_ROWS
    if short and hopper.supports(x.dtype, out) and arch.suits_tma(out):
        hopper.load("scaled_wgrad_gluon").scaled_grouped_wgrad(m_tiles.first_tiles, dy, x, out, accumulate)
        return
    _scaled_wgrad[triton.cdiv(width, _WGRAD_TILE), triton.cdiv(height, _WGRAD_TILE), experts](
        *(dy.qdata, x.qdata, out, dy.scales, x.scales, m_tiles.first_tiles),
        *(accumulate, height, width, _WGRAD_TILE),
        num_warps=8,
        num_stages=2,
    )


def scaled_wgrad(out: Tensor, dy: Fp8Tensor, x: Fp8Tensor, accumulate: bool) -> None:
    """A dense wgrad sums over all tokens, which cuBLAS does in fp32 at full speed if sizes are multiples of 16."""
    if x.is_mx or any(size % 16 for size in (len(x.qdata), *out.shape)):
        scaled_grouped_wgrad(one_expert(x), dy, x, out[None], accumulate)
        return
    (a, a_scale), (b, b_scale) = (transpose_matrices(each.qdata[None], each.scales[None]) for each in (dy, x))
    product = torch._scaled_mm(a[0], b[0].T, a_scale[0], b_scale[0], out_dtype=out.dtype)
    (out.add_ if accumulate else out.copy_)(product)
