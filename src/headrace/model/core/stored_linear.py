"""A sampler's linear layers, which multiply weights as they are stored, with their bias and their unmerged adapter."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from headrace.kernels.moe.gemv import LowRank, gemv
from headrace.model.core.stage import Weights
from headrace.model.core.stored import stored_stack
from headrace.model.core.weight import Weight

# Up to so many tokens for each matrix, an unquantised weight takes the decode GEMM. Training's serve more.
_FEW_DENSE_TOKENS = 128
_FEW_EXPERT_TOKENS = 32


def takes_gemv(weight: Weight, rows: int) -> bool:
    """True if a sampler multiplies so many rows by the weight in a decode GEMM. It does with any quantised weight."""
    if weight.quant:
        return True
    if not weight.size:
        return False
    if weight.kind == "experts":
        return rows <= _FEW_EXPERT_TOKENS * weight.shape[0]
    return weight.adapter is not None and rows <= _FEW_DENSE_TOKENS  # Without an adapter, it is one call of cuBLAS.


def _low_rank(weight: Weight, weights: Weights) -> LowRank | None:
    adapter = weight.adapter
    if adapter is None:
        return None
    a, b = (weights[factor.role].view(-1, *factor.shape[-2:]) for factor in (adapter.a, adapter.b))
    spans = pairwise(accumulate(weight.sides[0], initial=0))
    adapted = tuple(span for number, span in enumerate(spans) if number not in adapter.skipped)
    return LowRank(a, b, adapted, adapter.scale)


def _block_diagonal(weight: Weight, weights: Weights, x: Tensor) -> Tensor:
    """The product with a block-diagonal matrix, in which each group is an expert that takes every token."""
    groups = weight.groups
    offsets = torch.arange(0, groups * len(x) + 1, len(x), dtype=torch.int32, device=x.device)
    y = gemv(torch.cat(x.chunk(groups, 1)), stored_stack(weight, weights, groups), offsets)
    return torch.cat(y.chunk(groups), 1)


def stored_linear(weight: Weight, weights: Weights, x: Tensor, onto: Tensor | None, scale: float) -> Tensor:
    """`linear`, as a decode GEMM."""
    bias = weights.get(f"{weight.role}_bias")
    if weight.groups > 1 or not weight.size:
        y = _block_diagonal(weight, weights, x) if weight.size else x.new_zeros(len(x), weight.shape[0])
        if bias is not None:
            y.add_(bias)
        return y if onto is None else torch.add(onto, y, alpha=scale, out=y)
    return gemv(
        x,
        stored_stack(weight, weights, 1),
        lora=_low_rank(weight, weights),
        bias=None if bias is None else bias[None],
        scale=1.0 if onto is None else scale,
        onto=onto,
    )


def stored_grouped_linear(
    weight: Weight, weights: Weights, x: Tensor, offsets: Tensor, tokens: Tensor | None, topk_weights: Tensor | None
) -> Tensor:
    """`grouped_linear`, as a decode GEMM."""
    lora = _low_rank(weight, weights)
    bias = weights.get(f"{weight.role}_bias")
    return gemv(x, stored_stack(weight, weights, weight.shape[0]), offsets, tokens, lora, bias, topk_weights)
