"""The element-wise parts of Muon, on flat tensors: Nesterov momentum before Newton-Schulz, and the update after it.

As under AdamW, an element whose gradient's square is not finite keeps its momentum and its value. It adds a zero to
its matrix, which leaves the other elements finite.
"""

import torch
from torch import Tensor

from headrace.kernels.basic.rng import random_bits, round_stochastically
from headrace.kernels.basic.rounding import cast
from headrace.kernels.optim.adamw import CHUNK, Update
from headrace.kernels.optim.adamw_8bit import chunks_of_rows, dequantize_exp_avg, quantize_exp_avg
from headrace.kernels.selection import kernel

MOMENTUM = 0.95


def _nesterov_step(gradient: Tensor, exp_avg: Tensor, update: Update) -> tuple[Tensor, Tensor]:
    """The next `exp_avg` and the direction, in fp32."""
    g = gradient.float() * update.gradient_scale
    finite = (g * g).isfinite()
    m = exp_avg * MOMENTUM + g * (1 - MOMENTUM)
    direction = m * MOMENTUM + g * (1 - MOMENTUM)
    return m.where(finite, exp_avg), direction.where(finite, 0)


@kernel
def nesterov(gradient: Tensor, exp_avg: Tensor, direction: Tensor, offset: int, update: Update) -> None:
    """Moves the momentum `exp_avg` in place, and writes its `direction`, which is undefined without a commit.

    `offset` is the logical index of the first element. A momentum in bf16 is rounded stochastically.
    """
    if not update.commit:
        return
    for start in range(0, len(gradient), CHUNK):
        part = slice(start, start + CHUNK)
        m, direction[part] = _nesterov_step(gradient[part], exp_avg[part].float(), update)
        if exp_avg.dtype == torch.bfloat16:
            m = round_stochastically(m, random_bits(update.key, offset + start, len(m), m.device) >> 16)
        exp_avg[part] = m


@kernel
def nesterov_8bit(
    gradient: Tensor, exp_avg: Tensor, scales: Tensor, width: int, direction: Tensor, offset: int, update: Update
) -> None:
    """`nesterov` on an 8-bit momentum, in whole rows. The direction is that of the unrounded momentum."""
    if not update.commit:
        return
    for part, blocks in chunks_of_rows(len(gradient), width):
        m = dequantize_exp_avg(exp_avg[part], scales[blocks], width)
        m, direction[part] = _nesterov_step(gradient[part], m, update)
        bits = random_bits(update.key, offset + part.start, len(m), m.device)
        exp_avg[part], scales[blocks] = quantize_exp_avg(m, bits, width)


@kernel
def descend(
    param: Tensor,
    master: Tensor | None,
    gradient: Tensor,
    direction: Tensor,
    offset: int,
    weight_decay: float,
    update: Update,
    dither_offset: int | None = None,
) -> None:
    """Moves the weight against the orthogonalised `direction`, with decoupled decay. It rounds as `adamw` does."""
    if not update.commit:
        return
    for start in range(0, len(param), CHUNK):
        part = slice(start, start + CHUNK)
        w = (param if master is None else master)[part].float()
        g = gradient[part].float() * update.gradient_scale
        moves = (g * g).isfinite() & (update.learning_rate != 0)
        w = (w - update.learning_rate * (direction[part].float() + weight_decay * w)).where(moves, w)
        if master is not None:
            master[part] = w
            w = cast(w, param.dtype, None if dither_offset is None else dither_offset + start)
        elif param.dtype == torch.bfloat16:
            w = round_stochastically(w, random_bits(update.key, offset + start, len(w), w.device))
        param[part] = w
