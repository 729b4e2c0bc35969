"""Counter-based random numbers, each a hash of a key and an element's index, and stochastic rounding with them.

They hold no state, and are the same on every device and under any split of a tensor.
"""

import hashlib
import math

import torch
from torch import Tensor

# Odd multipliers, as signed 32-bit integers: the two of Chris Wellons's lowbias32 hash, and the golden ratio.
MIX_A = 0x7FEB352D
MIX_B = 0x846CA68B - 2**32
GOLDEN = 0x9E3779B9 - 2**32


def make_key(*parts: object) -> int:
    """A signed 32-bit key for one series of numbers."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little", signed=True)


def hash32(x: Tensor) -> Tensor:
    """Scrambles int32 values. The masks turn torch's arithmetic shifts into logical ones."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_A
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MIX_B
    return x ^ ((x >> 16) & 0xFFFF)


def random_bits(key: Tensor | int, first: int, count: int, device: torch.device) -> Tensor:
    """32 bits for each of the elements from `first` on."""
    index = torch.arange(first, first + count, device=device)
    return hash32((index.int() + (index >> 32).int() * GOLDEN) ^ key)


def uniform(key: int, first: int, count: int, device: torch.device) -> Tensor:
    """Values strictly between 0 and 1 for the elements from `first` on."""
    return ((random_bits(key, first, count, device) & 0x7FFFFF) + 0.5) / 2**23


def normal(key: int, first: int, count: int, device: torch.device) -> Tensor:
    """Standard normal values for the elements from `first` on, by the Box-Muller transform."""
    radius, angle = (uniform(make_key(key, part), first, count, device) for part in range(2))
    return (-2 * radius.log()).sqrt() * (2 * math.pi * angle).cos()


def round_stochastically(x: Tensor, bits: Tensor) -> Tensor:
    """Rounds fp32 to bf16, away from zero with the probability that makes it unbiased. Uses the low 16 of `bits`."""
    rounded = ((x.view(torch.int32) + (bits & 0xFFFF)) & -0x10000).view(torch.float32)
    return x.where(x.isnan(), rounded).bfloat16()  # The carry would turn a GPU's NaN, whose bits are all set, into 0.


def token_noise(key: Tensor, indices: Tensor) -> Tensor:
    """Seeds [2, *indices.shape] for `dropout_mask`: a factor and an offset for each int32 token index of a step."""
    factor = hash32(hash32(indices) ^ key)
    return torch.stack([factor | 1, hash32(factor + GOLDEN)])


def dropout_mask(noise: Tensor, key: int, width: int, p: float) -> Tensor:
    """A dropout mask [T, width], in which an element is set with probability p. `noise` is [2, T, 1].

    Tokens and columns are hashed apart, and one multiply-add joins them. That leaves any two elements independent, for
    a tenth of the traffic that `hash32` would take on the whole matrix.
    """
    columns = random_bits(key, 0, width, noise.device)
    return torch.addcmul(noise[1], noise[0], columns) < min(round(p * 2**32), 2**32 - 1) - 2**31
