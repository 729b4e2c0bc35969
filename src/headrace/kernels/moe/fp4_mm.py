"""Grouped GEMMs on NVFP4 or MXFP4 experts as they are stored, for training on few tokens an expert."""

from itertools import pairwise

import torch
from torch import Tensor

from headrace.kernels.moe.gemv import Stack
from headrace.kernels.moe.grouped_mm import grouped_mm
from headrace.kernels.selection import kernel


@kernel
def fp4_grouped_mm(
    x: Tensor,
    stack: Stack,
    backward: bool,
    offsets: Tensor,
    tokens: Tensor | None = None,
    lora_hidden: Tensor | None = None,
    lora_b: Tensor | None = None,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> Tensor:
    """`grouped_mm` by the transposes of the stack's matrices, or in `backward` by those themselves."""
    out = x.new_zeros(len(x if tokens is None else tokens), stack.width if backward else stack.outputs)
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if start == end:
            continue
        rows = slice(start, end)
        own = slice(expert, expert + 1)
        matrix = stack.matrix(expert, x.dtype)[None]
        parts = ((lora_hidden, rows), (lora_b, own), (bias, own), (topk_weights, rows))
        out[rows] = grouped_mm(
            x[rows] if tokens is None else x[tokens[rows]],
            matrix if backward else matrix.mT,
            torch.tensor([0, end - start]),
            None,
            *(None if tensor is None else tensor[part] for tensor, part in parts),
        )
    return out
