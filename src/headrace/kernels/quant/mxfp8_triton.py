"""MXFP8 in Triton, by integer arithmetic, since Ampere has no instruction that converts to or from FP8."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit
from headrace.kernels.quant import mxfp8

_BLOCKS = 128  # for each program
_BLOCK, _NAN, _LARGEST = (tl.constexpr(number) for number in (mxfp8.BLOCK, mxfp8.NAN, mxfp8.LARGEST))


@jit
def _locate(blocks: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's blocks [BLOCKS], their elements [BLOCKS, 32], and which of those exist."""
    BLOCKS_PER_ROW: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    if WIDTH == _BLOCK:
        return block, block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :], block[:, None] < blocks
    else:
        column = (block % BLOCKS_PER_ROW * _BLOCK)[:, None] + tl.arange(0, _BLOCK)[None, :]
        return block, (block // BLOCKS_PER_ROW * WIDTH)[:, None] + column, (block[:, None] < blocks) & (column < WIDTH)


@jit
def _quantize(
    X: tl.tensor, QDATA: tl.tensor, EXPONENTS: tl.tensor, blocks: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr
) -> None:
    block, offs, mask = _locate(blocks, WIDTH, BLOCKS)
    bits = tl.load(X + offs, mask, 0.0).to(tl.float32).to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    amax = tl.max(magnitude, 1)
    exponent = tl.where(amax > 0x7F800000, _NAN, tl.maximum((amax >> 23) - 8, 0))
    inverse = (tl.maximum(254 - tl.maximum(exponent, 1), 0) << 23).to(tl.float32, bitcast=True)
    scaled = magnitude.to(tl.float32, bitcast=True) * inverse[:, None]
    clamped = tl.minimum(scaled, _LARGEST)
    clamped_bits = clamped.to(tl.int32, bitcast=True)
    normal = ((clamped_bits + 0x7FFFF + ((clamped_bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (clamped + 16384.0).to(tl.int32, bitcast=True) & 0xFF  # There, fp32 has steps of 2 ** -9.
    code = tl.where(scaled != scaled, 0x7F, tl.where(clamped < 0.015625, subnormal, normal))
    tl.store(QDATA + offs, (code | ((bits >> 24) & 0x80)).to(tl.uint8), mask)
    tl.store(EXPONENTS + block, exponent.to(tl.uint8), block < blocks)


@jit
def _dequantize(
    OUT: tl.tensor, QDATA: tl.tensor, EXPONENTS: tl.tensor, blocks: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr
) -> None:
    block, offs, mask = _locate(blocks, WIDTH, BLOCKS)
    code = tl.load(QDATA + offs, mask, 0).to(tl.int32)
    exponent = tl.load(EXPONENTS + block, block < blocks, 0)
    # Shifted into fp16, a code stands for 2 ** -8 of its value, subnormal ones too.
    half = (((code & 0x7F) << 7) | ((code & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
    # The top bit of the mantissa makes 2 ** -127 of the lowest exponent, and NaN of the highest.
    scale = (exponent.to(tl.int32) << 23) | tl.where((exponent == 0) | (exponent == _NAN), 0x400000, 0)
    tl.store(OUT + offs, half.to(tl.float32) * 256.0 * scale.to(tl.float32, bitcast=True)[:, None], mask)


def _shape(width: int, exponents: Tensor) -> tuple[int, int, int]:
    """The kernels' size arguments. Rows of whole blocks are just a series of blocks, so they all share one kernel."""
    return len(exponents), width if width % mxfp8.BLOCK else mxfp8.BLOCK, _BLOCKS


def quantize(x: Tensor, width: int, qdata: Tensor, exponents: Tensor) -> None:
    _quantize[(triton.cdiv(len(exponents), _BLOCKS),)](x, qdata, exponents, *_shape(width, exponents))


def dequantize(out: Tensor, width: int, qdata: Tensor, exponents: Tensor) -> None:
    _dequantize[(triton.cdiv(len(exponents), _BLOCKS),)](out, qdata, exponents, *_shape(width, exponents))
