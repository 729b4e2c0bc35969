"""AdamW in one pass over flat tensors, and the sum of squares that clipping needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.dispatch import kernel
from headrace.kernels.noise import GOLDEN, random_bits, round_stochastically

SUMMED_TOGETHER = 1 << 15
_CHUNK = 1 << 18  # The reference's fp32 temporaries stay in the cache.


class Update(NamedTuple):
    """What all weights share in one update. The tensors have one element, so a captured step can vary them."""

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
    """Writes a sum to `out`, in fp32, for each run of `SUMMED_TOGETHER` elements of a flat tensor."""
    torch.stack([run.float().square().sum() for run in x.split(SUMMED_TOGETHER)], out=out)


@kernel
def adamw(
    value: Tensor,
    master: Tensor | None,
    gradient: Tensor,
    mean: Tensor,
    variance: Tensor,
    first: int,
    decay: float,
    update: Update,
) -> None:
    """Updates flat tensors in place. `first` is the logical index of their first element.

    With a master, `value` is its nearest copy. Whatever is bf16 and has no master is rounded stochastically.
    """
    if not update.commit:
        return
    for start in range(0, len(value), _CHUNK):
        part = slice(start, start + _CHUNK)
        g = gradient[part].float() * update.gradient_scale
        m = mean[part].float() * update.beta1 + g * (1 - update.beta1)
        v = variance[part].float() * update.beta2 + g * g * (1 - update.beta2)
        w = (value if master is None else master)[part].float()
        direction = m / update.correction1 / ((v / update.correction2).sqrt() + update.epsilon)
        if update.learning_rate != 0:  # Subtracting a zero could still flip the sign of a zero.
            w = w - update.learning_rate * (direction + decay * w)
        if mean.dtype == torch.bfloat16:
            bits = random_bits(update.key, first + start, len(g), g.device)
            m, v = round_stochastically(m, bits >> 16), round_stochastically(v, (bits * GOLDEN) >> 16)
            if value.dtype == torch.bfloat16:
                w = round_stochastically(w, bits)
        mean[part], variance[part], value[part] = m, v, w
        if master is not None:
            master[part] = w
