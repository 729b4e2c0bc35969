"""The gradients of flash attention's keys and values, in Gluon for Hopper. Rows of its scores are keys.

A program owns 128 keys of one head, half for each consumer, and streams the tiles of queries that see them. Those are
one run, also on trees. Several programs may split a run, and each then writes a partial sum.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from headrace.kernels.attention.ring_gluon import (
    CONSUMER_REGISTERS,
    CONSUMERS,
    PRODUCER_REGISTERS,
    ROWS,
    Buffer,
    Descriptor,
    Ring,
    acquire,
    allocate,
    as_operand,
    fetch,
    keep_run,
    make_barriers,
    make_ring,
    product_layout,
    receive,
    release,
    row_layout,
    start_scores,
)
from headrace.kernels.common_triton import LOG2_E


class _Work(NamedTuple):
    outer: gl.tensor  # the first key
    kv_head: gl.tensor
    split: gl.tensor
    first_step: gl.tensor
    steps: gl.tensor


class _Shared(NamedTuple):
    own: Buffer  # the barrier of `k` and `v`
    k: Buffer
    v: Buffer
    stream: Ring
    tiles: tuple[Buffer, ...]  # of q, the result's gradient, `LSE` and `DELTA`


@gluon.jit
def _query_ends(SIZES: gl.tensor, key: gl.tensor, tokens: gl.tensor, window: gl.tensor) -> gl.tensor:
    """The token after the last one that sees each key."""
    return gl.minimum(key + gl.minimum(gl.load(SIZES + key, key < tokens, 0), window), tokens)


@gluon.jit
def _locate(work: _Work, step: gl.tensor, TOKENS: gl.constexpr, PACKS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A step's first query and its pack. Going backwards, a document's programs read the same queries at once."""
    index = work.first_step + work.steps - 1 - step
    return work.outer + index // PACKS * TOKENS, work.kv_head * PACKS + index % PACKS


@gluon.jit
def _produce(shared: _Shared, work: _Work, STREAMED: gl.tuple, PACKS: gl.constexpr) -> None:
    for step in range(work.steps):
        start, pack = _locate(work, step, STREAMED[0].block_shape[0], PACKS)
        slot, barrier = acquire(shared.stream, step)
        mbarrier.expect(barrier, 2 * (STREAMED[0].block_type.nbytes + STREAMED[2].block_type.nbytes))
        for i in gl.static_range(len(STREAMED)):
            fetch(STREAMED[i], shared.tiles[i].index(slot), barrier, start, pack, STREAMED[0].block_shape[1])


@gluon.jit
def _store(
    X: gl.tensor, x: gl.tensor, work: _Work, outer: gl.tensor, tokens: gl.tensor, KV_HEADS: gl.constexpr
) -> None:
    key = outer + gl.arange(0, ROWS, row_layout(x.shape[1]))[:, None]
    column = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    row = (work.split * tokens + key).to(gl.int64) * KV_HEADS + work.kv_head
    gl.store(X + row * x.shape[1] + column, x, key < tokens)


