"""What Hopper's grouped GEMMs support, for callers that must not import them on another GPU."""

import importlib
from typing import Any

import torch
from torch import Tensor

from headrace.kernels import arch


def supports(dtype: torch.dtype, stack: Tensor) -> bool:
    """Whether these kernels support the dtype and the stack of weights or gradients. Rows must be 16-byte aligned."""
    whole_vectors = all(size % max(8, 16 // stack.itemsize) == 0 for size in stack.shape[1:])
    return dtype == torch.bfloat16 and arch.is_hopper(stack.device) and whole_vectors and stack.numel() > 0


def load(name: str) -> Any:
    """One of this folder's modules. Gluon is experimental, so only Hopper imports them."""
    return importlib.import_module(f"{__package__}.{name}")
