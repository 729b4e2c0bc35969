"""Facts about the GPU's architecture. Hopper has tile sizes of its own, and every other GPU takes the portable ones."""

import torch
from torch import Tensor

M_TILE = 128  # rows of a grouped GEMM's tile. An FP8 wgrad pads each expert's transposed rows to a multiple of it.


def is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def runs_collectives() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def suits_tma(x: Tensor) -> bool:
    """Whether Hopper's TMA can copy x: its rows must be contiguous and begin at multiples of 16 bytes."""
    *outer, last = x.stride()
    return last == 1 and x.data_ptr() % 16 == 0 and all(stride * x.element_size() % 16 == 0 for stride in outer)
