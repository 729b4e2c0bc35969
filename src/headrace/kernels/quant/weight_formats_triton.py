"""Dequantisation of block FP8 and the 4-bit formats, and quantisation to NVFP4.

They use integer arithmetic, since Ampere converts none of these formats.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.base.quant_formats import FP8, NVFP4, QuantFormat
from headrace.kernels.common_triton import jit, warps_for

_TILE = 4096  # elements


@jit
def decode_e4m3(code: tl.tensor) -> tl.tensor:
    """An E4M3 code in fp32. Shifted into fp16, it stands for 2 ** -8 of its value, subnormal ones too."""
    return (((code & 0x7F) << 7) | ((code & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@jit
def decode_4bit(code: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "int4":
        value = (code - 8).to(tl.float32)
    else:  # Likewise, 2 ** -14 of it.
        value = (((code & 7) << 9) | ((code & 8) << 12)).to(tl.uint16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 16384
    return value


@jit
def decode_e8m0(code: tl.tensor) -> tl.tensor:
    """An E8M0 scale in fp32. The top bit of the mantissa makes 2 ** -127 of the lowest, and NaN of the highest."""
    bits = (code.to(tl.int32) << 23) | tl.where((code == 0) | (code == 255), 0x400000, 0)
    return bits.to(tl.float32, bitcast=True)


@jit
def _dequantize_4bit(
    OUT: tl.tensor,
    QDATA: tl.tensor,
    SCALES: tl.tensor,
    GLOBAL_SCALES: tl.tensor,
    blocks: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCKS_PER_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    number = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    block = number.to(tl.int64)
    mask = number < blocks
    packed = tl.load(QDATA + block * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :], mask, 0).to(tl.int32)
    scale = tl.load(SCALES + block, mask, 0)
    if FORMAT == "nvfp4":
        scale = tl.load(GLOBAL_SCALES + number // BLOCKS_PER_ROW, mask, 0.0) * decode_e4m3(scale.to(tl.int32))
    elif FORMAT == "mxfp4":
        scale = decode_e8m0(scale)
    low = decode_4bit(packed & 15, FORMAT) * scale
    high = decode_4bit(packed >> 4, FORMAT) * scale
    values = tl.interleave(low.to(OUT.dtype.element_ty), high.to(OUT.dtype.element_ty))
    tl.store(OUT + block * BLOCK + tl.arange(0, BLOCK)[None, :], values, mask)


@jit
def _dequantize_fp8(
    OUT: tl.tensor,
    QDATA: tl.tensor,
    SCALES: tl.tensor,
    blocks: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS_PER_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    column = block % BLOCKS_PER_ROW * BLOCK + tl.arange(0, BLOCK)[None, :]
    offs = (block // BLOCKS_PER_ROW).to(tl.int64) * WIDTH + column
    mask = (block < blocks) & (column < WIDTH)
    scale = tl.load(SCALES + block, block < blocks, 0.0)
    tl.store(OUT + offs, decode_e4m3(tl.load(QDATA + offs, mask, 0).to(tl.int32)) * scale, mask)


@jit
def _encode_e2m1(x: tl.tensor) -> tl.tensor:
    """The nearest code, which counts the midpoints below |x|. Ties go to even codes."""
    size = tl.abs(x)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75) + (size > 2.5)
    return code + (size >= 3.5) + (size > 5.0) + (x.to(tl.int32, bitcast=True) >> 28 & 8)


@jit
def _quantize_nvfp4(
    X: tl.tensor,
    ROW_AMAX: tl.tensor,
    QDATA: tl.tensor,
    SCALES: tl.tensor,
    GLOBAL_SCALES: tl.tensor,
    PARTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCKS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One row. It finds its global scale among the HEIGHT rows of its repeat of the parts."""
    row = tl.program_id(0).to(tl.int64)
    place = row % HEIGHT
    other = tl.arange(0, ROWS)
    in_part = other < HEIGHT
    end = 0
    for part in tl.static_range(len(PARTS)):
        end += PARTS[part]
        in_part &= (other < end) == (place < end)
    magnitudes = tl.load(ROW_AMAX + row - place + other, in_part, 0.0).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    amax = tl.max(magnitudes).to(tl.float32, bitcast=True)  # As an integer, NaN is the largest.
    global_scale = tl.where(amax != 0, tl.div_rn(amax, 448.0 * 6), 1.0)
    tl.store(GLOBAL_SCALES + row, global_scale)

    mask = tl.arange(0, BLOCKS)[:, None] < BLOCKS_PER_ROW
    block = row * BLOCKS_PER_ROW + tl.arange(0, BLOCKS)[:, None]
    x = tl.load(X + block * BLOCK + tl.arange(0, BLOCK)[None, :], mask, 0.0).to(tl.float32)
    scale = tl.div_rn(tl.div_rn(tl.max(tl.abs(x), 1, keep_dims=True), 6.0), global_scale)
    bits = tl.minimum(tl.maximum(scale, 2.0**-6), 448.0).to(tl.int32, bitcast=True)
    scale_code = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    tl.store(SCALES + block, scale_code.to(tl.uint8), mask)
    codes = _encode_e2m1(x * tl.div_rn(tl.div_rn(1.0, global_scale), decode_e4m3(scale_code)))
    low, high = codes.reshape(BLOCKS, BLOCK // 2, 2).split()
    tl.store(QDATA + block * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :], (low | high << 4).to(tl.uint8), mask)


def quantize_nvfp4(rows: Tensor, parts: tuple[int, ...], *buffers: Tensor) -> None:
    qdata, scales, global_scales = buffers
    row_amax = torch.linalg.vector_norm(rows, torch.inf, 1).float()
    extents = (sum(parts), rows.shape[1] // NVFP4.block)
    _quantize_nvfp4[(len(rows),)](
        *(rows.contiguous(), row_amax, qdata, scales, global_scales.view(torch.float32), parts),
        *(*extents, *map(triton.next_power_of_2, extents), NVFP4.block),
        num_warps=warps_for(triton.next_power_of_2(rows.shape[1])),
    )


def dequantize_blocks(
    out: Tensor,
    format: QuantFormat,
    width: int,
    qdata: Tensor,
    block_scales: Tensor,
    global_scales: Tensor | None = None,
) -> None:
    scales = block_scales.view(torch.float32) if format.scale_bytes == 4 else block_scales
    sizes = (triton.cdiv(width, format.block), format.block, _TILE // format.block)
    grid = (triton.cdiv(len(scales), sizes[2]),)
    if format is FP8:
        _dequantize_fp8[grid](out, qdata, scales, len(scales), width, *sizes)
    else:
        rows = None if global_scales is None else global_scales.view(torch.float32)
        _dequantize_4bit[grid](out, qdata, scales, rows, len(scales), format.name, *sizes)
