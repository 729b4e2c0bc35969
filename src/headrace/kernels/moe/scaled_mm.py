"""Grouped GEMMs on FP8 operands, as in `grouped_mm`. A dense GEMM is that of one expert.

`offsets` comes first, since the first argument's device chooses the kernel.
"""

from itertools import pairwise

import torch
from torch import Tensor

from headrace.kernels.quant.fp8 import Fp8Tensor, transpose_matrix
from headrace.kernels.selection import kernel


def one_expert(x: Fp8Tensor) -> Tensor:
    """The offsets with which one expert takes all rows of x."""
    return torch.arange(0, len(x.qdata) + 1, len(x.qdata), dtype=torch.int32, device=x.qdata.device)


def _take(x: Fp8Tensor, tokens: Tensor | None, start: int, end: int) -> Fp8Tensor:
    return x.select(slice(start, end) if tokens is None else tokens[start:end])


def _columns(x: Fp8Tensor) -> Tensor:
    return transpose_matrix(x).dequantize() if len(x.qdata) else x.dequantize().T


@kernel
def scaled_grouped_mm(
    offsets: Tensor,
    x: Fp8Tensor,
    weight: Fp8Tensor,
    tokens: Tensor | None = None,
    lora_hidden: Tensor | None = None,
    lora_b: Tensor | None = None,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
    onto: Tensor | None = None,
) -> Tensor:
    """`grouped_mm` by the transposes of the matrices in `weight`, plus `onto` if that is given."""
    out = offsets.new_zeros(len(x.qdata if tokens is None else tokens), weight.qdata.shape[1], dtype=x.dtype)
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        total = _take(x, tokens, start, end).dequantize() @ weight.select(expert).dequantize().T
        if lora_hidden is not None and lora_b is not None:
            total += lora_hidden[start:end].float() @ lora_b[expert].float()
        if bias is not None:
            total += (1.0 if topk_weights is None else topk_weights[start:end, None]) * bias[expert].float()
        out[start:end] = total if onto is None else total + onto[start:end]
    return out


@kernel
def scaled_grouped_wgrad(
    offsets: Tensor,
    dy: Fp8Tensor,
    x: Fp8Tensor,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None = None,
    x_tokens: Tensor | None = None,
) -> None:
    """`grouped_wgrad` on FP8 operands."""
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        total = _columns(_take(dy, dy_tokens, start, end)) @ _columns(_take(x, x_tokens, start, end)).T
        out[expert] = out[expert] + total if accumulate else total


@kernel
def scaled_wgrad(out: Tensor, dy: Fp8Tensor, x: Fp8Tensor, accumulate: bool) -> None:
    """`scaled_grouped_wgrad` for one matrix, which takes all rows."""
    scaled_grouped_wgrad(one_expert(x), dy, x, out[None], accumulate)
