"""Quantises rows, and transposes them. 8-bit GEMMs take only operands that are contiguous along their sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, warps_for
from headrace.kernels.m_tiles_triton import ROWS, MTiles, read_m_tile
from headrace.kernels.quant import fp8, mxfp8
from headrace.kernels.quant.fp8 import Fp8Tensor

BLOCK, _NAN = tl.constexpr(mxfp8.BLOCK), tl.constexpr(mxfp8.NAN)
_ROUNDS_UP, _INFINITE = tl.constexpr(fp8.ROUNDS_UP), tl.constexpr(fp8.INFINITE)
_LARGEST, _SMALLEST = tl.constexpr(mxfp8.LARGEST), tl.constexpr(fp8.SMALLEST)
_COLUMNS = 128  # that a program transposes


@jit
def _magnitudes(x: tl.tensor) -> tl.tensor:
    """As integers, which keep their order, and of which NaN is the largest."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@jit
def _exponent(largest: tl.tensor) -> tl.tensor:
    return tl.where(largest < _INFINITE, tl.maximum(((largest + _ROUNDS_UP) >> 23) - 8, 1), _NAN)


@jit
def _power(exponent: tl.tensor) -> tl.tensor:
    """The top bit of the mantissa makes 2 ** -127 of the lowest exponent, and NaN of the highest."""
    bits = (exponent << 23) | tl.where((exponent == 0) | (exponent == _NAN), 0x400000, 0)
    return bits.to(tl.float32, bitcast=True)


@jit
def _inverse(exponent: tl.tensor) -> tl.tensor:
    return (tl.maximum(254 - exponent, 0) << 23).to(tl.float32, bitcast=True)


@jit
def store_operand(
    PLAIN: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    x: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    used: tl.tensor,
    WIDTH: tl.constexpr,
    beside: tl.tensor = None,
) -> None:
    """Stores x [rows, columns], in the run's precision, to the tensors of an `Operand`. With `CODES`, rows are whole.

    A tensor `beside` it goes WIDTH columns further, in rows that are twice as long.
    """
    at, inside = row * (WIDTH if beside is None else 2 * WIDTH) + column, used & (column < WIDTH)
    if PLAIN is not None:
        tl.store(PLAIN + at, x, inside)
        if beside is not None:
            tl.store(PLAIN + WIDTH + at, beside, inside)
    if CODES is not None:
        largest = _magnitudes(x.to(tl.float32))
        if beside is not None:
            largest = tl.maximum(largest, _magnitudes(beside.to(tl.float32)))
        exponent = _exponent(tl.max(tl.where(column < WIDTH, largest, 0), 1, keep_dims=True))
        tl.store(SCALES + row, _power(exponent), used)
        tl.store(CODES + at, (x.to(tl.float32) * _inverse(exponent)).to(tl.float8e4nv), inside)
        if beside is not None:
            tl.store(CODES + WIDTH + at, (beside.to(tl.float32) * _inverse(exponent)).to(tl.float8e4nv), inside)


