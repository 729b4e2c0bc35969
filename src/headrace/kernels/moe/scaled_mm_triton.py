"""8-bit grouped GEMMs. Those of `grouped.py` take the products, and weight gradients go over transposed bands."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels import arch
from headrace.kernels.common_triton import jit
from headrace.kernels.m_tiles_triton import ROWS, list_m_tiles
from headrace.kernels.moe import grouped_mm_tma_triton, grouped_mm_triton
from headrace.kernels.moe.scaled_mm import one_expert
from headrace.kernels.quant.fp8 import Fp8Tensor
from headrace.kernels.quant.fp8_triton import BLOCK, transpose_m_tiles, transpose_matrices

_STORED_BYTES = 256  # of each row at a time, which leaves shared memory for a fourth stage
# Hopper's instruction keeps about 14 bits of a sum, and moving it to fp32 as it goes halves the speed.
_LONGEST_FAST_SUM = 16384  # slots of an expert, on average


@jit
def _lines(
    X: tl.tensor, band: tl.tensor, first: tl.tensor, LINES: tl.constexpr, COUNT: tl.constexpr, LENGTH: tl.constexpr
) -> tl.tensor:
    """[COUNT, LENGTH] of X [bands, LINES, LENGTH]. Lines past the last are undefined."""
    if isinstance(X, tl.tensor_descriptor):
        lines = X.load([band, first, 0]).reshape(COUNT, LENGTH)
    else:
        line = tl.minimum(first + tl.arange(0, COUNT), LINES - 1)[:, None]
        lines = tl.load(
            X + tl.cast(band, tl.int64) * (LINES * LENGTH) + (line * LENGTH + tl.arange(0, LENGTH)[None, :])
        )
    return lines


@jit
def _add_tile(
    OUT: tl.tensor,
    total: tl.tensor,
    expert: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    ACCUMULATE: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = total.shape[0]
    WIDTH: tl.constexpr = total.shape[1]
    if not isinstance(OUT, tl.tensor_descriptor):
        row, column = top + tl.arange(0, HEIGHT)[:, None], left + tl.arange(0, WIDTH)[None, :]
        at, inside = OUT + tl.cast(expert, tl.int64) * (N * M) + row * M + column, (row < N) & (column < M)
        if ACCUMULATE:
            total += tl.load(at, inside, 0.0).to(tl.float32)
        tl.store(at, total, inside)
    elif OUT.block_shape[2] < WIDTH:
        near, far = total.reshape(HEIGHT, 2, WIDTH // 2).permute(0, 2, 1).split()
        _add_tile(OUT, near, expert, top, left, ACCUMULATE, N, M)
        _add_tile(OUT, far, expert, top, left + WIDTH // 2, ACCUMULATE, N, M)
    elif ACCUMULATE:
        OUT.atomic_add([expert, top, left], total.to(OUT.dtype).reshape(1, HEIGHT, WIDTH))
    else:
        OUT.store([expert, top, left], total.to(OUT.dtype).reshape(1, HEIGHT, WIDTH))


@jit
def _scale(DY_SCALES: tl.tensor, X_SCALES: tl.tensor, expert: tl.tensor, IN_BLOCKS: tl.constexpr) -> tl.tensor:
    return 1.0 if IN_BLOCKS else tl.load(DY_SCALES + expert) * tl.load(X_SCALES + expert)


@jit
def _band_gradient(
    DY: tl.tensor,
    X: tl.tensor,
    OUT: tl.tensor,
    DY_SCALES: tl.tensor,
    X_SCALES: tl.tensor,
    FIRSTS: tl.tensor,
    ACCUMULATE: tl.constexpr,
    E: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    """One tile for a run of experts, in one loop. So the first loads of an expert run under the end of the last."""
    IN_BLOCKS: tl.constexpr = X_SCALES.dtype.element_ty == tl.uint8
    expert, top, left = tl.program_id(2) * RUN, tl.program_id(1) * HEIGHT, tl.program_id(0) * WIDTH
    end, scale = tl.load(FIRSTS + expert + 1), _scale(DY_SCALES, X_SCALES, expert, IN_BLOCKS)
    total = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for band in range(tl.load(FIRSTS + expert), tl.load(FIRSTS + tl.minimum(expert + RUN, E))):
        dy, x = _lines(DY, band, top, N, HEIGHT, ROWS), _lines(X, band, left, M, WIDTH, ROWS)
        if IN_BLOCKS:
            dy_scales = _lines(DY_SCALES, band, top, N, HEIGHT, ROWS // BLOCK)
            x_scales = _lines(X_SCALES, band, left, M, WIDTH, ROWS // BLOCK)
            total = tl.dot_scaled(dy, dy_scales, "e4m3", x.T, x_scales, "e4m3", total)
        else:
            total = tl.dot(dy, x.T, total, max_num_imprecise_acc=None if FAST else ROWS)
        if RUN > 1 and band + 1 == end:
            following = tl.minimum(expert + 1, E - 1)
            end, next_scale = tl.load(FIRSTS + following + 1), _scale(DY_SCALES, X_SCALES, following, IN_BLOCKS)
            _add_tile(OUT, total * scale, expert, top, left, ACCUMULATE, N, M)
            expert, scale, total = following, next_scale, tl.zeros([HEIGHT, WIDTH], tl.float32)
    if RUN == 1:
        _add_tile(OUT, total * scale, expert, top, left, ACCUMULATE, N, M)


def scaled_grouped_mm(
    offsets: Tensor,
    x: Fp8Tensor,
    weight: Fp8Tensor,
    tokens: Tensor | None = None,
    low: Tensor | None = None,
    lift: Tensor | None = None,
    bias: Tensor | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    codes, scales, _ = weight
    out = offsets.new_empty(len(x.qdata if tokens is None else tokens), codes.shape[1], dtype=x.dtype)
    grouped_mm_triton.multiply(x.qdata, codes.mT, offsets, out, tokens, low, lift, bias, gates, (x.scales, scales))
    return out


def scaled_grouped_wgrad(
    offsets: Tensor,
    dy: Fp8Tensor,
    x: Fp8Tensor,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None = None,
    x_tokens: Tensor | None = None,
) -> None:
    slots = len(x.qdata if x_tokens is None else x_tokens)
    bands = list_m_tiles(offsets, slots, least=1)
    dy, x = transpose_m_tiles(dy, offsets, dy_tokens, bands), transpose_m_tiles(x, offsets, x_tokens, bands)
    (experts, height, width), tensors = out.shape, [dy.qdata, x.qdata, out]
    rows, columns, run, stages = 128, 128, 1, 2
    short = not x.is_mx and slots <= experts * _LONGEST_FAST_SUM
    if fast := short and grouped_mm_tma_triton.supports(x.dtype, out) and arch.suits_tma(out):
        columns, run, stages = 256, min(experts, 2), 4
        blocks = ([1, rows, ROWS.value], [1, columns, ROWS.value], [1, rows, _STORED_BYTES // out.itemsize])
        tensors = list(map(TensorDescriptor.from_tensor, tensors, blocks))
    _band_gradient[triton.cdiv(width, columns), triton.cdiv(height, rows), triton.cdiv(experts, run)](
        *(*tensors, dy.scales, x.scales, bands.firsts),
        *(accumulate, experts, height, width, rows, columns, run, fast),
        num_warps=8,
        num_stages=stages,
    )


def scaled_wgrad(out: Tensor, dy: Fp8Tensor, x: Fp8Tensor, accumulate: bool) -> None:
    """Its sum is over all tokens. cuBLAS keeps that in fp32 at full speed, on sizes that are multiples of 16."""
    if x.is_mx or any(size % 16 for size in (len(x.qdata), *out.shape)):
        scaled_grouped_wgrad(one_expert(x), dy, x, out[None], accumulate)
        return
    (a, a_scale), (b, b_scale) = (transpose_matrices(each.qdata[None], each.scales[None]) for each in (dy, x))
    product = torch._scaled_mm(a[0], b[0].T, a_scale[0], b_scale[0], out_dtype=out.dtype)
    (out.add_ if accumulate else out.copy_)(product)
