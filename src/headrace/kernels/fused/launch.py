"""Launch arithmetic that the row-wise kernels share."""

import triton

_MOST_PARTIAL_SUMS = 1024


def warps_for(elements: int) -> int:
    """Enough warps that a thread holds about 16 of a tile's elements."""
    return min(max(elements // 512, 1), 16)


def split_rows(rows: int) -> tuple[int, int]:
    """Programs, and rows for each, in a kernel that leaves one partial weight gradient per program."""
    each = max(triton.cdiv(rows, _MOST_PARTIAL_SUMS), 2)
    return triton.cdiv(rows, each), each