@gluon.jit
def _consume(
    shared: _Shared,
    work: _Work,
    DK: gl.tensor,
    DV: gl.tensor,
    SIZES: gl.tensor,
    tokens: gl.tensor,
    window: gl.tensor,
    scale: gl.tensor,
    PACK: gl.constexpr,
    PACKS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    queries, douts, lses, deltas = shared.tiles
    INNER: gl.constexpr = queries.shape[1]
    D: gl.constexpr = queries.shape[2]
    TOKENS: gl.constexpr = INNER // PACK
    outer = work.outer + HALF * ROWS
    key = outer + gl.arange(0, ROWS, row_layout(INNER))
    ends = _query_ends(SIZES, key, tokens, window)
    first_end = gl.min(ends, 0)
    last_end = gl.max(ends, 0)
    qk_scale = scale * LOG2_E
    dk = gl.zeros([ROWS, D], gl.float32, product_layout(D))
    dv = gl.zeros([ROWS, D], gl.float32, product_layout(D))
    mbarrier.wait(shared.own.index(0), 0)
    for step in range(work.steps):
        start = _locate(work, step, TOKENS, PACKS)[0]
        slot = receive(shared.stream, step)
        if (start + TOKENS > outer) & (start < last_end):  # Some tiles see only the other consumer's keys.
            pending_scores = start_scores(shared.k.index(HALF), queries.index(slot))
            if DK is not None:
                pending_dp = start_scores(shared.v.index(HALF), douts.index(slot))
            lse = lses.index(slot).load(product_layout(INNER))
            scores = warpgroup_mma_wait(0 if DK is None else 1, [pending_scores])
            if (start < outer + ROWS - 1) | (start + TOKENS > first_end):
                scores = keep_run(scores, (key - start) * PACK, (ends - key) * PACK)
            p = gl.exp2(scores * qk_scale - lse)
            if DV is not None:
                weights = as_operand(p, D)
                pending_dv = warpgroup_mma(weights, douts.index(slot), dv, is_async=True)
            if DK is not None:
                delta = deltas.index(slot).load(product_layout(INNER))
                dp = warpgroup_mma_wait(0 if DV is None else 1, [pending_dp])
                dscores = as_operand(p * (dp - delta), D)
                pending_dk = warpgroup_mma(dscores, queries.index(slot), dk, is_async=True)
                dk, dscores = warpgroup_mma_wait(0, [pending_dk, dscores])
            if DV is not None:
                dv, weights = warpgroup_mma_wait(0, [pending_dv, weights])
        release(shared.stream, step)
    if DV is not None:
        _store(DV, dv, work, outer, tokens, KV_HEADS)
    if DK is not None:
        _store(DK, dk * scale, work, outer, tokens, KV_HEADS)


@gluon.jit(do_not_specialize=["tokens", "window"])
def flash3_backward_dkv(
    Q: Descriptor,
    K: Descriptor,
    V: Descriptor,
    DOUT: Descriptor,
    LSE: Descriptor,
    DELTA: Descriptor,
    ORDER: gl.tensor,
    DK: gl.tensor,
    DV: gl.tensor,
    SIZES: gl.tensor,
    tokens: gl.tensor,
    window: gl.tensor,
    scale: gl.tensor,
    PACKS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    """`DK` and `DV` are [splits, T, KV_HEADS, D], and either may be None. PACKS counts those of one KV head."""
    kv_head = gl.program_id(0) % KV_HEADS
    split = gl.program_id(0) // KV_HEADS
    splits = gl.num_programs(0) // KV_HEADS
    outer = gl.load(ORDER + gl.program_id(1)) * (CONSUMERS * ROWS)
    keys = allocate(K, CONSUMERS)
    values = keys if DK is None else allocate(V, CONSUMERS)
    tiles = allocate(Q, SLOTS), allocate(DOUT, SLOTS), allocate(LSE, SLOTS), allocate(DELTA, SLOTS)
    shared = _Shared(make_barriers(1, 1), keys, values, make_ring(SLOTS), tiles)

    barrier = shared.own.index(0)
    mbarrier.expect(barrier, (1 if DK is None else 2) * CONSUMERS * K.block_type.nbytes)
    for half in gl.static_range(CONSUMERS):
        fetch(K, keys.index(half), barrier, outer + half * ROWS, kv_head, 1)
        if DK is not None:
            fetch(V, values.index(half), barrier, outer + half * ROWS, kv_head, 1)

    key = outer + gl.arange(0, CONSUMERS * ROWS, gl.BlockedLayout([1], [32], [4], [0]))
    steps = gl.cdiv(gl.max(_query_ends(SIZES, key, tokens, window), 0) - outer, Q.block_shape[0]) * PACKS
    first_step = steps * split // splits
    work = _Work(outer, kv_head, split, first_step, steps * (split + 1) // splits - first_step)
    PACK: gl.constexpr = Q.block_shape[1]
    gl.warp_specialize(
        [
            (_consume, (shared, work, DK, DV, SIZES, tokens, window, scale, PACK, PACKS, KV_HEADS, 0)),
            (_consume, (shared, work, DK, DV, SIZES, tokens, window, scale, PACK, PACKS, KV_HEADS, 1)),
            (_produce, (shared, work, (Q, DOUT, LSE, DELTA), PACKS)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
