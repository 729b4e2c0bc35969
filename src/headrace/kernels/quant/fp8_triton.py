"""FP8 quantisation and transposition in Triton. FP8 GEMMs take only operands that are contiguous along their sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, warps_for
from headrace.kernels.m_tiles_triton import ROWS, MTiles, read_m_tile
from headrace.kernels.quant import fp8, mxfp8
from headrace.kernels.quant.fp8 import Fp8Tensor

BLOCK = tl.constexpr(mxfp8.BLOCK)
_NAN = tl.constexpr(mxfp8.NAN)
_ROUNDS_UP = tl.constexpr(fp8.ROUNDS_UP)
_INFINITE = tl.constexpr(fp8.INFINITE)
_LARGEST = tl.constexpr(mxfp8.LARGEST)
_SMALLEST = tl.constexpr(fp8.SMALLEST)
_COLUMNS = 128  # that a program transposes


@jit
def _magnitudes(x: tl.tensor) -> tl.tensor:
    """|x| as integers, which keep their order, and of which NaN is the largest."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@jit
def _exponent(amax: tl.tensor) -> tl.tensor:
    return tl.where(amax < _INFINITE, tl.maximum(((amax + _ROUNDS_UP) >> 23) - 8, 1), _NAN)


@jit
def _power(exponent: tl.tensor) -> tl.tensor:
    """An E8M0 scale in fp32. The mantissa's top bit makes 2 ** -127 of the lowest exponent, and NaN of the highest."""
    bits = (exponent << 23) | tl.where((exponent == 0) | (exponent == _NAN), 0x400000, 0)
    return bits.to(tl.float32, bitcast=True)


@jit
def _inverse(exponent: tl.tensor) -> tl.tensor:
    return (tl.maximum(254 - exponent, 0) << 23).to(tl.float32, bitcast=True)


@jit
def store_operand(
    PLAIN: tl.tensor,
    QDATA: tl.tensor,
    SCALES: tl.tensor,
    x: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    used: tl.tensor,
    WIDTH: tl.constexpr,
    second: tl.tensor = None,
) -> None:
    """Stores x [rows, columns], in the run's precision, to the tensors of an `Operand`. With `QDATA`, rows are whole.

    A `second` tensor goes WIDTH columns further, in rows that are twice as long.
    """
    offs = row * (WIDTH if second is None else 2 * WIDTH) + column
    mask = used & (column < WIDTH)
    if PLAIN is not None:
        tl.store(PLAIN + offs, x, mask)
        if second is not None:
            tl.store(PLAIN + WIDTH + offs, second, mask)
    if QDATA is not None:
        amax = _magnitudes(x.to(tl.float32))
        if second is not None:
            amax = tl.maximum(amax, _magnitudes(second.to(tl.float32)))
        exponent = _exponent(tl.max(tl.where(column < WIDTH, amax, 0), 1, keep_dims=True))
        tl.store(SCALES + row, _power(exponent), used)
        tl.store(QDATA + offs, (x.to(tl.float32) * _inverse(exponent)).to(tl.float8e4nv), mask)
        if second is not None:
            tl.store(QDATA + WIDTH + offs, (second.to(tl.float32) * _inverse(exponent)).to(tl.float8e4nv), mask)


