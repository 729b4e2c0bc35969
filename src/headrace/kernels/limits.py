"""A clamp for the references. Exactly on a limit a gradient passes, as in the twins; torch's releases differ there."""

import torch
from torch import Tensor


def clamp(x: Tensor, low: float | None, high: float) -> Tensor:
    clamped = x.clamp(low, high)
    return torch.where(x == clamped, x, clamped)
