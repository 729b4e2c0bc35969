"""Finding and writing the cache's entries in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cache.entries import Entries, Places
from headrace.kernels.common_triton import jit, warps_for

_MAX_COLUMNS = 2048


@jit
def entry_row(
    TABLE: tl.tensor, slot: tl.tensor, index: tl.tensor, mask: tl.tensor, capacity: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """Where entry `index` of a slot lies among all entries, in pages or rings of SIZE."""
    page = slot if TABLE is None else tl.load(TABLE + slot * (capacity // SIZE) + index // SIZE, mask, 0)
    return page.to(tl.int64) * SIZE + index % SIZE


@jit(do_not_specialize=["capacity"])
def _write_entries(
    X: tl.tensor,
    ENTRIES: tl.tensor,
    TABLE: tl.tensor,
    SLOTS: tl.tensor,
    POSITIONS: tl.tensor,
    LENGTHS: tl.tensor,
    capacity: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    RATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(POSITIONS + token)
    length = tl.load(LENGTHS + token)
    kept = (length > 0) & ((position + 1) % RATE == 0)
    if TABLE is None:
        kept = kept & (position + SIZE >= length)
    if kept:
        row = entry_row(TABLE, tl.load(SLOTS + token), position // RATE, kept, capacity, SIZE)
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(X + token * TOKEN_STRIDE + column // DIM * HEAD_STRIDE + column % DIM, column < WIDTH)
        tl.store(ENTRIES + row * WIDTH + column, x, column < WIDTH)


def write_entries(x: Tensor, entries: Entries, places: Places) -> None:
    width = x.shape[1:].numel()
    block = min(triton.next_power_of_2(width), _MAX_COLUMNS)
    _write_entries[len(x), triton.cdiv(width, block)](
        *(x, entries.values, entries.table, *places, entries.capacity),
        TOKEN_STRIDE=x.stride(0),
        HEAD_STRIDE=x.stride(1) if x.ndim == 3 else 0,
        DIM=x.shape[-1],
        WIDTH=width,
        SIZE=entries.values.shape[1],
        RATE=entries.rate,
        BLOCK=block,
        num_warps=warps_for(block),
    )