@jit
def store_weight_rows(
    QDATA: tl.tensor,
    SCALES: tl.tensor,
    x: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    used: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Stores whole rows with `exact_amax`. x is in fp32, and zero beyond their width."""
    amax = tl.max(_magnitudes(x), 1, keep_dims=True)
    scale = tl.maximum(amax.to(tl.float32, bitcast=True) * (1 / _LARGEST), _SMALLEST)
    tl.store(SCALES + row, tl.where(amax < _INFINITE, scale, float("nan")), used)
    tl.store(QDATA + row * WIDTH + column, (x * tl.div_rn(1.0, scale)).to(tl.float8e4nv), used & (column < WIDTH))


@jit
def _store_blocks(QDATA: tl.tensor, SCALES: tl.tensor, x: tl.tensor, mask: tl.tensor, used: tl.tensor) -> None:
    blocks = x.reshape(x.shape[0], x.shape[1] // BLOCK, BLOCK)
    exponent = _exponent(tl.max(_magnitudes(blocks), 2))
    tl.store(SCALES, exponent.to(tl.uint8), used)
    tl.store(QDATA, (blocks * _inverse(exponent)[:, :, None]).reshape(x.shape).to(tl.float8e4nv), mask)


@jit
def _quantize(
    X: tl.tensor,
    QDATA: tl.tensor,
    SCALES: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    EXACT_AMAX: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    x = tl.load(X + row * STRIDE + column, mask, 0.0).to(tl.float32)
    if SCALES.dtype.element_ty == tl.uint8:
        BLOCKS_PER_ROW: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
        block = tl.arange(0, COLUMNS // BLOCK)[None, :]
        _store_blocks(
            QDATA + row * WIDTH + column,
            SCALES + row * BLOCKS_PER_ROW + block,
            x,
            mask,
            (row < rows) & (block < BLOCKS_PER_ROW),
        )
    elif EXACT_AMAX:
        store_weight_rows(QDATA, SCALES, x, row, column, row < rows, WIDTH)
    else:
        store_operand(None, QDATA, SCALES, x, row, column, row < rows, WIDTH)


@jit
def _largest_scales(
    SCALES: tl.tensor, OFFSETS: tl.tensor, TOKENS: tl.tensor, LARGEST: tl.tensor, STEP: tl.constexpr
) -> None:
    expert = tl.program_id(0)
    end = tl.load(OFFSETS + expert + 1)
    amax = _magnitudes(tl.full([STEP], _SMALLEST, tl.float32))
    for start in range(tl.load(OFFSETS + expert), end, STEP):
        perm_row = start + tl.arange(0, STEP)
        row = perm_row if TOKENS is None else tl.load(TOKENS + perm_row, perm_row < end, 0)
        amax = tl.maximum(amax, _magnitudes(tl.load(SCALES + row, perm_row < end, 0.0)))
    tl.store(LARGEST + expert, tl.max(amax).to(tl.float32, bitcast=True))


@jit
def _rows_of(TOKENS: tl.tensor, perm_row: tl.tensor, end: tl.tensor) -> tl.tensor:
    return (perm_row if TOKENS is None else tl.load(TOKENS + perm_row, perm_row < end, 0)).to(tl.int64)


@jit
def _every_fourth_row(
    X: tl.tensor, TOKENS: tl.tensor, first: tl.tensor, end: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    perm_row = first + 4 * tl.arange(0, ROWS // 4)
    mask = (perm_row[:, None] < end) & (column[None, :] < WIDTH)
    return tl.load(X + _rows_of(TOKENS, perm_row, end)[:, None] * WIDTH + column[None, :], mask, 0.0)


@jit
def _transpose(
    X: tl.tensor,
    X_SCALES: tl.tensor,
    TOKENS: tl.tensor,
    M_TILES: tl.tensor,
    OUT: tl.tensor,
    OUT_SCALES: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Transposes a part of an M tile, into a matrix [WIDTH, HEIGHT] per expert or, with `M_TILES`, per tile."""
    if TOKENS is None:
        m_tile = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)
        left = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS
    else:  # Programs that gather the same columns run together, and find each other's tokens in the cache.
        m_tiles = tl.num_programs(0) // tl.cdiv(WIDTH, COLUMNS)
        m_tile = tl.program_id(0) % m_tiles
        left = tl.program_id(0) // m_tiles * COLUMNS
    if M_TILES is None:
        expert = m_tile // tl.cdiv(HEIGHT, ROWS)
        top = m_tile % tl.cdiv(HEIGHT, ROWS) * ROWS
        matrix = expert
        first = expert * HEIGHT + top
        end = (expert + 1) * HEIGHT
    else:
        if m_tile >= tl.load(M_TILES):
            return
        expert, first, end = read_m_tile(M_TILES, m_tile)
        matrix, top = m_tile, 0
    perm_row = first + tl.arange(0, ROWS)
    column = left + tl.arange(0, COLUMNS)
    row = _rows_of(TOKENS, perm_row, end)
    line = (matrix.to(tl.int64) * WIDTH + column)[:, None]
    place = top + tl.arange(0, ROWS)[None, :]
    fits = (column[:, None] < WIDTH) & (place < HEIGHT)
    if X_SCALES.dtype.element_ty == tl.uint8:
        mask = (perm_row[:, None] < end) & (column[None, :] < WIDTH)
        x = tl.load(X + row[:, None] * WIDTH + column[None, :], mask, 0.0)
        exponents = tl.load(X_SCALES + row[:, None] * tl.cdiv(WIDTH, BLOCK) + column[None, :] // BLOCK, mask, 1)
        values = x.to(tl.float32) * _power(exponents.to(tl.int32))
        block = top // BLOCK + tl.arange(0, ROWS // BLOCK)[None, :]
        used = (column[:, None] < WIDTH) & (block * BLOCK < HEIGHT)
        _store_blocks(
            OUT + line * HEIGHT + place, OUT_SCALES + line * tl.cdiv(HEIGHT, BLOCK) + block, values.T, fits, used
        )
    else:
        # Loaded in quarters, a thread holds four neighbouring rows. So words pass through shared memory, and not bytes.
        a = _every_fourth_row(X, TOKENS, first, end, column, WIDTH)
        b = _every_fourth_row(X, TOKENS, first + 1, end, column, WIDTH)
        c = _every_fourth_row(X, TOKENS, first + 2, end, column, WIDTH)
        d = _every_fourth_row(X, TOKENS, first + 3, end, column, WIDTH)
        ratio = tl.div_rn(tl.load(X_SCALES + row, perm_row < end, 0.0), tl.load(OUT_SCALES + expert)).to(tl.float16)
        values = tl.interleave(tl.interleave(a.T, c.T), tl.interleave(b.T, d.T)).to(tl.float16) * ratio[None, :]
        EVICTION: tl.constexpr = "" if TOKENS is None else "evict_first"  # The cache is for the tokens.
        tl.store(OUT + line * HEIGHT + place, values.to(tl.float8e4nv), fits, eviction_policy=EVICTION)


def row_tile(width: int) -> tuple[int, int, int]:
    """Rows, columns and warps of a program that holds whole rows."""
    columns = max(triton.next_power_of_2(width), mxfp8.BLOCK)
    return max(1024 // columns, 1), columns, warps_for(max(columns, 1024))


def quantize_into(x: Tensor, out: Fp8Tensor, exact_amax: bool = False) -> None:
    x = x if x.stride(1) == 1 else x.contiguous()
    rows, width = x.shape
    height, columns, warps = row_tile(width)
    sizes = (x.stride(0), width, height, columns, exact_amax)
    _quantize[(triton.cdiv(rows, height),)](x, out.qdata, out.scales, rows, *sizes, num_warps=warps)


def _transposed(
    x: Fp8Tensor, offsets: Tensor, tokens: Tensor | None, m_tiles: MTiles | None, shape: tuple[int, int, int]
) -> Fp8Tensor:
    matrices, width, height = shape
    out = Fp8Tensor.empty(offsets, shape, x.recipe, x.dtype)
    if not x.is_mx:
        out = out._replace(scales=offsets.new_empty(len(offsets) - 1, 1, 1, dtype=torch.float32))
        _largest_scales[(len(out.scales),)](x.scales, offsets, tokens, out.scales, 4096, num_warps=8)
    tiles = matrices * triton.cdiv(height, ROWS.value) * triton.cdiv(width, _COLUMNS)
    tensors = (x.qdata, x.scales, tokens, m_tiles and m_tiles.table, out.qdata, out.scales)
    _transpose[(tiles,)](*tensors, width, height, _COLUMNS, num_warps=8 if x.is_mx else 4)
    return out


def transpose_matrices(qdata: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    experts, rows, width = qdata.shape
    offsets = torch.arange(0, experts * rows + 1, rows, dtype=torch.int32, device=qdata.device)
    return _transposed(Fp8Tensor(qdata, scales, torch.float32), offsets, None, None, (experts, width, rows))[:2]


def transpose_m_tiles(x: Fp8Tensor, offsets: Tensor, tokens: Tensor | None, m_tiles: MTiles) -> Fp8Tensor:
    """Each M tile's rows of x, as [tiles, width, ROWS] and padded with zeros. But for MXFP8, scales are [E, 1, 1]."""
    return _transposed(x, offsets, tokens, m_tiles, (m_tiles.capacity, x.qdata.shape[1], ROWS.value))
