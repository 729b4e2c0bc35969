"""The sum that undoes the routing's permutation."""

import torch
from torch import Tensor

from headrace.kernels.selection import kernel


@kernel
def combine(x: Tensor, permuted_index: Tensor, base: Tensor | None = None) -> Tensor:
    """Unpermutes: sums each token's rows of x [A, H] onto base [T, H]. It gathers, so the order of the sum is fixed."""
    total = x.new_zeros(len(permuted_index), x.shape[1], dtype=torch.float32) if base is None else base.float()
    for column in permuted_index.unbind(1):
        total = total + x[column].where(column[:, None] >= 0, 0)
    return total.to(x.dtype)
