"""Dequantisation of block FP8 and the 4-bit formats, by integer arithmetic, since Ampere converts none of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.base.quant_formats import FP8, QuantFormat
from headrace.kernels.common_triton import jit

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