@jit
def _store_blocks(CODES: tl.tensor, SCALES: tl.tensor, x: tl.tensor, inside: tl.tensor, used: tl.tensor) -> None:
    blocks = x.reshape(x.shape[0], x.shape[1] // BLOCK, BLOCK)
    exponent = _exponent(tl.max(_magnitudes(blocks), 2))
    tl.store(SCALES, exponent.to(tl.uint8), used)
    tl.store(CODES, (blocks * _inverse(exponent)[:, :, None]).reshape(x.shape).to(tl.float8e4nv), inside)


@jit
def _write_scaled(
    X: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    TIGHT: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(X + row * STRIDE + column, inside, 0.0).to(tl.float32)
    if SCALES.dtype.element_ty == tl.uint8:
        IN_ROW: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
        block = tl.arange(0, COLUMNS // BLOCK)[None, :]
        _store_blocks(
            CODES + row * WIDTH + column, SCALES + row * IN_ROW + block, x, inside, (row < rows) & (block < IN_ROW)
        )
    elif TIGHT:
        largest = tl.max(_magnitudes(x), 1, keep_dims=True)
        scale = tl.maximum(largest.to(tl.float32, bitcast=True) * (1 / _LARGEST), _SMALLEST)
        tl.store(SCALES + row, tl.where(largest < _INFINITE, scale, float("nan")), row < rows)
        tl.store(CODES + row * WIDTH + column, (x * tl.div_rn(1.0, scale)).to(tl.float8e4nv), inside)
    else:
        store_operand(None, CODES, SCALES, x, row, column, row < rows, WIDTH)


@jit
def _largest_scales(
    SCALES: tl.tensor, OFFSETS: tl.tensor, TOKENS: tl.tensor, LARGEST: tl.tensor, STEP: tl.constexpr
) -> None:
    expert = tl.program_id(0)
    end, largest = tl.load(OFFSETS + expert + 1), _magnitudes(tl.full([STEP], _SMALLEST, tl.float32))
    for start in range(tl.load(OFFSETS + expert), end, STEP):
        slot = start + tl.arange(0, STEP)
        row = slot if TOKENS is None else tl.load(TOKENS + slot, slot < end, 0)
        largest = tl.maximum(largest, _magnitudes(tl.load(SCALES + row, slot < end, 0.0)))
    tl.store(LARGEST + expert, tl.max(largest).to(tl.float32, bitcast=True))


@jit
def _transpose(
    X: tl.tensor,
    X_SCALES: tl.tensor,
    TOKENS: tl.tensor,
    BANDS: tl.tensor,
    OUT: tl.tensor,
    OUT_SCALES: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One band's tile. The result has a matrix [WIDTH, HEIGHT] for each expert or, with `BANDS`, for each band."""
    band, left = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS), tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS
    if BANDS is None:
        expert, top = band // tl.cdiv(HEIGHT, ROWS), band % tl.cdiv(HEIGHT, ROWS) * ROWS
        matrix, first, end = expert, expert * HEIGHT + top, (expert + 1) * HEIGHT
    else:
        if band >= tl.load(BANDS):
            return
        expert, first, end = read_m_tile(BANDS, band)
        matrix, top = band, 0
    slot, column = first + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    row = (slot if TOKENS is None else tl.load(TOKENS + slot, slot < end, 0)).to(tl.int64)
    inside = (slot[:, None] < end) & (column[None, :] < WIDTH)
    x = tl.load(X + row[:, None] * WIDTH + column[None, :], inside, 0.0)

    line, place = (matrix.to(tl.int64) * WIDTH + column)[:, None], top + tl.arange(0, ROWS)[None, :]
    fits = (column[:, None] < WIDTH) & (place < HEIGHT)
    if X_SCALES.dtype.element_ty == tl.uint8:
        exponents = tl.load(X_SCALES + row[:, None] * tl.cdiv(WIDTH, BLOCK) + column[None, :] // BLOCK, inside, 1)
        values = x.to(tl.float32) * _power(exponents.to(tl.int32))
        block = top // BLOCK + tl.arange(0, ROWS // BLOCK)[None, :]
        used = (column[:, None] < WIDTH) & (block * BLOCK < HEIGHT)
        _store_blocks(
            OUT + line * HEIGHT + place, OUT_SCALES + line * tl.cdiv(HEIGHT, BLOCK) + block, values.T, fits, used
        )
    else:
        ratio = tl.div_rn(tl.load(X_SCALES + row, slot < end, 0.0), tl.load(OUT_SCALES + expert)).to(tl.float16)
        tl.store(OUT + line * HEIGHT + place, (x.to(tl.float16) * ratio[:, None]).to(tl.float8e4nv).T, fits)


def row_tile(width: int) -> tuple[int, int, int]:
    """Rows, columns and warps of a program that holds whole rows."""
    columns = max(triton.next_power_of_2(width), mxfp8.BLOCK)
    return max(1024 // columns, 1), columns, warps_for(max(columns, 1024))


def quantize_into(x: Tensor, out: Fp8Tensor, tight: bool = False) -> None:
    x, (rows, width) = x if x.stride(1) == 1 else x.contiguous(), x.shape
    height, columns, warps = row_tile(width)
    sizes = (x.stride(0), width, height, columns, tight)
    _write_scaled[(triton.cdiv(rows, height),)](x, out.qdata, out.scales, rows, *sizes, num_warps=warps)


def _transposed(
    x: Fp8Tensor, offsets: Tensor, tokens: Tensor | None, bands: MTiles | None, shape: tuple[int, int, int]
) -> Fp8Tensor:
    matrices, width, height = shape
    out = Fp8Tensor.empty(offsets, shape, x.recipe, x.dtype)
    if not x.is_mx:
        out = out._replace(scales=offsets.new_empty(len(offsets) - 1, 1, 1, dtype=torch.float32))
        _largest_scales[(len(out.scales),)](x.scales, offsets, tokens, out.scales, 4096, num_warps=8)
    tiles = matrices * triton.cdiv(height, ROWS.value) * triton.cdiv(width, _COLUMNS)
    tensors = (x.qdata, x.scales, tokens, bands and bands.listing, out.qdata, out.scales)
    _transpose[(tiles,)](*tensors, width, height, _COLUMNS, num_warps=8 if x.is_mx else 4)
    return out


def transpose_matrices(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    experts, rows, width = codes.shape
    offsets = torch.arange(0, experts * rows + 1, rows, dtype=torch.int32, device=codes.device)
    return _transposed(Fp8Tensor(codes, scales, torch.float32), offsets, None, None, (experts, width, rows))[:2]


def transpose_m_tiles(x: Fp8Tensor, offsets: Tensor, tokens: Tensor | None, bands: MTiles) -> Fp8Tensor:
    """Each band's rows of x, as [bands, width, ROWS] and filled up with zeros. Without blocks, scales are [E, 1, 1]."""
    return _transposed(x, offsets, tokens, bands, (bands.room, x.qdata.shape[1], ROWS.value))
