"""What the row-wise kernels share: launch sizes, and the sum of their partial weight gradients."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.fused.jit import jit

_MOST_PARTIAL_SUMS = 1024


def warps_for(elements: int) -> int:
    """Enough warps that a thread holds about 16 of a tile's elements."""
    return min(max(elements // 512, 1), 16)


def split_rows(rows: int) -> tuple[int, int]:
    """Programs, and rows for each, in a kernel that leaves one partial weight gradient per program."""
    each = max(triton.cdiv(rows, _MOST_PARTIAL_SUMS), 2)
    return triton.cdiv(rows, each), each


@jit
def _sum_rows(
    X: tl.tensor, OUT: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, column = tl.arange(0, ROWS)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(X + row * WIDTH + column[None, :], (row < rows) & (column < WIDTH), 0.0)
    tl.store(OUT + column, tl.sum(x, 0), column < WIDTH)


def sum_partials(x: Tensor) -> Tensor:
    """`x.sum(0)`, for which torch starts too few blocks at this shape."""
    rows, width = x.shape
    out = x.new_empty(width)
    _sum_rows[(triton.cdiv(width, 8),)](x, out, rows, width, triton.next_power_of_2(rows), 8, num_warps=8)
    return out
