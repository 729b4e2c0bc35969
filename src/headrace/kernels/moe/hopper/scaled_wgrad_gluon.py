"""The experts' FP8 weight gradient on Hopper. Its operands are transposed M tiles, and each is one step of a sum."""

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
    LAUNCH,
    PRODUCER_REGISTERS,
    Pipeline,
    blocks,
    chunks_of,
    claim_tile,
    fetch,
    make_pipeline,
    post_tile,
    programs_and_quota,
    receive_tile,
    write,
)
from headrace.kernels.moe.hopper.scaled_gluon import multiply_fp8
from headrace.kernels.quant.fp8 import Fp8Tensor


@gluon.jit
def _locate(EXPERTS: gl.tensor, number: gl.tensor, ACROSS: gl.constexpr, TILES: gl.constexpr) -> gl.tuple:
    """A tile's expert, the range of its M tiles, and its corner."""
    expert, first, end = read_m_tile(EXPERTS, number // TILES)
    within = number % TILES
    return expert, first, end, within // ACROSS * (CONSUMERS * ROWS), within % ACROSS * COLUMNS


@gluon.jit
def _produce(
    pipeline: Pipeline,
    DY: Descriptor,
    X: Descriptor,
    EXPERTS: gl.tensor,
    TAKEN: gl.tensor,
    quota: gl.tensor,
    ACROSS: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    count = gl.load(EXPERTS) * TILES
    number = claim_tile(TAKEN)
    posted = 0
    turn = 0
    while number < count:
        post_tile(pipeline, posted, number)
        posted += 1
        _, first, end, top, left = _locate(EXPERTS, number, ACROSS, TILES)
        number = count
        for m_tile in range(first, end):
            slot, barrier = acquire(pipeline.ring, turn)
            mbarrier.expect(barrier, X.block_type.nbytes + CONSUMERS * DY.block_type.nbytes)
            fetch(X, (m_tile, left, 0), barrier, pipeline.right.index(slot))
            for half in gl.static_range(CONSUMERS):
                fetch(DY, (m_tile, top + half * ROWS, 0), barrier, pipeline.left.index(slot * CONSUMERS + half))
            turn += 1
            if (m_tile == gl.maximum(end - 2, first)) & (posted < quota):
                number = claim_tile(TAKEN)
    post_tile(pipeline, posted, count)


@gluon.jit
def _consume(
    pipeline: Pipeline,
    DY_SCALES: gl.tensor,
    X_SCALES: gl.tensor,
    OUT: Descriptor,
    EXPERTS: gl.tensor,
    ACROSS: gl.constexpr,
    TILES: gl.constexpr,
    ACCUMULATE: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    CHUNK: gl.constexpr = OUT.block_shape[2]
    count = gl.load(EXPERTS) * TILES
    number = receive_tile(pipeline, 0)
    received = 1
    turn = 0
    while number < count:
        expert, first, end, top, left = _locate(EXPERTS, number, ACROSS, TILES)
        dy_scale = gl.load(DY_SCALES + expert)
        x_scale = gl.load(X_SCALES + expert)
        acc = multiply_fp8(pipeline, turn, end - first, HALF)
        chunks = chunks_of(acc * (dy_scale * x_scale), CHUNK)
        for i in gl.static_range(len(chunks)):
            write(pipeline, OUT, (expert, top + HALF * ROWS, left + i * CHUNK), chunks[i], HALF, i, ACCUMULATE)
        turn += end - first
        number = receive_tile(pipeline, received)
        received += 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["quota"])
def hopper_scaled_wgrad(
    DY: Descriptor,
    X: Descriptor,
    DY_SCALES: gl.tensor,
    X_SCALES: gl.tensor,
    EXPERTS: gl.tensor,
    TAKEN: gl.tensor,
    OUT: Descriptor,
    quota: gl.tensor,
    ACROSS: gl.constexpr,
    TILES: gl.constexpr,
    ACCUMULATE: gl.constexpr,
) -> None:
    """TILES counts those of one expert, and ACROSS those in a row. A program takes at most `quota` tiles."""
    pipeline = make_pipeline(X, OUT, False)
    gl.warp_specialize(
        [
            (_consume, (pipeline, DY_SCALES, X_SCALES, OUT, EXPERTS, ACROSS, TILES, ACCUMULATE, 0)),
            (_consume, (pipeline, DY_SCALES, X_SCALES, OUT, EXPERTS, ACROSS, TILES, ACCUMULATE, 1)),
            (_produce, (pipeline, DY, X, EXPERTS, TAKEN, quota, ACROSS, TILES)),
        ],
        [4, 4],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


def scaled_grouped_wgrad(first_tiles: Tensor, dy: Fp8Tensor, x: Fp8Tensor, out: Tensor, accumulate: bool) -> None:
    """dy and x are the results of `transpose_m_tiles`. Each expert has at least one, from its `first_tiles` on."""
    experts, height, width = out.shape
    across = triton.cdiv(width, 256)
    tiles = triton.cdiv(height, 128) * across
    programs, quota = programs_and_quota(experts * tiles, out.device)
    hopper_scaled_wgrad[(programs,)](
        *(blocks(each.qdata.view(torch.bfloat16), [1, rows, 64]) for each, rows in ((dy, 64), (x, 256))),
        *(dy.scales, x.scales, *list_experts(first_tiles, with_empty=True)),
        *(blocks(out, [1, 64, CHUNK_BYTES // out.itemsize]), quota, across, tiles, accumulate),
        **LAUNCH,
    )
