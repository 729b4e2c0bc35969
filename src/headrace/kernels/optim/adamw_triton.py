"""AdamW with clipping and stochastic rounding: each element is read once and written once."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic.rounding_triton import GOLDEN, dither_bits, random_bits, round_stochastically
from headrace.kernels.common_triton import jit
from headrace.kernels.optim.adamw import SUM_SQUARES_BLOCK, Update

_BLOCK = 2048


@jit
def adamw_step(
    weight: tl.tensor,
    g: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    weight_decay: tl.tensor,
    LEARNING_RATE: tl.tensor,
    CORRECTION1: tl.tensor,
    CORRECTION2: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The next weight and moments. It selects what an element keeps, since a varying mask prevents vector stores."""
    m = exp_avg * BETA1 + g * (1 - BETA1)
    v = exp_avg_sq * BETA2 + g * g * (1 - BETA2)
    direction = m * (1 / tl.load(CORRECTION1)) / (tl.sqrt(v * (1 / tl.load(CORRECTION2))) + EPSILON)
    learning_rate = tl.load(LEARNING_RATE)
    finite = g * g < float("inf")
    w = tl.where(finite & (learning_rate != 0), weight - learning_rate * (direction + weight_decay * weight), weight)
    return w, tl.where(finite, m, exp_avg), tl.where(finite, v, exp_avg_sq)


@jit
def _sum_squares(X: tl.tensor, OUT: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + offs, offs < size, 0.0).to(tl.float32)
    tl.store(OUT + tl.program_id(0), tl.sum(x * x))


@jit(do_not_specialize=["offset", "dither_offset"])
def _adamw(
    PARAM: tl.tensor,
    MASTER: tl.tensor,
    GRADIENT: tl.tensor,
    EXP_AVG: tl.tensor,
    EXP_AVG_SQ: tl.tensor,
    size: tl.tensor,
    offset: tl.tensor,
    dither_offset: tl.tensor,
    weight_decay: tl.tensor,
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
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < size
    g = tl.load(GRADIENT + offs, mask, 0.0).to(tl.float32) * tl.load(GRADIENT_SCALE)
    m = tl.load(EXP_AVG + offs, mask, 0.0).to(tl.float32)
    v = tl.load(EXP_AVG_SQ + offs, mask, 0.0).to(tl.float32)
    w = tl.load((PARAM if MASTER is None else MASTER) + offs, mask, 0.0).to(tl.float32)
    w, m, v = adamw_step(w, g, m, v, weight_decay, LEARNING_RATE, CORRECTION1, CORRECTION2, BETA1, BETA2, EPSILON)
    if EXP_AVG.dtype.element_ty == tl.bfloat16:
        bits = random_bits(tl.load(KEY), offset + offs)
        m = round_stochastically(m, bits >> 16)
        v = round_stochastically(v, (bits * GOLDEN) >> 16)
        if PARAM.dtype.element_ty == tl.bfloat16:
            w = round_stochastically(w, bits)
    mask &= tl.load(COMMIT)
    tl.store(EXP_AVG + offs, m, mask)
    tl.store(EXP_AVG_SQ + offs, v, mask)
    if MASTER is not None:
        tl.store(MASTER + offs, w, mask)
    if DITHERS:
        w = round_stochastically(w, dither_bits(dither_offset + offs))
    tl.store(PARAM + offs, w, mask)


def sum_squares(x: Tensor, out: Tensor) -> None:
    _sum_squares[(len(out),)](x, out, len(x), SUM_SQUARES_BLOCK, num_warps=16)


def adamw(
    param: Tensor,
    master: Tensor | None,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    offset: int,
    weight_decay: float,
    update: Update,
    dither_offset: int | None = None,
) -> None:
    size = len(param)
    dithers = master is not None and dither_offset is not None
    # The compiler fuses different products for sizes of different alignment, so bits would depend on the pieces.
    settings = {"num_warps": 8, "enable_fp_fusion": False}
    _adamw[(triton.cdiv(size, _BLOCK),)](
        param,
        master,
        gradient,
        exp_avg,
        exp_avg_sq,
        size,
        offset,
        dither_offset or 0,
        weight_decay,
        *update,
        dithers,
        _BLOCK,
        **settings,
    )
