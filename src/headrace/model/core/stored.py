"""Weights in the format in which they are stored: all of a sampler's, and in training some experts of 4 bits."""

from collections.abc import Mapping

import torch
from torch import Tensor

from headrace.kernels.moe.gemv import Stack
from headrace.model.core.stage import Weights
from headrace.model.core.weight import Weight


def stored_entries(role: str, weight: Weight, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A weight's entries in the `Weights` of a stage, from its flat tensors by kind, which may end in padding.

    They are views, except that of a centred norm: that is a copy, and has to be made again after an update.
    """
    if weight.quant:
        return {f"{role} {kind}": tensors[kind][: weight.quant.count(kind, weight.size)] for kind in weight.quant.qdata}
    value = tensors["value"][: weight.size].view(weight.shape)
    return {role: value.float() + 1 if weight.centred else value}


def stored_stack(weight: Weight, weights: Weights, experts: int) -> Stack:
    """The weight as a stack of so many matrices."""
    quant = weight.quant
    if quant is None:
        return Stack(weights[weight.role].view(experts, -1, weight.shape[-1]), transposed=weight.transposed)
    codes, scales, *factors = (
        weights[f"{weight.role} {kind}"].view(experts, -1, row_bytes) for kind, row_bytes in quant.qdata.items()
    )
    return Stack(codes, scales, factors[0] if factors else None, quant.format, weight.transposed != quant.transposed)


def dequantized(weight: Weight, weights: Weights, dtype: torch.dtype) -> Tensor:
    """A dense matrix without its adapter, for a product that is no linear layer. It is a copy if it is quantised."""
    return stored_stack(weight, weights, 1).matrix(0, dtype)
