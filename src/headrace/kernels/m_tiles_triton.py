"""A band is a tile's rows: up to ROWS slots of one expert. Only the device knows how many there are."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.arch import M_TILE
from headrace.kernels.common_triton import jit

ROWS = tl.constexpr(M_TILE)
_LISTED_TOGETHER = 16


class MTiles(NamedTuple):
    listing: Tensor  # Their number, and then each one's expert, first slot and expert's end.
    firsts: Tensor  # [E + 1], each expert's first band, and then their number
    room: int  # the most that there can be


@jit(do_not_specialize=["room"])
def _list_bands(
    OFFSETS: tl.tensor,
    BANDS: tl.tensor,
    FIRSTS: tl.tensor,
    room: tl.tensor,
    E: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK: tl.constexpr,
    LEAST: tl.constexpr,
) -> None:
    band, experts = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_E)
    starts, ends = tl.load(OFFSETS + experts, experts < E, 0), tl.load(OFFSETS + experts + 1, experts < E, 0)
    bands = tl.where(experts < E, tl.maximum(tl.cdiv(ends - starts, ROWS), LEAST), 0)
    through = tl.cumsum(bands, 0)
    expert = tl.sum((through[None, :] <= band[:, None]).to(tl.int32), 1)
    own = experts[None, :] == expert[:, None]
    first = tl.sum(tl.where(own, (starts - (through - bands) * ROWS)[None, :], 0), 1) + band * ROWS
    tl.store(BANDS + 1 + 3 * band, expert, band < room)
    tl.store(BANDS + 2 + 3 * band, first, band < room)
    tl.store(BANDS + 3 + 3 * band, tl.sum(tl.where(own, ends[None, :], 0), 1), band < room)
    if tl.program_id(0) == 0:
        tl.store(BANDS, tl.sum(bands))
        tl.store(FIRSTS, 0)
        tl.store(FIRSTS + 1 + experts, through, experts < E)


@jit
def read_m_tile(BANDS: tl.tensor, band: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(BANDS + 3 * band + 1), tl.load(BANDS + 3 * band + 2), tl.load(BANDS + 3 * band + 3)


def list_m_tiles(offsets: Tensor, slots: int, least: int = 0) -> MTiles:
    """An expert without slots has `least`, which is 0 or 1."""
    experts = len(offsets) - 1
    room = slots // ROWS.value + experts  # Each expert may end in a part-filled band.
    bands = MTiles(offsets.new_empty(1 + 3 * room), offsets.new_empty(experts + 1), room)
    sizes = (experts, triton.next_power_of_2(experts), _LISTED_TOGETHER, least)
    _list_bands[(triton.cdiv(room, _LISTED_TOGETHER),)](offsets, *bands, *sizes)
    return bands
