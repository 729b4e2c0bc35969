"""Dithered casts to 16 bits: stochastic rounding whose noise is fixed for each element of a weight.

A published weight lies on bf16's grid, so rounding to nearest would undo every update below half a unit in the last
place. Here an element rounds away from zero once it has passed a threshold of its own, drawn uniformly between its two
neighbours. That is unbiased, leaves values on the grid as they are, and gives the same bits under any split.
"""

import math

import torch
from torch import Tensor

from headrace.kernels.basic.rng import hash32, make_key, round_stochastically
from headrace.kernels.selection import kernel

CHUNK = 1 << 17  # elements whose temporaries stay in a CPU's cache
_EXPONENT_BITS = 0x7F800000
_MIN_CLUSTERING = 5  # times sqrt(n), which is about what n evenly spread phases sum to


def dither_offset(fingerprint: str | None, weight: str) -> int:
    """The index of a weight's first element in the one sequence of thresholds.

    It depends on the base model's fingerprint, so that a chain of runs does not move the same elements each time.
    """
    return 2**33 + make_key("dither", fingerprint, weight)  # Always an int64, so Triton compiles one variant.


def dither_bits(offset: int, index: Tensor) -> Tensor:
    """The random bits at the int32 `index`, counted from `offset`. The sequence repeats after 2 ** 32."""
    return hash32(index + ((offset + 2**31) % 2**32 - 2**31))


def is_downcast(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether that cast is to 16 bits, and rounds."""
    return target in (torch.bfloat16, torch.float16) and source != target


def grid_spacing(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between the two values of `dtype` around each fp32 element."""
    limits = torch.finfo(dtype)
    binade = (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return binade.clamp(min=limits.tiny) * limits.eps


def grid_phases(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The phase of each fp32 element between its two neighbours in `dtype`, as a complex number on the unit circle."""
    angle = (x.abs() / grid_spacing(x, dtype)).frac() * (2 * math.pi)
    return torch.complex(angle.cos(), angle.sin())


def phases_cluster(total: Tensor, count: Tensor) -> Tensor:
    """Rayleigh's test on the sum of `count` phases. Only if they cluster does rounding to nearest have a bias."""
    return total.abs() > _MIN_CLUSTERING * count.sqrt()


def round_with_bits(x: Tensor, bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Stochastic rounding from fp32 to bf16, fp16 or FP8, by the low 16 of `bits`."""
    if dtype == torch.bfloat16:
        return round_stochastically(x, bits)
    spacing = grid_spacing(x, dtype)
    steps = x.abs() / spacing
    lower = steps.floor()
    rounds_up = steps - lower >= 1 - (bits & 0xFFFF) / 0x10000
    rounded = ((lower + rounds_up) * spacing).copysign(x)
    return rounded.where(x.abs() <= torch.finfo(dtype).max, x).to(dtype)


@kernel
def dither(values: Tensor, out: Tensor, offset: int) -> None:
    """Rounds flat `values` into `out`. `offset` is their weight's `dither_offset` plus their start in it."""
    for start in range(0, len(values), CHUNK):
        chunk = values[start : start + CHUNK].float()
        index = torch.arange(len(chunk), dtype=torch.int32, device=chunk.device)
        out[start : start + CHUNK] = round_with_bits(chunk, dither_bits(offset + start, index), out.dtype)


def cast(values: Tensor, dtype: torch.dtype, offset: int | None) -> Tensor:
    """`values.to(dtype)`, dithered where that is a downcast. Without `offset` it rounds to nearest."""
    if offset is None or not is_downcast(values.dtype, dtype):
        return values.to(dtype)
    out = torch.empty(values.shape, dtype=dtype, device=values.device)
    dither(values.contiguous().view(-1), out.view(-1), offset)
    return out
