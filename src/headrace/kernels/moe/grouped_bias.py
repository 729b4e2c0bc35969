"""The gradients due to the experts' biases, which `grouped_mm` adds. Arguments are named as there."""

from itertools import pairwise

from torch import Tensor

from headrace.kernels.selection import kernel


@kernel
def grouped_bias_grad(
    dy: Tensor, offsets: Tensor, out: Tensor, accumulate: bool, tokens: Tensor | None, topk_weights: Tensor | None
) -> None:
    """Writes, or adds, the sum of each expert's rows of dy, each times its top-k weight, to out [E, N]."""
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        rows = (dy[start:end] if tokens is None else dy[tokens[start:end]]).float()
        total = (rows if topk_weights is None else rows * topk_weights[start:end, None]).sum(0)
        out[expert] = out[expert] + total if accumulate else total


@kernel
def add_topk_weight_grad(dy: Tensor, bias: Tensor, offsets: Tensor, tokens: Tensor, dtopk_weights: Tensor) -> None:
    """Adds to `dtopk_weights` [A] each permuted row of dy [T, N] times its expert's bias."""
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        dtopk_weights[start:end] += (dy[tokens[start:end]].float() * bias[expert].float()).sum(1)
