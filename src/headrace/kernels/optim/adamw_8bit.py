"""Adam's moments in 8 bits: a byte for each, and one int32 of scales for each block. No block crosses a row.

A magnitude is rounded stochastically to a level: its fp32 bits without the last 20, which leaves 3 bits of mantissa.
A block's scales hold its top level of the mean in their low half, and that of the variance in their high half. A code
counts down from the top: 127 codes and a sign for the mean, and 255 for the variance, which as a square needs twice the
range. Code 0 is zero. Since levels do not depend on the block, a change of scale adds no error.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.kernels.basic.rng import GOLDEN, random_bits, round_stochastically
from headrace.kernels.dispatch import kernel
from headrace.kernels.optim.adamw import CHUNK, Update, adamw_step

BLOCK = 256
DROPPED_BITS = 20
LAST_FINITE_LEVEL = 0x7F7
TOP_MEAN, TOP_VARIANCE = 127, 255  # codes


def count_scales(elements: int, width: int) -> int:
    """The blocks that begin within the first `elements` of rows of that `width`."""
    return elements // width * -(-width // BLOCK) + -(-(elements % width) // BLOCK) if width else 0


def _to_blocks(x: Tensor, width: int) -> Tensor:
    """A row for each block. Zeros fill the short ones."""
    size = min(width, BLOCK)
    return pad(x.view(-1, width), (0, -width % size)).view(-1, size)


def _from_blocks(x: Tensor, width: int) -> Tensor:
    return x.view(-1, count_scales(width, width) * x.shape[1])[:, :width].flatten()


def _magnitude_bits(codes: Tensor, lowest: Tensor) -> Tensor:
    return ((codes + lowest) << DROPPED_BITS) * codes.sign()


def decode(mean: Tensor, variance: Tensor, scales: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The two moments in fp32."""
    m, v, tops = _to_blocks(mean, width).int(), _to_blocks(variance, width).int(), scales[:, None]
    m = _magnitude_bits(m & TOP_MEAN, (tops & 0xFFFF) - TOP_MEAN) | (m >> 7 << 31)
    v = _magnitude_bits(v, (tops >> 16) - TOP_VARIANCE)
    return _from_blocks(m, width).view(torch.float32), _from_blocks(v, width).view(torch.float32)


def _level(x: Tensor, bits: Tensor) -> Tensor:
    """Uses the high end of `bits`, and a weight takes the low end."""
    noise = (bits >> (32 - DROPPED_BITS)) & ((1 << DROPPED_BITS) - 1)
    return ((x.abs().view(torch.int32) + noise) >> DROPPED_BITS).clamp(max=LAST_FINITE_LEVEL)


def encode(mean: Tensor, variance: Tensor, bits: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes and scales of finite moments.

    Below its block's range, a mean becomes zero and a variance takes the lowest code. Both can only shrink an update.
    """
    m = _to_blocks(_level(mean, bits), width)
    v = _to_blocks(_level(variance, bits * GOLDEN).maximum(variance.view(torch.int32).sign()), width)
    top_m, top_v = m.amax(1, keepdim=True), v.amax(1, keepdim=True)
    m = _from_blocks((m - top_m + TOP_MEAN).clamp(min=0) * m.sign(), width) | ((mean.view(torch.int32) >> 24) & 0x80)
    v = _from_blocks((v - top_v + TOP_VARIANCE).clamp(min=1) * v.sign(), width)
    return m.byte(), v.byte(), (top_m | (top_v << 16)).flatten()


@kernel
def adamw_8bit(
    value: Tensor,
    gradient: Tensor,
    mean: Tensor,
    variance: Tensor,
    scales: Tensor,
    width: int,
    first: int,
    decay: float,
    update: Update,
) -> None:
    """As `adamw`, on flat tensors of whole rows. The weight moves by the moments as they are before rounding."""
    if not update.commit or not len(value):
        return
    chunk = max(CHUNK // width, 1) * width
    for start in range(0, len(value), chunk):
        part, blocks = slice(start, start + chunk), slice(*(count_scales(x, width) for x in (start, start + chunk)))
        m, v = decode(mean[part], variance[part], scales[blocks], width)
        w, m, v = adamw_step(value[part].float(), gradient[part], m, v, decay, update)
        bits = random_bits(update.key, first + start, len(w), w.device)
        mean[part], variance[part], scales[blocks] = encode(m, v, bits, width)
        value[part] = round_stochastically(w, bits) if value.dtype == torch.bfloat16 else w
