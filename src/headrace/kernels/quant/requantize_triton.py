"""Requantisation in Triton. Codes are loaded as 32-bit words of eight, and the kernels are bound by memory traffic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.base.quant_formats import QuantFormat
from headrace.kernels.common_triton import jit
from headrace.kernels.quant import fp8
from headrace.kernels.quant.requantize import LARGEST_RATIO
from headrace.kernels.quant.weight_formats_triton import decode_e4m3, decode_e8m0

_LARGEST_RATIO = tl.constexpr(LARGEST_RATIO)
_SMALLEST = tl.constexpr(fp8.SMALLEST)
_SCALES_PER_PROGRAM = 8192
_TILES = {False: (32, 256), True: (128, 128)}  # rows and columns, by whether it transposes


@jit
def _row_scales(
    BLOCK_SCALES: tl.tensor,
    FACTORS: tl.tensor,
    OUT: tl.tensor,
    rows: tl.tensor,
    BLOCKS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    block = tl.arange(0, BLOCKS)[None, :]
    mask = (row[:, None] < rows) & (block < BLOCKS_PER_ROW)
    codes = tl.load(BLOCK_SCALES + row[:, None] * BLOCKS_PER_ROW + block, mask, 0).to(tl.int32)
    if FACTORS is None:
        largest = decode_e8m0(tl.maximum(tl.max(codes, 1), 1))
    else:
        largest = decode_e4m3(tl.maximum(tl.max(codes & 0x7F, 1), 1)) * tl.abs(tl.load(FACTORS + row, row < rows, 0.0))
    tl.store(OUT + row, tl.maximum(largest * (1 / _LARGEST_RATIO), _SMALLEST), row < rows)


@jit
def _load_words(
    WORDS: tl.tensor,
    BLOCK_SCALES: tl.tensor,
    FACTORS: tl.tensor,
    scale: tl.tensor,
    row: tl.tensor,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The words of this program's columns, and for each the ratio of its block's scale to the FP8 `scale`."""
    row = tl.minimum(row, HEIGHT - 1)
    word = tl.max_contiguous(tl.program_id(0) * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8), VECTOR)[None, :]
    words = tl.load(WORDS + row * (WIDTH // 8) + word, (word < WIDTH // 8) | (WIDTH % COLUMNS == 0), 0)
    block = tl.program_id(0) * (COLUMNS // BLOCK) + tl.arange(0, COLUMNS // BLOCK)[None, :]
    codes = tl.load(BLOCK_SCALES + row * (WIDTH // BLOCK) + block, (block < WIDTH // BLOCK) | (WIDTH % COLUMNS == 0), 0)
    if FACTORS is None:
        ratios = decode_e8m0(codes) * tl.div_rn(1.0, scale)
    else:
        ratios = decode_e4m3(codes.to(tl.int32)) * tl.div_rn(tl.load(FACTORS + row), scale)
    return words, ratios[:, :, None].broadcast_to(row.shape[0], COLUMNS // BLOCK, BLOCK // 8).reshape(words.shape)


@jit
def _place(words: tl.tensor, ratios: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """One place of each word, times its ratio.

    The integer product copies a code to bits 22 to 25 and 28 to 31. Of those, the mask leaves the sign and the other
    three bits where fp32 has them. There they stand for 2 ** -126 of the value, 0.5 included.
    """
    half = words >> 16 if PLACE > 3 else words
    bits = ((half & (15 << PLACE % 4 * 4)) * (0x10400000 >> PLACE % 4 * 4)) & ~0x7E3FFFFF
    return bits.to(tl.float32, bitcast=True) * 2.0**126 * ratios


@jit
def _interleave(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@jit
def _requantize(
    WORDS: tl.tensor,
    BLOCK_SCALES: tl.tensor,
    FACTORS: tl.tensor,
    SCALES: tl.tensor,
    OUT: tl.tensor,
    TRANSPOSE: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert = tl.program_id(2).to(tl.int64)
    top = tl.program_id(1) * ROWS
    left = tl.program_id(0) * COLUMNS
    WORDS += expert * (HEIGHT * WIDTH // 8)
    BLOCK_SCALES += expert * (HEIGHT * WIDTH // BLOCK)
    OUT += expert * (HEIGHT * WIDTH)
    if FACTORS is not None:
        FACTORS += expert * HEIGHT
    if TRANSPOSE:
        # A thread takes four neighbouring rows, so their bytes cross shared memory as one word.
        scale = tl.load(SCALES + expert)
        first = top + 4 * tl.arange(0, ROWS // 4)[:, None]
        w0, r0 = _load_words(WORDS, BLOCK_SCALES, FACTORS, scale, first, BLOCK, HEIGHT, WIDTH, COLUMNS, 4)
        w1, r1 = _load_words(WORDS, BLOCK_SCALES, FACTORS, scale, first + 1, BLOCK, HEIGHT, WIDTH, COLUMNS, 4)
        w2, r2 = _load_words(WORDS, BLOCK_SCALES, FACTORS, scale, first + 2, BLOCK, HEIGHT, WIDTH, COLUMNS, 4)
        w3, r3 = _load_words(WORDS, BLOCK_SCALES, FACTORS, scale, first + 3, BLOCK, HEIGHT, WIDTH, COLUMNS, 4)
        words = _interleave(w0.T, w1.T, w2.T, w3.T)
        ratios = _interleave(r0.T, r1.T, r2.T, r3.T)
        row = top + tl.arange(0, ROWS)[None, :]
        column = left + 8 * tl.arange(0, COLUMNS // 8)[:, None]
        for place in tl.static_range(8):
            values = _place(words, ratios, place).to(tl.float8e4nv)
            tl.store(OUT + (column + place) * HEIGHT + row, values, (row < HEIGHT) & (column < WIDTH))
    else:
        row = top + tl.arange(0, ROWS)[:, None]
        scale = tl.load(SCALES + expert * HEIGHT + tl.minimum(row, HEIGHT - 1))
        # Two words make a thread's 16 bytes of the result.
        w, r = _load_words(WORDS, BLOCK_SCALES, FACTORS, scale, row, BLOCK, HEIGHT, WIDTH, COLUMNS, 2)
        even = _interleave(_place(w, r, 0), _place(w, r, 2), _place(w, r, 4), _place(w, r, 6))
        odd = _interleave(_place(w, r, 1), _place(w, r, 3), _place(w, r, 5), _place(w, r, 7))
        column = left + tl.arange(0, COLUMNS)[None, :]
        values = tl.interleave(even, odd).to(tl.float8e4nv)
        tl.store(OUT + row * WIDTH + column, values, (row < HEIGHT) & (column < WIDTH))


def requantize(
    qdata: Tensor, block_scales: Tensor, factors: Tensor | None, format: QuantFormat, transpose: bool
) -> tuple[Tensor, Tensor]:
    experts, height, blocks = block_scales.shape
    width = blocks * format.block
    factors = None if factors is None else factors.view(torch.float32)
    scales = qdata.new_empty(experts, height, 1, dtype=torch.float32)
    padded = triton.next_power_of_2(blocks)
    rows = max(min(_SCALES_PER_PROGRAM // padded, 256), 1)
    _row_scales[(triton.cdiv(scales.numel(), rows),)](
        block_scales, factors, scales, scales.numel(), blocks, rows, padded
    )
    if transpose:
        scales = scales.amax(1, keepdim=True)
    out = qdata.new_empty((experts, width, height) if transpose else (experts, height, width), dtype=fp8.E4M3)
    rows, columns = _TILES[transpose]
    _requantize[triton.cdiv(width, columns), triton.cdiv(height, rows), experts](
        qdata.view(torch.int32),
        block_scales,
        factors,
        scales,
        out,
        transpose,
        format.block,
        height,
        width,
        rows,
        columns,
    )
    return out, scales
