"""The gradient of flash attention's queries, in Gluon for Hopper. It also writes `DELTA`, the softmax's own term.

Only `DELTA` needs the forward's result, which passes through the ring of keys and values, in tiles of their size.
Values come before their keys there, since they are released first.

With a `Rope`, it takes q from before its norm and RoPE, and returns that one's gradient. It then also writes the
rotated q, which the gradients of k and v need.
"""

from typing import NamedTuple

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
from headrace.kernels.attention.rope_gluon import (
    Place,
    Rope,
    load_factors,
    load_tile,
    norm_rope,
    norm_rope_backward,
    store_tile,
)
from headrace.kernels.common_triton import LOG2_E


class _Rows(NamedTuple):
    """What turns a consumer's scores into weights, and into their gradient."""

    bounds: gl.tuple
    lse: gl.tensor
    delta: gl.tensor
    scale: gl.tensor


class RopeResults(NamedTuple):
    ROTATED: gl.tensor
    DX: gl.tensor
    DW: gl.tensor
    token_stride: gl.tensor  # of `DX`
    head_stride: gl.tensor


@gluon.jit
def _weights(scores: gl.tensor, mask: Mask, rows: _Rows, entry: gl.tensor) -> gl.tensor:
    return gl.exp2(masked(scores, mask, rows.bounds, entry) * rows.scale - rows.lse[:, None])


@gluon.jit
def _sum_in_turn(
    shared: Shared,
    mask: Mask,
    rows: _Rows,
    q: gl.tensor,
    dout: gl.tensor,
    begin: gl.tensor,
    count: gl.tensor,
    streamed: gl.tensor,
    HALF: gl.constexpr,
) -> gl.tensor:
    """Sums over an item's keys, one tile after the other. With a `HALF`, q and `dout` are both consumers' buffers."""
    INNER: gl.constexpr = shared.tiles.shape[1]
    D: gl.constexpr = shared.tiles.shape[2]
    dq = gl.zeros([ROWS, D], gl.float32, product_layout(D))
    for step in range(count):
        entry = key_entry(mask, begin, step, INNER)
        v = shared.tiles.index(receive(shared.stream, streamed))
        k = shared.tiles.index(receive(shared.stream, streamed + 1))
        zero = streamed >> 31  # If it knew that the buffers stay, the compiler would keep their addresses, and spill.
        pending_scores = start_scores(q if HALF is None else q.index(HALF + zero), k)
        pending_dp = start_scores(dout if HALF is None else dout.index(HALF + zero), v)
        p = _weights(warpgroup_mma_wait(1, [pending_scores]), mask, rows, entry)
        receive(shared.stream, streamed + 1)  # only to keep the exponentials before the wait
        dp, p = warpgroup_mma_wait(0, [pending_dp, p])
        dscores = as_operand(p * (dp - rows.delta[:, None]), D)
        pending_dq = warpgroup_mma(dscores, k, dq, is_async=True)
        release(shared.stream, streamed)
        dq, dscores = warpgroup_mma_wait(0, [pending_dq, dscores])
        release(shared.stream, streamed + 1)
        streamed += 2
    return dq


@gluon.jit
def _sum_overlapped(
    shared: Shared,
    mask: Mask,
    rows: _Rows,
    q: gl.tensor,
    dout: gl.tensor,
    begin: gl.tensor,
    count: gl.tensor,
    streamed: gl.tensor,
) -> gl.tensor:
    """The same sum, with a tile's last product in flight beside the next tile's first two.

    It takes more registers, but it is safe where all three have one shape. See `IN_REGISTERS`.
    """
    INNER: gl.constexpr = shared.tiles.shape[1]
    D: gl.constexpr = shared.tiles.shape[2]
    dq = gl.zeros([ROWS, D], gl.float32, product_layout(D))
    entry = key_entry(mask, begin, 0, INNER)
    v = shared.tiles.index(receive(shared.stream, streamed))
    keys = receive(shared.stream, streamed + 1)
    pending_scores = start_scores(q, shared.tiles.index(keys))
    pending_dp = start_scores(dout, v)
    p = _weights(warpgroup_mma_wait(1, [pending_scores]), mask, rows, entry)
    dp = warpgroup_mma_wait(0, [pending_dp])
    release(shared.stream, streamed)
    dscores = as_operand(p * (dp - rows.delta[:, None]), D)
    for step in range(1, count):
        entry = key_entry(mask, begin, step, INNER)
        v = shared.tiles.index(receive(shared.stream, streamed + 2))
        next_keys = receive(shared.stream, streamed + 3)
        pending_scores = start_scores(q, shared.tiles.index(next_keys))
        pending_dp = start_scores(dout, v)
        pending_dq = warpgroup_mma(dscores, shared.tiles.index(keys), dq, is_async=True)
        scores, dp = warpgroup_mma_wait(1, [pending_scores, pending_dp])
        next_dscores = _weights(scores, mask, rows, entry) * (dp - rows.delta[:, None])
        receive(shared.stream, streamed + 3)  # only to keep the exponentials before the wait
        dq, dscores, next_dscores = warpgroup_mma_wait(0, [pending_dq, dscores, next_dscores])
        release(shared.stream, streamed + 1)
        release(shared.stream, streamed + 2)
        dscores = as_operand(next_dscores, D)
        keys = next_keys
        streamed += 2
    pending_dq = warpgroup_mma(dscores, shared.tiles.index(keys), dq, is_async=True)
    dq, dscores = warpgroup_mma_wait(0, [pending_dq, dscores])
    release(shared.stream, streamed + 1)
    return dq


