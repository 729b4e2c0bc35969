"""AdamW with clipping and stochastic rounding: each element is read once and written once."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic import rng
from headrace.kernels.common_triton import jit
from headrace.kernels.optim.adamw import SUM_SQUARES_BLOCK, Update

_BLOCK = 2048
_MIX_A, _MIX_B, GOLDEN = (tl.constexpr(number) for number in (rng.MIX_A, rng.MIX_B, rng.GOLDEN))


@jit
def random_bits(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    x = (index.to(tl.int32) + (index >> 32).to(tl.int32) * GOLDEN) ^ key
    x = (x ^ ((x >> 16) & 0xFFFF)) * _MIX_A
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _MIX_B
    return x ^ ((x >> 16) & 0xFFFF)


@jit
def dither_bits(index: tl.tensor) -> tl.tensor:
    return random_bits(0, index & 0xFFFFFFFF)


@jit
def round_stochastically(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Stays fp32, at a value that bf16 holds exactly."""
    rounded = ((x.to(tl.int32, bitcast=True) + (bits & 0xFFFF)) & -0x10000).to(tl.float32, bitcast=True)
    return tl.where(x != x, x, rounded)


@jit
def adamw_step(
    weight: tl.tensor,
    g: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    decay: tl.tensor,
    LEARNING_RATE: tl.tensor,
    CORRECTION1: tl.tensor,
    CORRECTION2: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Selects what an element keeps, since a mask that differs between neighbours would make the stores narrow."""
    m = mean * BETA1 + g * (1 - BETA1)
    v = variance * BETA2 + g * g * (1 - BETA2)
    direction = m * (1 / tl.load(CORRECTION1)) / (tl.sqrt(v * (1 / tl.load(CORRECTION2))) + EPSILON)
    learning_rate, sound = tl.load(LEARNING_RATE), g * g < float("inf")
    w = tl.where(sound & (learning_rate != 0), weight - learning_rate * (direction + decay * weight), weight)
    return w, tl.where(sound, m, mean), tl.where(sound, v, variance)


@jit
def _sum_squares(X: tl.tensor, OUT: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, at < size, 0.0).to(tl.float32)
    tl.store(OUT + tl.program_id(0), tl.sum(x * x))


@jit(do_not_specialize=["first", "dither"])
def _adamw(
    VALUE: tl.tensor,
    MASTER: tl.tensor,
    GRADIENT: tl.tensor,
    MEAN: tl.tensor,
    VARIANCE: tl.tensor,
    size: tl.tensor,
    first: tl.tensor,
    dither: tl.tensor,
    decay: tl.tensor,
    COMMIT: tl.tensor,
    LEARNING_RATE: tl.tensor,
    GRADIENT_SCALE: tl.tensor,
    CORRECTION1: tl.tensor,
    CORRECTION2: tl.tensor,
    KEY: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
    DITHERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    g = tl.load(GRADIENT + at, inside, 0.0).to(tl.float32) * tl.load(GRADIENT_SCALE)
    m = tl.load(MEAN + at, inside, 0.0).to(tl.float32)
    v = tl.load(VARIANCE + at, inside, 0.0).to(tl.float32)
    w = tl.load((VALUE if MASTER is None else MASTER) + at, inside, 0.0).to(tl.float32)
    w, m, v = adamw_step(w, g, m, v, decay, LEARNING_RATE, CORRECTION1, CORRECTION2, BETA1, BETA2, EPSILON)
    if MEAN.dtype.element_ty == tl.bfloat16:
        bits = random_bits(tl.load(KEY), first + at)
        m, v = round_stochastically(m, bits >> 16), round_stochastically(v, (bits * GOLDEN) >> 16)
        if VALUE.dtype.element_ty == tl.bfloat16:
            w = round_stochastically(w, bits)
    inside &= tl.load(COMMIT)
    tl.store(MEAN + at, m, inside)
    tl.store(VARIANCE + at, v, inside)
    if MASTER is not None:
        tl.store(MASTER + at, w, inside)
    if DITHERS:
        w = round_stochastically(w, dither_bits(dither + at))
    tl.store(VALUE + at, w, inside)


def sum_squares(x: Tensor, out: Tensor) -> None:
    _sum_squares[(len(out),)](x, out, len(x), SUM_SQUARES_BLOCK, num_warps=16)


def adamw(
    value: Tensor,
    master: Tensor | None,
    gradient: Tensor,
    mean: Tensor,
    variance: Tensor,
    first: int,
    decay: float,
    update: Update,
    dither: int | None = None,
) -> None:
    size = len(value)
    dithers = master is not None and dither is not None
    # The compiler fuses different products for sizes of different alignment, so bits would depend on the pieces.
    settings = {"num_warps": 8, "enable_fp_fusion": False}
    _adamw[(triton.cdiv(size, _BLOCK),)](
        value, master, gradient, mean, variance, size, first, dither or 0, decay, *update, dithers, _BLOCK, **settings
    )
