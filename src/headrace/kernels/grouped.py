"""Matrix products over stacked experts. Expert e owns the slots from offsets[e] up to offsets[e + 1]."""

from itertools import pairwise

from torch import Tensor

from headrace.kernels.dense import accumulate_product
from headrace.kernels.dispatch import kernel


def _take(x: Tensor, tokens: Tensor | None, start: int, end: int) -> Tensor:
    return x[start:end] if tokens is None else x[tokens[start:end]]


@kernel
def grouped_product(x: Tensor, weight: Tensor, offsets: Tensor, tokens: Tensor | None = None) -> Tensor:
    """Each slot's row of x times its expert's matrix in weight [E, M, N], which may be a transposed view.

    x is [A, M], or [T, M] with `tokens` [A] to pick each slot's row. Slots past the last offset are undefined.
    """
    out = x.new_zeros(len(x if tokens is None else tokens), weight.shape[2])
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        out[start:end] = _take(x, tokens, start, end) @ weight[expert]
    return out


@kernel
def grouped_gradient(
    dy: Tensor,
    x: Tensor,
    offsets: Tensor,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None = None,
    x_tokens: Tensor | None = None,
) -> None:
    """Writes, or adds, each expert's dy.T @ x to out [E, N, M]. Either operand may be picked by tokens."""
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        accumulate_product(_take(dy, dy_tokens, start, end).T, _take(x, x_tokens, start, end), out[expert], accumulate)
