"""`dense_b_backward` in one pass over dy, by the experts' kernel: a dense matrix is one expert."""

import torch
from torch import Tensor

from headrace.kernels.moe.dense_lora import library_b_backward
from headrace.kernels.moe.lora_backward_triton import lora_b_backward, takes_one_pass


def dense_b_backward(
    dy: Tensor,
    b: Tensor,
    heights: tuple[int, ...],
    skipped: tuple[int, ...],
    scale: float,
    lora_hidden: Tensor,
    db: Tensor,
    accumulate: bool,
) -> Tensor:
    if skipped or not (dy.numel() and dy.is_contiguous() and takes_one_pass(b, heights)):
        return library_b_backward(dy, b, heights, skipped, scale, lora_hidden, db, accumulate)
    offsets = torch.arange(0, len(dy) + 1, len(dy), dtype=torch.int32, device=dy.device)
    return lora_b_backward(dy, b[None], offsets, None, scale, lora_hidden, db[None], accumulate, heights)
