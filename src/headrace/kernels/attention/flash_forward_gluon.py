"""The forward of FlashAttention-3 (Shah et al., 2024) over packed examples, in Gluon for Hopper.

A consumer takes the softmax of one tile of keys while the tensor cores multiply the last tile's weights by its values.
Logits and `LSE` are in units of log 2.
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
    Buffer,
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
from headrace.kernels.attention.rope_gluon import Place, Rope, load_factors, load_tile, norm_rope
from headrace.kernels.common_triton import LOG2_E


@gluon.jit
def _softmax(scores: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, scale: gl.tensor) -> tuple[gl.tensor, ...]:
    """A tile's weights, the new maxima and sums, and the factor of the earlier tiles' result."""
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    p = gl.exp2(scores * scale - new_max[:, None])
    rescale = gl.exp2(row_max - new_max)
    return p, new_max, row_sum * rescale + gl.sum(p, 1), rescale


@gluon.jit
def _scale_rows(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return x * gl.convert_layout(factor, row_layout(x.shape[1]), assert_trivial=True)[:, None]


@gluon.jit
def _consume(
    shared: Shared,
    mask: Mask,
    rope: Rope,
    queries: Buffer,
    SINKS: gl.tensor,
    OUT: Descriptor,
    LSE: gl.tensor,
    scale: gl.tensor,
    PACKS: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    PACK: gl.constexpr = OUT.block_shape[1]
    D: gl.constexpr = OUT.block_shape[2]
    INNER: gl.constexpr = shared.tiles.shape[1]
    qk_scale = scale * LOG2_E
    turn = 0
    streamed = 0  # The turn of the latest keys. Their values follow them.
    item = receive_item(shared, turn)
    while item < query_tiles(mask, PACK) * PACKS:
        outer, pack = locate(item, mask, PACK, PACKS)
        place = Place(outer + HALF * (ROWS // PACK), pack, mask.tokens)
        if rope.COS is not None:
            factors = load_factors(rope, place, PACK, D)
        begin, count = key_tiles(mask, outer, PACK, INNER)
        outer = place.outer
        bounds = query_bounds(mask, outer, PACK, INNER)
        # The maximum starts finite, since a query may see nothing of the first keys.
        row_max = gl.full([ROWS], -1e30, gl.float32, row_layout(INNER))
        row_sum = gl.zeros([ROWS], gl.float32, row_layout(INNER))
        if SINKS is not None:
            row_max = gl.load(SINKS + pack * PACK + gl.arange(0, ROWS, row_layout(INNER)) % PACK) * LOG2_E
            row_sum += 1
        if rope.COS is not None:
            receive(shared.stream, streamed)  # only to keep the loads of the factors early
            queries.index(HALF).store(norm_rope(load_tile(queries.index(HALF)), rope, factors, place, PACK))
        if D <= IN_REGISTERS:
            q = queries.index(HALF).load(operand_layout(INNER))
            fence_async_shared()
            release(shared.own, turn)
        else:
            q = queries.index(HALF)

        pending_scores = start_scores(q, shared.tiles.index(receive(shared.stream, streamed)))
        entry = key_entry(mask, begin, 0, INNER)
        scores = warpgroup_mma_wait(0, [pending_scores])
        release(shared.stream, streamed)
        p, row_max, row_sum, rescale = _softmax(masked(scores, mask, bounds, entry), row_max, row_sum, qk_scale)
        weights = as_operand(p, D)
        values = receive(shared.stream, streamed + 1)
        out = gl.zeros([ROWS, D], gl.float32, product_layout(D))
        for step in range(1, count):
            streamed += 2
            entry = key_entry(mask, begin, step, INNER)
            pending_scores = start_scores(q, shared.tiles.index(receive(shared.stream, streamed)))
            pending_out = warpgroup_mma(weights, shared.tiles.index(values), out, is_async=True)
            scores = warpgroup_mma_wait(1, [pending_scores])
            release(shared.stream, streamed)
            p, row_max, row_sum, rescale = _softmax(masked(scores, mask, bounds, entry), row_max, row_sum, qk_scale)
            values = receive(shared.stream, streamed + 1)
            out, weights, p = warpgroup_mma_wait(0, [pending_out, weights, p])
            release(shared.stream, streamed - 1)
            out = _scale_rows(out, rescale)
            weights = as_operand(p, D)
        pending_out = warpgroup_mma(weights, shared.tiles.index(values), out, is_async=True)
        out, weights = warpgroup_mma_wait(0, [pending_out, weights])
        release(shared.stream, streamed + 1)
        streamed += 2

        write(OUT, shared.results.index(HALF), _scale_rows(out, 1 / row_sum), outer, pack)
        gl.store(LSE + statistic_rows(mask, outer, pack, PACK, INNER), row_max + gl.log2(row_sum))
        if D > IN_REGISTERS:
            tma.store_wait(0)
            release(shared.own, turn)
        turn += 1
        item = receive_item(shared, turn)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tokens", "window", "width"])
def flash3_forward(
    Q: Descriptor,
    K: Descriptor,
    V: Descriptor,
    SINKS: gl.tensor,
    OUT: Descriptor,
    LSE: gl.tensor,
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
    queries = allocate(Q, CONSUMERS)
    shared = allocate_shared(Q, queries, K, SLOTS)
    OWN_BYTES: gl.constexpr = Q.block_type.nbytes
    gl.warp_specialize(
        [
            (_consume, (shared, mask, rope, queries, SINKS, OUT, LSE, scale, PACKS, 0)),
            (_consume, (shared, mask, rope, queries, SINKS, OUT, LSE, scale, PACKS, 1)),
            (produce, (shared, mask, TAKEN, (Q,), (queries,), None, (K, V), OWN_BYTES, PACKS, KV_HEADS)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
