"""The gradient of flash attention's queries, in Gluon for Hopper. It also writes `DELTA`, the softmax's own term.

Only `DELTA` needs the forward's result, which passes through the ring of keys and values, in tiles of their size.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from headrace.kernels.attention.flash_queries_gluon import (
    IN_REGISTERS,
    Mask,
    Shared,
    allocate_shared,
    key_entry,
    key_tiles,
    locate,
    masked,
    produce,
    query_bounds,
    query_tiles,
    receive_item,
    statistic_rows,
)
from headrace.kernels.attention.ring_gluon import (
    CONSUMER_REGISTERS,
    CONSUMERS,
    PRODUCER_REGISTERS,
    ROWS,
    Descriptor,
    allocate,
    as_operand,
    operand_layout,
    product_layout,
    receive,
    release,
    row_layout,
    start_scores,
    write,
)
from headrace.kernels.common_triton import LOG2_E


@gluon.jit
def _consume(
    shared: Shared,
    mask: Mask,
    buffers: gl.tuple,
    DELTA: gl.tensor,
    DQ: Descriptor,
    scale: gl.tensor,
    PACKS: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    PACK: gl.constexpr = DQ.block_shape[1]
    D: gl.constexpr = DQ.block_shape[2]
    INNER: gl.constexpr = shared.tiles.shape[1]
    queries, douts, lses = buffers
    qk_scale = scale * LOG2_E
    turn = 0
    streamed = 0
    item = receive_item(shared, turn)
    while item < query_tiles(mask, PACK) * PACKS:
        outer, pack = locate(item, mask, PACK, PACKS)
        begin, count = key_tiles(mask, outer, PACK, INNER)
        outer += HALF * (ROWS // PACK)
        bounds = query_bounds(mask, outer, PACK, INNER)
        lse = lses.index(HALF).reshape([ROWS]).load(row_layout(INNER))
        halves = receive(shared.stream, streamed), receive(shared.stream, streamed + 1)
        out = shared.tiles.index(halves[HALF]).load(operand_layout(INNER))
        dout = douts.index(HALF).load(operand_layout(INNER))
        delta = gl.convert_layout(gl.sum(out.to(gl.float32) * dout.to(gl.float32), 1), row_layout(INNER))
        gl.store(DELTA + statistic_rows(mask, outer, pack, PACK, INNER), delta)
        if D <= IN_REGISTERS:
            q = queries.index(HALF).load(operand_layout(INNER))
        fence_async_shared()
        release(shared.stream, streamed)
        release(shared.stream, streamed + 1)
        streamed += 2
        if D <= IN_REGISTERS:
            release(shared.own, turn)

        dq = gl.zeros([ROWS, D], gl.float32, product_layout(D))
        for step in range(count):
            entry = key_entry(mask, begin, step, INNER)
            v = shared.tiles.index(receive(shared.stream, streamed))  # Values are released first.
            k = shared.tiles.index(receive(shared.stream, streamed + 1))
            half = HALF + (streamed >> 31)  # Known to be constant, the operands' addresses would be kept, and spill.
            pending_scores = start_scores(q if D <= IN_REGISTERS else queries.index(half), k)
            pending_dp = start_scores(dout if D <= IN_REGISTERS else douts.index(half), v)
            scores = warpgroup_mma_wait(1, [pending_scores])
            p = gl.exp2(masked(scores, mask, bounds, entry) * qk_scale - lse[:, None])
            receive(shared.stream, streamed + 1)  # only to keep the exponentials before the wait
            dp, p = warpgroup_mma_wait(0, [pending_dp, p])
            dscores = as_operand(p * (dp - delta[:, None]), D)
            pending_dq = warpgroup_mma(dscores, k, dq, is_async=True)
            release(shared.stream, streamed)
            dq, dscores = warpgroup_mma_wait(0, [pending_dq, dscores])
            release(shared.stream, streamed + 1)
            streamed += 2

        write(DQ, shared.results.index(HALF), dq * scale, outer, pack)
        if D > IN_REGISTERS:
            tma.store_wait(0)
            release(shared.own, turn)
        turn += 1
        item = receive_item(shared, turn)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tokens", "window", "width"])
def flash3_backward_dq(
    Q: Descriptor,
    K: Descriptor,
    V: Descriptor,
    DOUT: Descriptor,
    OUT: Descriptor,
    LSE: Descriptor,
    DELTA: gl.tensor,
    DQ: Descriptor,
    TAKEN: gl.tensor,
    POSITIONS: gl.tensor,
    SIZES: gl.tensor,
    TILES: gl.tensor,
    tokens: gl.tensor,
    window: gl.tensor,
    width: gl.tensor,
    scale: gl.tensor,
    PACKS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    mask = Mask(POSITIONS, SIZES, TILES, tokens, window, width)
    buffers = allocate(Q, CONSUMERS), allocate(DOUT, CONSUMERS), allocate(LSE, CONSUMERS)
    shared = allocate_shared(Q, buffers[0], K, SLOTS)
    OWN_BYTES: gl.constexpr = Q.block_type.nbytes + DOUT.block_type.nbytes + LSE.block_type.nbytes
    gl.warp_specialize(
        [
            (_consume, (shared, mask, buffers, DELTA, DQ, scale, PACKS, 0)),
            (_consume, (shared, mask, buffers, DELTA, DQ, scale, PACKS, 1)),
            (produce, (shared, mask, TAKEN, (Q, DOUT, LSE), buffers, OUT, (V, K), OWN_BYTES, PACKS, KV_HEADS)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
