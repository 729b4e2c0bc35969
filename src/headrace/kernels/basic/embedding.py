"""An embedding's lookup in a table that may be in host memory, and a lookup's gradient, added in place."""

import torch
from torch import Tensor

from headrace.kernels.selection import kernel


@kernel
def gather_rows(rows: Tensor, table: Tensor) -> Tensor:
    """The `rows` [T] of table [V, H]. A GPU also reads a table in pinned host memory, and then only these travel."""
    return table.index_select(0, rows)


@kernel
def embedding_backward(dy: Tensor, tokens: Tensor, out: Tensor, scale: float) -> None:
    """Adds scale * dy [T, H] to the rows `tokens` [T] of out [V, H], rounding each once. Token -1 adds nothing."""
    used = tokens >= 0
    rows, index = tokens[used].unique(return_inverse=True)
    sums = dy.new_zeros(len(rows), dy.shape[1], dtype=torch.float32).index_add_(0, index, dy[used].float())
    out[rows] = (out[rows] + sums * scale).to(out.dtype)
