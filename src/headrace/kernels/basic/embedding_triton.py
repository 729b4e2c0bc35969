"""Embeddings in Triton. For the gradient, tokens are sorted, and the first program of a run of equal ones sums it."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit

_ROWS = 8
_COLUMNS = 512
_GATHERED = 2048  # elements for each program


@jit
def _gather_rows(
    ROWS: tl.tensor,
    TABLE: tl.tensor,
    OUT: tl.tensor,
    size: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (index < size) & (column < H)
    row = tl.load(ROWS + index, index < size, 0).to(tl.int64)
    tl.store(OUT + index * H + column, tl.load(TABLE + row * H + column, mask), mask)


def gather_rows(rows: Tensor, table: Tensor) -> Tensor:
    width = table.shape[1]
    block = triton.next_power_of_2(width)
    count = max(_GATHERED // block, 1)
    out = rows.new_empty(len(rows), width, dtype=table.dtype)
    _gather_rows[(triton.cdiv(len(rows), count),)](rows, table, out, len(rows), width, block, count)
    return out


@jit
def _embedding_backward(
    DY: tl.tensor,
    SORTED: tl.tensor,
    ORDER: tl.tensor,
    OUT: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start = tl.program_id(0)
    token = tl.load(SORTED + start)
    if (token < 0) | (token == tl.load(SORTED + start - 1, start > 0, -1)):
        return
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    while tl.load(SORTED + start, start < size, -1) == token:
        index = start + tl.arange(0, ROWS)
        same = tl.load(SORTED + index, index < size, -1) == token
        row = tl.load(ORDER + index, same, 0)
        total += tl.load(DY + row[:, None] * H + column[None, :], same[:, None] & (column < H), 0.0).to(tl.float32)
        start += ROWS
    ptrs = OUT + token.to(tl.int64) * H + column
    tl.store(ptrs, tl.load(ptrs, column < H).to(tl.float32) + tl.sum(total, 0) * scale, column < H)


def embedding_backward(dy: Tensor, tokens: Tensor, out: Tensor, scale: float) -> None:
    size, width = dy.shape
    sorted_tokens, order = tokens.sort(stable=True)
    _embedding_backward[(size, triton.cdiv(width, _COLUMNS))](
        dy, sorted_tokens, order, out, size, scale, width, _ROWS, _COLUMNS
    )
