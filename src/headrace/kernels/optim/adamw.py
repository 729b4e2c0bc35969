"""AdamW in one pass over flat tensors, and the sum of squares that clipping needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.basic.rng import GOLDEN, random_bits, round_stochastically
from headrace.kernels.basic.rounding import cast
from headrace.kernels.quant.fp8 import Fp8Tensor, quantize_into
from headrace.kernels.selection import kernel

SUM_SQUARES_BLOCK = 1 << 15
CHUNK = 1 << 18  # The reference's fp32 temporaries stay in the cache.


class Update(NamedTuple):
    """The hyperparameters of one optimizer step. The tensors have one element, so a captured step can vary them."""

    commit: Tensor  # bool; false changes nothing
    learning_rate: Tensor
    gradient_scale: Tensor
    correction1: Tensor  # 1 - beta1 ** step
    correction2: Tensor  # 1 - beta2 ** step
    key: Tensor  # int32, for stochastic rounding
    beta1: float
    beta2: float
    epsilon: float


@kernel
def sum_squares(x: Tensor, out: Tensor) -> None:
    """Writes a sum to `out`, in fp32, for each run of `SUM_SQUARES_BLOCK` elements of a flat tensor, and then zeros."""
    sums = [run.float().square().sum() for run in x.split(SUM_SQUARES_BLOCK)]
    torch.stack(sums + [out.new_zeros(())] * (len(out) - len(sums)), out=out)


def adamw_step(
    weight: Tensor, gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, weight_decay: float, update: Update
) -> tuple[Tensor, Tensor, Tensor]:
    """The next weight, `exp_avg` and `exp_avg_sq`, in fp32.

    An element keeps all three if its gradient's square is not finite. That guards the early update, which cannot wait
    for the norm.
    """
    g = gradient.float() * update.gradient_scale
    square = g * g
    m = exp_avg * update.beta1 + g * (1 - update.beta1)
    v = exp_avg_sq * update.beta2 + square * (1 - update.beta2)
    direction = m / update.correction1 / ((v / update.correction2).sqrt() + update.epsilon)
    # Subtracting a zero could still flip the sign of a zero.
    w = weight - update.learning_rate * (direction + weight_decay * weight) if update.learning_rate != 0 else weight
    if square.max().isfinite():
        return w, m, v
    finite = square.isfinite()
    return w.where(finite, weight), m.where(finite, exp_avg), v.where(finite, exp_avg_sq)


@kernel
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
    fp8: Fp8Tensor | None = None,
) -> None:
    """AdamW in place, on flat tensors. `offset` is the logical index of their first element.

    With a master, `param` is its copy: dithered from `dither_offset` on, or else rounded to nearest.
    Whatever is bf16 and has no master is rounded stochastically.
    `fp8` [rows, width] gets `param` with a scale for each row. It may be a staging buffer, so it does so even if the
    update is not committed.
    """
    for start in range(0, len(param) if update.commit else 0, CHUNK):
        part = slice(start, start + CHUNK)
        w, m, v = (x[part].float() for x in (param if master is None else master, exp_avg, exp_avg_sq))
        w, m, v = adamw_step(w, gradient[part], m, v, weight_decay, update)
        if exp_avg.dtype == torch.bfloat16:
            bits = random_bits(update.key, offset + start, len(w), w.device)
            m = round_stochastically(m, bits >> 16)
            v = round_stochastically(v, (bits * GOLDEN) >> 16)
            if param.dtype == torch.bfloat16:
                w = round_stochastically(w, bits)
        if master is not None:
            master[part] = w
            w = cast(w, param.dtype, None if dither_offset is None else dither_offset + start)
        exp_avg[part] = m
        exp_avg_sq[part] = v
        param[part] = w
    if fp8 is not None:
        quantize_into(param.view(fp8.qdata.shape), fp8, exact_amax=True)
