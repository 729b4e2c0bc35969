"""Copies from the host to the device, which queue behind the current stream's work without waiting for it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

Arrays = Mapping[str, np.ndarray]


def upload(buffer: Tensor, values: np.ndarray) -> None:
    staged = torch.from_numpy(values).to(buffer.dtype)
    buffer.copy_(staged.pin_memory() if buffer.is_cuda else staged, non_blocking=True)


def joined_on(device: torch.device, arrays: Sequence[np.ndarray], dtype: torch.dtype | None = None) -> Tensor:
    """The arrays on the device, joined on their first axis. They pass through the host's memory only once."""
    parts = [torch.from_numpy(array) for array in arrays]
    sizes = [len(part) for part in parts]
    shape = (sum(sizes), *parts[0].shape[1:])
    staged = torch.empty(shape, dtype=dtype or parts[0].dtype, pin_memory=device.type == "cuda")
    for target, part in zip(staged.split(sizes), parts, strict=True):
        target.copy_(part)
    return staged.to(device, non_blocking=True)
