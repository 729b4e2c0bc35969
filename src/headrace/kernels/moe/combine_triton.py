"""The sum of each token's permuted rows in Triton. A program takes up to 1,024 columns of one token."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit


@jit
def _combine(
    X: tl.tensor,
    PERMUTED_INDEX: tl.tensor,
    BASE: tl.tensor,
    OUT: tl.tensor,
    K: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if BASE is not None:
        total = tl.load(BASE + token * H + column, column < H, 0.0).to(tl.float32)
    for k in tl.static_range(K):
        perm_row = tl.load(PERMUTED_INDEX + token * K + k).to(tl.int64)
        total += tl.load(X + perm_row * H + column, (column < H) & (perm_row >= 0), 0.0).to(tl.float32)
    tl.store(OUT + token * H + column, total, column < H)


def combine(x: Tensor, permuted_index: Tensor, base: Tensor | None = None) -> Tensor:
    size, top_k = permuted_index.shape
    width = x.shape[1]
    out = x.new_empty(size, width)
    _combine[(size, triton.cdiv(width, 1024))](x, permuted_index, base, out, top_k, width, 1024)
    return out
