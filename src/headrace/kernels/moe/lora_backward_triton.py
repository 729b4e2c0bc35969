"""LoRA's backward in Triton, which sums a block of activations both along its rows and along its columns.

A program takes a chunk of the columns, and a span of the rows. Spans have equally many tiles however the tokens are
routed, so programs end together. One expert's rows within a span are a segment, numbered span + expert. Programs leave
partial sums in fp32, which are only a rank wide, and two small kernels add those up in a fixed order.
"""

import itertools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit
from headrace.kernels.moe.grouped_mm_triton import lora_mm, lora_wgrad
from headrace.kernels.moe.lora_backward import MAX_ONE_PASS_RANK, TILE_ROWS, count_spans


class Block(NamedTuple):
    """The rows that a program takes in one step, its chunk of the columns, and its pipeline's stages."""

    rows: int
    columns: int
    stages: int


_TILE = tl.constexpr(TILE_ROWS)
_FP32 = Block(32, 32, 2)
_BF16 = Block(64, 256, 2)
_BF16_GATHERED = Block(64, 256, 3)  # Loading the tokens takes a stage.


@jit
def load_block(X: tl.tensor, row: tl.tensor, used: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    BLOCK: tl.constexpr = column.shape[0]
    mask = used[:, None] & ((column[None, :] < WIDTH) | (WIDTH // BLOCK * BLOCK == WIDTH))
    return tl.load(X + row.to(tl.int64)[:, None] * WIDTH + column[None, :], mask, 0.0)


@jit
def store_block(
    X: tl.tensor, x: tl.tensor, row: tl.tensor, used: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> None:
    BLOCK: tl.constexpr = column.shape[0]
    mask = used[:, None] & ((column[None, :] < WIDTH) | (WIDTH // BLOCK * BLOCK == WIDTH))
    tl.store(X + row.to(tl.int64)[:, None] * WIDTH + column[None, :], x, mask)


@jit
def _count_tiles(
    OFFSETS: tl.tensor, spans: tl.tensor, E: tl.constexpr, BLOCK_E: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tiles of each expert, and of a span."""
    experts = tl.arange(0, BLOCK_E)
    rows = tl.load(OFFSETS + experts + 1, experts < E, 0) - tl.load(OFFSETS + experts, experts < E, 0)
    tiles = tl.cdiv(rows, _TILE)
    return tiles, tl.maximum(tl.cdiv(tl.sum(tiles), spans), 1)


@jit
def find_span(
    OFFSETS: tl.tensor, span: tl.tensor, spans: tl.tensor, E: tl.constexpr, BLOCK_E: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The range of a span's experts, its first tile as counted from the first of those, and its length in tiles."""
    tiles, length = _count_tiles(OFFSETS, spans, E, BLOCK_E)
    top = span * length
    through = tl.cumsum(tiles, 0)
    end_expert = tl.minimum(tl.sum((through - tiles < top + length).to(tl.int32)), E)
    return tl.sum((through <= top).to(tl.int32)), end_expert, top - tl.sum(tl.where(through <= top, tiles, 0)), length


@jit
def find_segment(
    OFFSETS: tl.tensor, expert: tl.tensor, top: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The range of an expert's rows in a span that starts at its tile `top`, and `top` for the next expert."""
    first = tl.load(OFFSETS + expert)
    end = tl.load(OFFSETS + expert + 1)
    next_top = top - tl.cdiv(end - first, _TILE)
    return first + tl.maximum(top, 0) * _TILE, tl.minimum(end, first + (top + length) * _TILE), next_top


@jit
def _lora_b_backward(
    DY: tl.tensor,
    B: tl.tensor,
    OFFSETS: tl.tensor,
    TOKENS: tl.tensor,
    LORA_HIDDEN: tl.tensor,
    DLORA_HIDDEN: tl.tensor,
    DB: tl.tensor,
    num_rows: tl.tensor,
    N: tl.constexpr,
    E: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BOUNDS: tl.constexpr,
) -> None:
    """`BOUNDS` divide the chunks among stacked projections, each of which has its own RANK columns of `LORA_HIDDEN`."""
    # Programs that gather the same columns run together, and find each other's tokens in the cache.
    AXIS: tl.constexpr = 1 if TOKENS is None else 0
    span = tl.program_id(AXIS)
    chunk = tl.program_id(1 - AXIS)
    column = chunk * COLUMNS + tl.arange(0, COLUMNS)
    rank = tl.arange(0, BLOCK_RANK)
    PARTS: tl.constexpr = len(BOUNDS) - 1
    part = 0
    for number in tl.static_range(1, PARTS):
        part += (chunk >= BOUNDS[number]).to(tl.int32)
    first_expert, end_expert, top, length = find_span(OFFSETS, span, tl.num_programs(AXIS), E, BLOCK_E)
    for expert in range(first_expert, end_expert):
        first, end, top = find_segment(OFFSETS, expert, top, length)
        if first < end:
            b = load_block(B, expert * N + column, column < N, rank, RANK)
            db = tl.zeros([COLUMNS, BLOCK_RANK], tl.float32)
            for start in range(first, end, ROWS):
                perm_row = start + tl.arange(0, ROWS)
                used = perm_row < end
                row = perm_row if TOKENS is None else tl.load(TOKENS + perm_row, used, 0)
                dy = load_block(DY, row, used, column, N)
                lora_hidden = load_block(LORA_HIDDEN, perm_row * PARTS + part, used, rank, RANK)
                db = tl.dot(dy.T, lora_hidden, db, input_precision="ieee")
                dlora_hidden = tl.dot(dy, b, input_precision="ieee")
                store_block(DLORA_HIDDEN, dlora_hidden, chunk * num_rows + perm_row, used, rank, RANK)
            store_block(DB, db, (span + expert) * N + column, column < N, rank, RANK)


@jit
def _add_chunks(
    PARTIALS: tl.tensor,
    OUT: tl.tensor,
    scale: tl.tensor,
    size: tl.tensor,
    BOUNDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = len(BOUNDS) - 1
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    place = index if PARTS == 1 else index // WIDTH * (PARTS * WIDTH) + index % WIDTH
    ptrs = PARTIALS + index
    for part in tl.static_range(PARTS):
        total = tl.zeros([BLOCK], tl.float32)
        for _ in tl.static_range(BOUNDS[part + 1] - BOUNDS[part]):
            total += tl.load(ptrs, index < size, 0.0)
            ptrs += size
        tl.store(OUT + place + part * WIDTH, total * scale, index < size)


@jit(do_not_specialize=["spans"])
def _add_segments(
    PARTIALS: tl.tensor,
    OFFSETS: tl.tensor,
    OUT: tl.tensor,
    spans: tl.tensor,
    ACCUMULATE: tl.constexpr,
    SIZE: tl.constexpr,
    E: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    experts = tl.arange(0, BLOCK_E)
    tiles, length = _count_tiles(OFFSETS, spans, E, BLOCK_E)
    first = tl.sum(tl.where(experts < expert, tiles, 0))
    end = tl.sum(tl.where(experts <= expert, tiles, 0))
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ptrs = OUT + expert.to(tl.int64) * SIZE + index
    total = tl.load(ptrs, index < SIZE, 0.0).to(tl.float32) if ACCUMULATE else tl.zeros([BLOCK], tl.float32)
    end_span = tl.where(first < end, tl.cdiv(end, length), 0)
    for start in range(first // length, end_span, SPANS):
        for step in tl.static_range(SPANS):  # Their loads wait for the memory together.
            segment = tl.cast(start + step + expert, tl.int64)
            size = SIZE if step == 0 else tl.where(segment < end_span + expert, SIZE, 0)
            total += tl.load(PARTIALS + segment * SIZE + index, index < size, 0.0)
    tl.store(ptrs, total, index < SIZE)


def sum_chunks(partials: Tensor, dtype: torch.dtype, scale: float, bounds: tuple[int, ...] = ()) -> Tensor:
    """The sum of `partials` [chunks, rows, width]. With `bounds`, those of each range of chunks lie side by side."""
    chunks, rows, width = partials.shape
    bounds = bounds or (0, chunks)
    out = partials.new_empty(rows, (len(bounds) - 1) * width, dtype=dtype)
    _add_chunks[(triton.cdiv(rows * width, 1024),)](partials, out, float(scale), rows * width, bounds, width, 1024)
    return out


def sum_segments(partials: Tensor, offsets: Tensor, out: Tensor, accumulate: bool) -> None:
    experts, height, width = out.shape
    spans = len(partials) - experts
    block, together = (2048, 1) if spans <= 2 * experts else (512, 16)  # A dense matrix has all the spans.
    sizes = (height * width, experts, triton.next_power_of_2(experts), block, together)
    _add_segments[triton.cdiv(height * width, block), experts](partials, offsets, out, spans, accumulate, *sizes)


def empty_partials(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def block_sizes(b: Tensor, block: Block) -> tuple[int, ...]:
    """The kernels' arguments from `E` to `COLUMNS`."""
    experts, _, rank = b.shape
    block_rank = max(triton.next_power_of_2(rank), 16)  # tl.dot needs 16.
    return experts, rank, triton.next_power_of_2(experts), block_rank, block.rows, block.columns


def _block(dtype: torch.dtype, gathers: bool = False) -> Block:
    if dtype == torch.float32:
        return _FP32
    return _BF16_GATHERED if gathers else _BF16


def takes_one_pass(b: Tensor, heights: tuple[int, ...]) -> bool:
    """Whether the rank is small enough, and no chunk has columns of two of the stacked projections."""
    return b.shape[-1] <= MAX_ONE_PASS_RANK and not any(height % _block(b.dtype).columns for height in heights[:-1])


def lora_b_backward(
    dy: Tensor,
    b: Tensor,
    offsets: Tensor,
    tokens: Tensor | None,
    scale: float,
    lora_hidden: Tensor,
    db: Tensor,
    accumulate: bool,
    heights: tuple[int, ...] = (),
) -> Tensor:
    experts, width, rank = b.shape
    if rank > MAX_ONE_PASS_RANK:
        lora_wgrad(dy, lora_hidden, offsets, db, accumulate, tokens, None)
        return lora_mm(dy, b, offsets, tokens, scale)
    rows = len(lora_hidden)
    block = _block(dy.dtype, tokens is not None)
    bounds = (0, *(triton.cdiv(end, block.columns) for end in itertools.accumulate(heights or (width,))))
    chunks = bounds[-1]
    spans = count_spans(rows, experts, chunks, waves=1 if tokens is None else 3)
    dlora_hiddens = empty_partials(dy, chunks, rows, rank)
    dbs = empty_partials(dy, spans + experts, width, rank)
    _lora_b_backward[(chunks, spans) if tokens is None else (spans, chunks)](
        *(dy, b, offsets, tokens, lora_hidden, dlora_hiddens, dbs, rows, width, *block_sizes(b, block), bounds),
        num_stages=block.stages,
    )
    sum_segments(dbs, offsets, db, accumulate)
    return sum_chunks(dlora_hiddens, dy.dtype, scale, bounds)
