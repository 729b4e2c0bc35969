"""The M tiles of grouped GEMMs: up to ROWS permuted rows of one expert each. Only the device knows their number."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.arch import M_TILE
from headrace.kernels.common_triton import jit

ROWS = tl.constexpr(M_TILE)
_TILES_PER_PROGRAM = 16
_GROUP_M = 8  # M tiles, for a matrix that is wider than so many tiles


class MTiles(NamedTuple):
    table: Tensor  # Their number, and then each one's expert, first row and expert's end.
    first_tiles: Tensor  # [E + 1], each expert's first tile, and then their number
    taken: Tensor  # a zero, for a kernel to count the tiles that its programs have taken
    capacity: int  # the most that there can be


@jit(do_not_specialize=["capacity"])
def _list_m_tiles(
    OFFSETS: tl.tensor,
    M_TILES: tl.tensor,
    FIRST_TILES: tl.tensor,
    TAKEN: tl.tensor,
    capacity: tl.tensor,
    E: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK: tl.constexpr,
    MIN_TILES: tl.constexpr,
) -> None:
    m_tile = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = tl.arange(0, BLOCK_E)
    starts = tl.load(OFFSETS + experts, experts < E, 0)
    ends = tl.load(OFFSETS + experts + 1, experts < E, 0)
    m_tiles = tl.where(experts < E, tl.maximum(tl.cdiv(ends - starts, ROWS), MIN_TILES), 0)
    tiles_through = tl.cumsum(m_tiles, 0)
    expert = tl.sum((tiles_through[None, :] <= m_tile[:, None]).to(tl.int32), 1)
    is_expert = experts[None, :] == expert[:, None]
    first = tl.sum(tl.where(is_expert, (starts - (tiles_through - m_tiles) * ROWS)[None, :], 0), 1) + m_tile * ROWS
    tl.store(M_TILES + 1 + 3 * m_tile, expert, m_tile < capacity)
    tl.store(M_TILES + 2 + 3 * m_tile, first, m_tile < capacity)
    tl.store(M_TILES + 3 + 3 * m_tile, tl.sum(tl.where(is_expert, ends[None, :], 0), 1), m_tile < capacity)
    if tl.program_id(0) == 0:
        tl.store(M_TILES, tl.sum(m_tiles))
        tl.store(TAKEN, 0)
        tl.store(FIRST_TILES, 0)
        tl.store(FIRST_TILES + 1 + experts, tiles_through, experts < E)


@jit
def _list_experts(
    OFFSETS: tl.tensor,
    EXPERTS: tl.tensor,
    TAKEN: tl.tensor,
    E: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK: tl.constexpr,
    WITH_EMPTY: tl.constexpr,
) -> None:
    expert = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(OFFSETS + expert, expert < E, 0)
    end = tl.load(OFFSETS + expert + 1, expert < E, 0)
    others = tl.arange(0, BLOCK_E)[None, :]
    sizes = tl.load(OFFSETS + others + 1, others < E, 0) - tl.load(OFFSETS + others, others < E, 0)
    size = (end - first)[:, None]
    rank = tl.sum(((sizes > size) | ((sizes == size) & (others < expert[:, None]))).to(tl.int32), 1)
    count = E if WITH_EMPTY else tl.sum((sizes > 0).to(tl.int32))
    place = tl.minimum(2 * rank, 2 * (count - rank) - 1)
    listed = (expert < E) & (rank < count)
    tl.store(EXPERTS + 1 + 3 * place, expert, listed)
    tl.store(EXPERTS + 2 + 3 * place, first, listed)
    tl.store(EXPERTS + 3 + 3 * place, end, listed)
    if tl.program_id(0) == 0:
        tl.store(EXPERTS, count)
        tl.store(TAKEN, 0)


@jit
def swizzle(
    tile: tl.tensor, m_tiles: tl.tensor, N_TILES: tl.constexpr, GROUP_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's M tile and N tile. M tiles that go across together find a wide matrix's columns in the cache."""
    top = tile // (GROUP_M * N_TILES) * GROUP_M
    within = tile % (GROUP_M * N_TILES)
    if GROUP_M > 1:
        height = tl.maximum(tl.minimum(m_tiles - top, GROUP_M), 1)
        top = top + within % height
        within = within // height
    return top, within


def group_m(n_tiles: int) -> int:
    return _GROUP_M if n_tiles > _GROUP_M else 1


@jit
def read_m_tile(M_TILES: tl.tensor, m_tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its first row, and the end of that expert's rows."""
    return tl.load(M_TILES + 3 * m_tile + 1), tl.load(M_TILES + 3 * m_tile + 2), tl.load(M_TILES + 3 * m_tile + 3)


@jit
def find_m_tile(
    OFFSETS: tl.tensor, m_tile: tl.tensor, E: tl.constexpr, BLOCK_E: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`read_m_tile` without a list, for tiles of any size. Past the last tile, the expert is E or more."""
    experts = tl.arange(0, BLOCK_E)
    starts = tl.load(OFFSETS + experts, experts < E, 0)
    ends = tl.load(OFFSETS + experts + 1, experts < E, 0)
    m_tiles = tl.cdiv(ends - starts, TILE_ROWS)
    tiles_through = tl.cumsum(m_tiles, 0)
    expert = tl.sum((tiles_through <= m_tile).to(tl.int32))
    first = tl.sum(tl.where(experts == expert, starts + (m_tile - tiles_through + m_tiles) * TILE_ROWS, 0))
    return expert, first, tl.sum(tl.where(experts == expert, ends, 0))


def list_m_tiles(offsets: Tensor, num_rows: int, min_tiles: int = 0) -> MTiles:
    """Lists the tiles of at most `num_rows` rows. An expert without rows has `min_tiles`, which is 0 or 1."""
    experts = len(offsets) - 1
    capacity = num_rows // ROWS.value + experts  # Each expert may end in a part-filled tile.
    m_tiles = MTiles(
        offsets.new_empty(1 + 3 * capacity), offsets.new_empty(experts + 1), offsets.new_empty(1), capacity
    )
    sizes = (experts, triton.next_power_of_2(experts), _TILES_PER_PROGRAM, min_tiles)
    _list_m_tiles[(triton.cdiv(capacity, _TILES_PER_PROGRAM),)](offsets, *m_tiles, *sizes)
    return m_tiles


def list_experts(offsets: Tensor, with_empty: bool) -> tuple[Tensor, Tensor]:
    """A `table` in which all of an expert's rows are one tile, and its `taken`, for the weight gradient.

    The largest experts come first, so that no long sum is left for the end. The smallest, which are bound by memory,
    lie between them.
    """
    experts = len(offsets) - 1
    table = offsets.new_empty(1 + 3 * experts)
    taken = offsets.new_empty(1)
    sizes = (experts, triton.next_power_of_2(experts), _TILES_PER_PROGRAM, with_empty)
    _list_experts[(triton.cdiv(experts, _TILES_PER_PROGRAM),)](offsets, table, taken, *sizes)
    return table, taken
