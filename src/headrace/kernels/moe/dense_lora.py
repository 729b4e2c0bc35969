"""The B of a dense matrix's adapters. Each projection that is stacked in the matrix has its own rows of it."""

import torch
from torch import Tensor

from headrace.kernels.basic.gemm import matmul_fp32, matmul_into
from headrace.kernels.selection import kernel


def block_diagonal(b: Tensor, heights: tuple[int, ...], skipped: tuple[int, ...]) -> Tensor:
    """The B of each projection, on the diagonal of one matrix. The `skipped` ones have no adapter."""
    if len(heights) == 1:
        return b
    blocks = list(b.split([height for number, height in enumerate(heights) if number not in skipped]))
    for number in skipped:
        blocks.insert(number, b.new_empty(heights[number], 0))
    return torch.block_diag(*blocks)


@kernel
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
    """Writes, or adds, each projection's dy.T @ lora_hidden to db, and returns scale * dy @ `block_diagonal`."""
    return library_b_backward(dy, b, heights, skipped, scale, lora_hidden, db, accumulate)


def library_b_backward(
    dy: Tensor,
    b: Tensor,
    heights: tuple[int, ...],
    skipped: tuple[int, ...],
    scale: float,
    lora_hidden: Tensor,
    db: Tensor,
    accumulate: bool,
) -> Tensor:
    """`dense_b_backward` in two passes over dy."""
    stacked = matmul_fp32(dy.T, lora_hidden).split(list(heights))
    projections = [projection for number, projection in enumerate(stacked) if number not in skipped]
    diagonal = torch.cat([projection.split(b.shape[1], 1)[n] for n, projection in enumerate(projections)])
    if accumulate:
        db.add_(diagonal)
    else:
        db.copy_(diagonal)
    dlora_hidden = torch.empty_like(lora_hidden)
    matmul_into(dy, block_diagonal(b, heights, skipped), dlora_hidden, accumulate=False, scale=scale)
    return dlora_hidden
