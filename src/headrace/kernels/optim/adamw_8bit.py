"""8-bit AdamW: a byte for each of the two moments, and one int32 of scales for each block. No block crosses a row.

A magnitude is rounded stochastically to a level: its fp32 bits without the last 20, which leaves 3 bits of mantissa.
A block's scales hold its top level of `exp_avg` in their low half, and that of `exp_avg_sq` in their high half. A code
counts down from the top: 127 codes and a sign for `exp_avg`, and 255 for `exp_avg_sq`, which as a square needs twice
the range. Code 0 is zero. Since levels do not depend on the block, a change of scale adds no error.

Muon holds `exp_avg` alone, in the same way.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.kernels.basic.rng import GOLDEN, random_bits, round_stochastically
from headrace.kernels.optim.adamw import CHUNK, Update, adamw_step
from headrace.kernels.selection import kernel

BLOCK = 256
DROPPED_BITS = 20
LAST_FINITE_LEVEL = 0x7F7
# codes
TOP_EXP_AVG = 127
TOP_EXP_AVG_SQ = 255


def count_scales(elements: int, width: int) -> int:
    """The number of blocks that begin within the first `elements` of rows of that `width`."""
    return elements // width * -(-width // BLOCK) + -(-(elements % width) // BLOCK) if width else 0


def chunks_of_rows(elements: int, width: int) -> Iterator[tuple[slice, slice]]:
    """The elements and the blocks of each chunk of whole rows that a reference takes at a time."""
    chunk = max(CHUNK // width, 1) * width
    for start in range(0, elements, chunk):
        yield slice(start, start + chunk), slice(count_scales(start, width), count_scales(start + chunk, width))


def _to_blocks(x: Tensor, width: int) -> Tensor:
    """x with a row for each block. Zeros fill the short ones."""
    size = min(width, BLOCK)
    return pad(x.view(-1, width), (0, -width % size)).view(-1, size)


def _from_blocks(x: Tensor, width: int) -> Tensor:
    return x.view(-1, count_scales(width, width) * x.shape[1])[:, :width].flatten()


def _magnitude_bits(codes: Tensor, lowest: Tensor) -> Tensor:
    return ((codes + lowest) << DROPPED_BITS) * codes.sign()


def dequantize_exp_avg(exp_avg: Tensor, scales: Tensor, width: int) -> Tensor:
    m = _to_blocks(exp_avg, width).int()
    m = _magnitude_bits(m & TOP_EXP_AVG, (scales[:, None] & 0xFFFF) - TOP_EXP_AVG) | (m >> 7 << 31)
    return _from_blocks(m, width).view(torch.float32)


def dequantize_moments(exp_avg: Tensor, exp_avg_sq: Tensor, scales: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The two moments in fp32."""
    v = _magnitude_bits(_to_blocks(exp_avg_sq, width).int(), (scales[:, None] >> 16) - TOP_EXP_AVG_SQ)
    return dequantize_exp_avg(exp_avg, scales, width), _from_blocks(v, width).view(torch.float32)


def _level(x: Tensor, bits: Tensor) -> Tensor:
    """The level of x, rounded stochastically by the high end of `bits`. A weight takes the low end."""
    noise = (bits >> (32 - DROPPED_BITS)) & ((1 << DROPPED_BITS) - 1)
    return ((x.abs().view(torch.int32) + noise) >> DROPPED_BITS).clamp(max=LAST_FINITE_LEVEL)


def quantize_exp_avg(exp_avg: Tensor, bits: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The codes of a finite `exp_avg`, and each block's top level."""
    m = _to_blocks(_level(exp_avg, bits), width)
    top = m.amax(1, keepdim=True)
    signs = (exp_avg.view(torch.int32) >> 24) & 0x80
    return (_from_blocks((m - top + TOP_EXP_AVG).clamp(min=0) * m.sign(), width) | signs).byte(), top.flatten()


def quantize_moments(exp_avg: Tensor, exp_avg_sq: Tensor, bits: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes and scales of finite moments.

    Below its block's range, `exp_avg` becomes zero and `exp_avg_sq` the lowest code. Both can only shrink an update.
    """
    m, top_m = quantize_exp_avg(exp_avg, bits, width)
    v = _to_blocks(_level(exp_avg_sq, bits * GOLDEN).maximum(exp_avg_sq.view(torch.int32).sign()), width)
    top_v = v.amax(1, keepdim=True)
    v = _from_blocks((v - top_v + TOP_EXP_AVG_SQ).clamp(min=1) * v.sign(), width)
    return m, v.byte(), top_m | (top_v.flatten() << 16)


@kernel
def adamw_8bit(
    param: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    scales: Tensor,
    width: int,
    offset: int,
    weight_decay: float,
    update: Update,
) -> None:
    """`adamw` on 8-bit moments, in flat tensors of whole rows. The weight moves by the unrounded moments."""
    if not update.commit or not len(param):
        return
    for part, blocks in chunks_of_rows(len(param), width):
        m, v = dequantize_moments(exp_avg[part], exp_avg_sq[part], scales[blocks], width)
        w, m, v = adamw_step(param[part].float(), gradient[part], m, v, weight_decay, update)
        bits = random_bits(update.key, offset + part.start, len(w), w.device)
        exp_avg[part], exp_avg_sq[part], scales[blocks] = quantize_moments(m, v, bits, width)
        param[part] = round_stochastically(w, bits) if param.dtype == torch.bfloat16 else w
