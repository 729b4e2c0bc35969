"""What Hopper's grouped GEMMs support, for callers that must not import them on another GPU."""

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.kernels import arch

# One program for each multiprocessor is fastest, but takes twice as long whenever NCCL holds a few of them.
TILES_BESIDE_NCCL = 12


def supports(dtype: torch.dtype, stack: Tensor) -> bool:
    """Whether these kernels support the dtype and the stack of weights or gradients. Rows must be 16-byte aligned."""
    whole_vectors = all(size % max(8, 16 // stack.itemsize) == 0 for size in stack.shape[1:])
    return dtype == torch.bfloat16 and arch.is_hopper(stack.device) and whole_vectors and stack.numel() > 0


def padded_lora(lora_hidden: Tensor, lora_b: Tensor) -> tuple[Tensor, Tensor]:
    """LoRA's operands [A, r] and [E, r, N], with zeros up to a rank whose rows fill 16 bytes, as the TMA needs."""
    missing = -lora_hidden.shape[1] % 8
    return (pad(lora_hidden, (0, missing)), pad(lora_b, (0, 0, 0, missing))) if missing else (lora_hidden, lora_b)


def load(name: str) -> Any:
    """One of this folder's modules. Gluon is experimental, so only Hopper imports them."""
    return importlib.import_module(f"{__package__}.{name}")
