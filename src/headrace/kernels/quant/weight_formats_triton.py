"""Expands block FP8 and the 4-bit formats. It takes integer arithmetic, since Ampere converts none of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.base.quant_formats import FP8, QuantFormat
from headrace.kernels.common_triton import jit

_TILE = 4096  # elements


@jit
def _e4m3(code: tl.tensor) -> tl.tensor:
    """Shifted into fp16, a code stands for 2 ** -8 of its value, subnormal ones too."""
    return (((code & 0x7F) << 7) | ((code & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@jit
def _four_bits(code: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "int4":
        value = (code - 8).to(tl.float32)
    else:  # Likewise, 2 ** -14 of it.
        value = (((code & 7) << 9) | ((code & 8) << 12)).to(tl.uint16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 16384
    return value


@jit
def _expand_four_bits(
    OUT: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    FACTORS: tl.tensor,
    blocks: tl.tensor,
    NAME: tl.constexpr,
    IN_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    number = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    block, inside = number.to(tl.int64), number < blocks
    both = tl.load(CODES + block * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :], inside, 0).to(tl.int32)
    scale = tl.load(SCALES + block, inside, 0)
    if NAME == "nvfp4":
        scale = tl.load(FACTORS + number // IN_ROW, inside, 0.0) * _e4m3(scale.to(tl.int32))
    elif NAME == "mxfp4":  # The top bit of the mantissa makes 2 ** -127 of the lowest exponent, and NaN of the highest.
        bits = (scale.to(tl.int32) << 23) | tl.where((scale == 0) | (scale == 255), 0x400000, 0)
        scale = bits.to(tl.float32, bitcast=True)
    low, high = _four_bits(both & 15, NAME) * scale, _four_bits(both >> 4, NAME) * scale
    values = tl.interleave(low.to(OUT.dtype.element_ty), high.to(OUT.dtype.element_ty))
    tl.store(OUT + block * BLOCK + tl.arange(0, BLOCK)[None, :], values, inside)


@jit
def _expand_fp8(
    OUT: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    blocks: tl.tensor,
    WIDTH: tl.constexpr,
    IN_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    column = block % IN_ROW * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = (block // IN_ROW).to(tl.int64) * WIDTH + column, (block < blocks) & (column < WIDTH)
    scale = tl.load(SCALES + block, block < blocks, 0.0)
    tl.store(OUT + at, _e4m3(tl.load(CODES + at, inside, 0).to(tl.int32)) * scale, inside)


def dequantize_blocks(
    out: Tensor, format: QuantFormat, width: int, codes: Tensor, block_scales: Tensor, factors: Tensor | None = None
) -> None:
    scales = block_scales.view(torch.float32) if format.scale_bytes == 4 else block_scales
    sizes = (triton.cdiv(width, format.block), format.block, _TILE // format.block)
    grid = (triton.cdiv(len(scales), sizes[2]),)
    if format is FP8:
        _expand_fp8[grid](out, codes, scales, len(scales), width, *sizes)
    else:
        rows = None if factors is None else factors.view(torch.float32)
        _expand_four_bits[grid](out, codes, scales, rows, len(scales), format.name, *sizes)
