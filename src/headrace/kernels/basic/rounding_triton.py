"""Dithered casts to 16 bits in one pass, without temporaries."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit
from headrace.kernels.optim.adamw_triton import dither_bits, round_stochastically

_BLOCK = 2048


@jit
def _round_to_fp16(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Stays fp32, at a value that fp16 holds exactly. Its exponents start at -14, and it has 10 bits of mantissa."""
    exponent = tl.maximum((x.to(tl.int32, bitcast=True) >> 23) & 0xFF, 127 - 14) - 10
    spacing = (exponent << 23).to(tl.float32, bitcast=True)
    steps = tl.abs(x) * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    lower = tl.floor(steps)
    rounds_up = steps - lower >= 1 - (bits & 0xFFFF).to(tl.float32) * (1 / 0x10000)
    magnitude = tl.where(rounds_up, lower + 1, lower) * spacing
    sign = x.to(tl.int32, bitcast=True) >> 31 << 31
    rounded = (magnitude.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(x) <= 65504.0, rounded, x)


@jit(do_not_specialize=["size", "first"])
def _dither(VALUES: tl.tensor, OUT: tl.tensor, size: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(VALUES + at, at < size, 0.0).to(tl.float32)
    bits = dither_bits(first + at)
    if OUT.dtype.element_ty == tl.bfloat16:
        tl.store(OUT + at, round_stochastically(x, bits), at < size)
    else:
        tl.store(OUT + at, _round_to_fp16(x, bits), at < size)


def dither(values: Tensor, out: Tensor, first: int) -> None:
    if len(values):
        _dither[(triton.cdiv(len(values), _BLOCK),)](values, out, len(values), first, _BLOCK)