@gluon.jit
def _consume(
    shared: Shared,
    mask: Mask,
    rope: Rope,
    buffers: gl.tuple,
    DELTA: gl.tensor,
    DQ: Descriptor,
    results: RopeResults,
    scale: gl.tensor,
    PACK: gl.constexpr,
    PACKS: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    D: gl.constexpr = shared.tiles.shape[2]
    INNER: gl.constexpr = shared.tiles.shape[1]
    queries, douts, lses = buffers
    turn = 0
    streamed = 0
    item = receive_item(shared, turn)
    while item < query_tiles(mask, PACK) * PACKS:
        outer, pack = locate(item, mask, PACK, PACKS)
        place = Place(outer + HALF * (ROWS // PACK), pack, mask.tokens)
        if rope.COS is not None:
            factors = load_factors(rope, place, PACK, D)
        begin, count = key_tiles(mask, outer, PACK, INNER)
        outer = place.outer
        bounds = query_bounds(mask, outer, PACK, INNER)
        lse = lses.index(HALF).reshape([ROWS]).load(row_layout(INNER))
        halves = receive(shared.stream, streamed), receive(shared.stream, streamed + 1)
        out = shared.tiles.index(halves[HALF]).load(operand_layout(INNER))
        dout = douts.index(HALF).load(operand_layout(INNER))
        delta = gl.convert_layout(gl.sum(out.to(gl.float32) * dout.to(gl.float32), 1), row_layout(INNER))
        gl.store(DELTA + statistic_rows(mask, outer, pack, PACK, INNER), delta)
        if rope.COS is not None:
            x = load_tile(queries.index(HALF))
            rotated = norm_rope(x, rope, factors, place, PACK)
            queries.index(HALF).store(rotated)
            if rope.W is not None:
                shared.results.index(HALF).store(x)
            store_tile(results.ROTATED, rotated, PACKS * PACK * D, D, place, PACK)
        if D <= IN_REGISTERS:
            q = queries.index(HALF).load(operand_layout(INNER))
        fence_async_shared()
        release(shared.stream, streamed)
        release(shared.stream, streamed + 1)
        streamed += 2
        if D <= IN_REGISTERS:
            release(shared.own, turn)

        rows = _Rows(bounds, lse, delta, scale * LOG2_E)
        if D == INNER:
            dq = _sum_overlapped(shared, mask, rows, q, dout, begin, count, streamed)
        elif D <= IN_REGISTERS:
            dq = _sum_in_turn(shared, mask, rows, q, dout, begin, count, streamed, None)
        else:
            dq = _sum_in_turn(shared, mask, rows, queries, douts, begin, count, streamed, HALF)
        streamed += 2 * count

        if rope.COS is None:
            write(DQ, shared.results.index(HALF), dq * scale, outer, pack)
        else:
            dx = norm_rope_backward(dq * scale, shared.results.index(HALF), rope, results.DW, place, PACK, PACKS)
            store_tile(results.DX, dx, results.token_stride, results.head_stride, place, PACK)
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
    ROTATED: gl.tensor,
    DX: gl.tensor,
    DW: gl.tensor,
    DX_TOKEN: gl.constexpr,
    DX_HEAD: gl.constexpr,
    W: gl.tensor,
    COS: gl.tensor,
    SIN: gl.tensor,
    eps: gl.tensor,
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
    rope = Rope(W, COS, SIN, eps)
    results = RopeResults(ROTATED, DX, DW, DX_TOKEN, DX_HEAD)
    PACK: gl.constexpr = Q.block_shape[1]
    buffers = allocate(Q, CONSUMERS), allocate(DOUT, CONSUMERS), allocate(LSE, CONSUMERS)
    shared = allocate_shared(Q, buffers[0], K, SLOTS)
    OWN_BYTES: gl.constexpr = Q.block_type.nbytes + DOUT.block_type.nbytes + LSE.block_type.nbytes
    gl.warp_specialize(
        [
            (_consume, (shared, mask, rope, buffers, DELTA, DQ, results, scale, PACK, PACKS, 0)),
            (_consume, (shared, mask, rope, buffers, DELTA, DQ, results, scale, PACK, PACKS, 1)),
            (produce, (shared, mask, TAKEN, (Q, DOUT, LSE), buffers, OUT, (V, K), OWN_BYTES, PACKS, KV_HEADS)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
