"""Stochastic rounding in Triton: the random bits of `rng`, and dithered casts to 16 bits in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic import rng
from headrace.kernels.common_triton import jit

_BLOCK = 2048
_MIX_A, _MIX_B, GOLDEN = (tl.constexpr(number) for number in (rng.MIX_A, rng.MIX_B, rng.GOLDEN))


@jit
def hash32(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _MIX_A
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _MIX_B
    return x ^ ((x >> 16) & 0xFFFF)


@jit
def random_bits(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    return hash32((index.to(tl.int32) + (index >> 32).to(tl.int32) * GOLDEN) ^ key)


@jit
def dither_bits(index: tl.tensor) -> tl.tensor:
    return random_bits(0, index & 0xFFFFFFFF)


@jit
def round_stochastically(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Rounds to bf16, but stays fp32, at a value that bf16 holds exactly."""
    rounded = ((x.to(tl.int32, bitcast=True) + (bits & 0xFFFF)) & -0x10000).to(tl.float32, bitcast=True)
    return tl.where(x != x, x, rounded)


@jit
def _round_to_fp16(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Rounds to a value that fp16 holds exactly, in fp32. Its exponents start at -14, and its mantissa has 10 bits."""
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
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(VALUES + offs, offs < size, 0.0).to(tl.float32)
    bits = dither_bits(first + offs)
    if OUT.dtype.element_ty == tl.bfloat16:
        tl.store(OUT + offs, round_stochastically(x, bits), offs < size)
    else:
        tl.store(OUT + offs, _round_to_fp16(x, bits), offs < size)


def dither(values: Tensor, out: Tensor, first: int) -> None:
    if len(values):
        _dither[(triton.cdiv(len(values), _BLOCK),)](values, out, len(values), first, _BLOCK)
