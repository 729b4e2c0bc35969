"""The experts' weight gradient on Hopper. A tile sums over all rows of one expert, so it has a single writer.

Gathering is slower than the TMA, so the gathered operand gets the tile's short side. If that operand is x, a tile is
summed on its side.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from headrace.kernels.attention.ring_gluon import CONSUMERS, ROWS, Descriptor, acquire
from headrace.kernels.m_tiles_triton import list_experts, read_m_tile
from headrace.kernels.moe.hopper.pipeline_gluon import (
    CHUNK_BYTES,
    COLUMNS,
    CONSUMER_REGISTERS,
    DEPTH,
    LAUNCH,
    PRODUCER_REGISTERS,
    Pipeline,
    blocks,
    chunks_of,
    claim_tile,
    end_gathers,
    fetch,
    gather,
    load_tokens,
    make_pipeline,
    multiply,
    post_tile,
    programs_and_quota,
    ragged_blocks,
    ragged_corner,
    receive_tile,
    to_bf16,
    write,
)

_SHORT = gl.constexpr(128)


class _Tile(NamedTuple):
    expert: gl.tensor
    first: gl.tensor
    end: gl.tensor
    steps: gl.tensor
    short: gl.tensor  # the first column of the gathered operand
    long: gl.tensor  # and of the other


@gluon.jit
def _locate(EXPERTS: gl.tensor, number: gl.tensor, SHORT_TILES: gl.constexpr, TILES: gl.constexpr) -> _Tile:
    expert, first, end = read_m_tile(EXPERTS, number // TILES)
    steps = gl.maximum(gl.cdiv(end - first, DEPTH), 1)  # An expert without rows sums zeros.
    within = number % TILES
    return _Tile(expert, first, end, steps, within % SHORT_TILES * _SHORT, within // SHORT_TILES * COLUMNS)


@gluon.jit
def _produce(
    pipeline: Pipeline,
    GATHERED: gl.tensor,
    TOKENS: gl.tensor,
    PERMUTED: Descriptor,
    EXPERTS: gl.tensor,
    TAKEN: gl.tensor,
    quota: gl.tensor,
    WIDTH: gl.constexpr,
    SHORT_TILES: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    count = gl.load(EXPERTS) * TILES
    number = claim_tile(TAKEN)
    posted = 0
    turn = 0
    while number < count:
        post_tile(pipeline, posted, number)
        posted += 1
        tile = _locate(EXPERTS, number, SHORT_TILES, TILES)
        tokens = load_tokens(TOKENS, tile.first, tile.end)
        number = count
        for step in range(tile.steps):
            next_tokens = load_tokens(TOKENS, tile.first + (step + 1) * DEPTH, tile.end)
            slot, barrier = acquire(pipeline.ring, turn + step)
            mbarrier.expect(barrier, PERMUTED.block_type.nbytes)
            corner = ragged_corner(tile.first, tile.end, step * DEPTH, tile.long)
            fetch(PERMUTED, corner, barrier, pipeline.right.index(slot))
            for half in gl.static_range(CONSUMERS):
                gather(GATHERED, tokens, tile.short + half * ROWS, WIDTH, pipeline.left.index(slot * CONSUMERS + half))
            end_gathers(barrier)
            tokens = next_tokens
            if (step == gl.maximum(tile.steps - 2, 0)) & (posted < quota):
                number = claim_tile(TAKEN)
        turn += tile.steps
    post_tile(pipeline, posted, count)


@gluon.jit
def _consume(
    pipeline: Pipeline,
    OUT: Descriptor,
    NORMS: gl.tensor,
    EXPERTS: gl.tensor,
    SHORT_TILES: gl.constexpr,
    TILES: gl.constexpr,
    ON_ITS_SIDE: gl.constexpr,
    ACCUMULATE: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    CHUNK: gl.constexpr = OUT.block_shape[1 if ON_ITS_SIDE else 2]
    count = gl.load(EXPERTS) * TILES
    number = receive_tile(pipeline, 0)
    received = 1
    turn = 0
    while number < count:
        tile = _locate(EXPERTS, number, SHORT_TILES, TILES)
        acc = multiply(pipeline, turn, tile.steps, HALF, True, False, DEPTH)
        rounded = to_bf16(acc) if OUT.dtype == gl.bfloat16 else acc
        chunks = chunks_of(rounded, CHUNK)
        short = tile.short + HALF * ROWS
        for i in gl.static_range(len(chunks)):  # The TMA adds, so nothing waits for the old values.
            long = tile.long + i * CHUNK
            if ON_ITS_SIDE:
                write(pipeline, OUT, (tile.expert, long, short), chunks[i].permute([1, 0]), HALF, i, ACCUMULATE)
            else:
                write(pipeline, OUT, (tile.expert, short, long), chunks[i], HALF, i, ACCUMULATE)
        if NORMS is not None:
            squares = gl.sum(gl.sum(rounded.to(gl.float32) * rounded.to(gl.float32), 1), 0)
            gl.store(NORMS + (tile.expert * TILES + number % TILES) * CONSUMERS + HALF, gl.sqrt_rn(squares))
        turn += tile.steps
        number = receive_tile(pipeline, received)
        received += 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["quota"])
def hopper_grouped_wgrad(
    GATHERED: gl.tensor,
    TOKENS: gl.tensor,
    PERMUTED: Descriptor,
    EXPERTS: gl.tensor,
    TAKEN: gl.tensor,
    OUT: Descriptor,
    NORMS: gl.tensor,
    quota: gl.tensor,
    WIDTH: gl.constexpr,
    SHORT_TILES: gl.constexpr,
    TILES: gl.constexpr,
    ON_ITS_SIDE: gl.constexpr,
    ACCUMULATE: gl.constexpr,
) -> None:
    """`GATHERED` is [T, WIDTH]. TILES counts those of one expert. A program takes at most `quota` tiles."""
    pipeline = make_pipeline(PERMUTED, OUT, True)
    gl.warp_specialize(
        [
            (_consume, (pipeline, OUT, NORMS, EXPERTS, SHORT_TILES, TILES, ON_ITS_SIDE, ACCUMULATE, 0)),
            (_consume, (pipeline, OUT, NORMS, EXPERTS, SHORT_TILES, TILES, ON_ITS_SIDE, ACCUMULATE, 1)),
            (_produce, (pipeline, GATHERED, TOKENS, PERMUTED, EXPERTS, TAKEN, quota, WIDTH, SHORT_TILES, TILES)),
        ],
        [4, 4],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


def grouped_wgrad(
    dy: Tensor,
    x: Tensor,
    offsets: Tensor,
    out: Tensor,
    accumulate: bool,
    dy_tokens: Tensor | None,
    x_tokens: Tensor | None,
    measures: bool = False,
) -> Tensor | None:
    """`grouped_wgrad`, where exactly one operand is gathered."""
    on_its_side = x_tokens is not None
    gathered, tokens, permuted = (x, x_tokens, dy) if on_its_side else (dy, dy_tokens, x)
    short_tiles = triton.cdiv(gathered.shape[1], 128)
    tiles = short_tiles * triton.cdiv(permuted.shape[1], 256)
    chunk = CHUNK_BYTES // out.itemsize
    norms = out.new_empty(2 * len(out) * tiles, dtype=torch.float32) if measures and not accumulate else None
    programs, quota = programs_and_quota(len(out) * tiles, out.device)
    if measures:  # A deferred gradient runs beside the rest of backward, which must find room.
        programs = triton.cdiv(programs, 2)
        quota = len(out) * tiles
    hopper_grouped_wgrad[(programs,)](
        *(gathered, tokens, ragged_blocks(permuted, 256), *list_experts(offsets, with_empty=not accumulate)),
        *(blocks(out, [1, chunk, 64] if on_its_side else [1, 64, chunk]), norms, quota),
        *(gathered.shape[1], short_tiles, tiles, on_its_side, accumulate),
        **LAUNCH,
    )
    return norms
