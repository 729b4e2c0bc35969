"""The products of `grouped.py` on 8-bit operands. A dense product is that of one expert.

`offsets` comes first, since the first argument's device chooses the kernel.
"""

from itertools import pairwise

import torch
from torch import Tensor

from headrace.kernels.dispatch import kernel
from headrace.kernels.scaled import Scaled, transpose_matrix

BAND = 128  # A GPU pads each expert's transposed slots to a multiple of it.


def one_expert(x: Scaled) -> Tensor:
    """The offsets with which it takes all rows."""
    return torch.arange(0, len(x.codes) + 1, len(x.codes), dtype=torch.int32, device=x.codes.device)


def _take(x: Scaled, tokens: Tensor | None, start: int, end: int) -> Scaled:
    return x.pick(slice(start, end) if tokens is None else tokens[start:end])


def _columns(x: Scaled) -> Tensor:
    return transpose_matrix(x).expanded() if len(x.codes) else x.expanded().T


@kernel
def scaled_product(
    offsets: Tensor,
    x: Scaled,
    weight: Scaled,
    tokens: Tensor | None = None,
    low: Tensor | None = None,
    lift: Tensor | None = None,
    bias: Tensor | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    """`grouped_product` by the transposes of the matrices in `weight`."""
    out = offsets.new_zeros(len(x.codes if tokens is None else tokens), weight.codes.shape[1], dtype=x.dtype)
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        total = _take(x, tokens, start, end).expanded() @ weight.pick(expert).expanded().T
        if low is not None and lift is not None:
            total += low[start:end].float() @ lift[expert].float()
        if bias is not None:
            total += (1.0 if gates is None else gates[start:end, None]) * bias[expert].float()
        out[start:end] = total
    return out


@kernel
def scaled_gradient(
    offsets: Tensor,
    dy: Scaled,
    x: Scaled,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None = None,
    x_tokens: Tensor | None = None,
) -> None:
    """As `grouped_gradient`."""
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        total = _columns(_take(dy, dy_tokens, start, end)) @ _columns(_take(x, x_tokens, start, end)).T
        out[expert] = out[expert] + total if accumulate else total


@kernel
def scaled_dense_gradient(out: Tensor, dy: Scaled, x: Scaled, accumulate: bool) -> None:
    """`scaled_gradient` for one matrix, which takes all rows."""
    scaled_gradient(one_expert(x), dy, x, out[None], accumulate)
