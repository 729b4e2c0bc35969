"""What the Gluon kernels that own queries share: the queue of work, the producer and the mask.

An *item* of work is one pack's tile of 128 rows, half for each consumer. A program stays on its multiprocessor, and its
producer takes items from a counter, and loads the next one while the consumers finish the last. No result depends on
which program takes an item.

In flat rows, tiles of keys begin at the item's first key. On trees they follow the lists of `flash_mask_triton`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from headrace.kernels.attention.flash_mask_triton import first_key, tile_list
from headrace.kernels.attention.ring_gluon import (
    CONSUMERS,
    ROWS,
    Buffer,
    Descriptor,
    Ring,
    acquire,
    allocate,
    column_parts,
    fetch,
    keep_run,
    keep_within,
    make_ring,
    receive,
    row_layout,
)

# Up to this head size, a consumer holds its own operands in registers, which frees their buffers for the next item.
# Beware of ptxas 12: if a loop's product has such an operand, and a later product of the same shape has a new one,
# it gives both the same registers, and the next iteration is wrong. So products must differ in shape, or be in flight
# together. `tests/kernels/sass.py` checks the machine code.
IN_REGISTERS = gl.constexpr(128)


class Mask(NamedTuple):
    POSITIONS: gl.tensor
    SIZES: gl.tensor
    TILES: gl.tensor
    tokens: gl.tensor
    window: gl.tensor
    width: gl.tensor


class Shared(NamedTuple):
    """A program's shared memory, apart from its item's own operands."""

    own: Ring  # It has one slot, for the item and its own operands.
    item: Buffer
    stream: Ring  # A turn is a tile of keys or of values.
    tiles: Buffer
    results: Buffer


@gluon.jit
def allocate_shared(Q: Descriptor, queries: Buffer, K: Descriptor, SLOTS: gl.constexpr) -> Shared:
    item = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    results = allocate(Q, CONSUMERS) if Q.block_shape[2] <= IN_REGISTERS else queries
    return Shared(make_ring(1), item, make_ring(SLOTS), allocate(K, SLOTS), results)


@gluon.jit
def query_tiles(mask: Mask, PACK: gl.constexpr) -> gl.tensor:
    return gl.cdiv(mask.tokens, CONSUMERS * ROWS // PACK)


@gluon.jit
def locate(item: gl.tensor, mask: Mask, PACK: gl.constexpr, PACKS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """An item's first token and its pack. The first tokens have the fewest keys, so they come last."""
    return (query_tiles(mask, PACK) - 1 - item // PACKS) * (CONSUMERS * ROWS // PACK), item % PACKS


@gluon.jit
def statistic_rows(mask: Mask, outer: gl.tensor, pack: gl.tensor, PACK: gl.constexpr, INNER: gl.constexpr) -> gl.tensor:
    """The places of a consumer's rows in `LSE` and `DELTA`, which hold whole tiles of each pack."""
    return pack * query_tiles(mask, PACK) * (CONSUMERS * ROWS) + outer * PACK + gl.arange(0, ROWS, row_layout(INNER))


@gluon.jit
def key_tiles(mask: Mask, outer: gl.tensor, PACK: gl.constexpr, INNER: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """An item's first key, or on trees its list, and its number of tiles of keys. It has at least one."""
    OUTER: gl.constexpr = CONSUMERS * ROWS // PACK
    if mask.TILES is None:
        begin = first_key(mask.POSITIONS, mask.SIZES, outer, mask.tokens, mask.window)
        return begin, gl.cdiv(gl.minimum(outer + OUTER, mask.tokens) - begin, INNER)
    else:
        return tile_list(mask.TILES, outer // OUTER, mask.width)


@gluon.jit
def key_entry(mask: Mask, begin: gl.tensor, step: gl.tensor, INNER: gl.constexpr) -> gl.tensor:
    """A step's first key, or on trees its entry in the list."""
    return begin + step * INNER if mask.TILES is None else gl.load(begin + step)


@gluon.jit
def query_bounds(mask: Mask, outer: gl.tensor, PACK: gl.constexpr, INNER: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Each row's query. In flat rows also its first key, and the first and the last key that all rows see."""
    query = gl.minimum(outer + gl.arange(0, ROWS, row_layout(INNER)) // PACK, mask.tokens - 1)
    if mask.TILES is None:
        first = first_key(mask.POSITIONS, mask.SIZES, query, mask.tokens, mask.window)
        highest = first_key(mask.POSITIONS, mask.SIZES, outer + ROWS // PACK - 1, mask.tokens, mask.window)
        return query, first, highest, outer
    else:
        return (query,)


@gluon.jit
def masked(scores: gl.tensor, mask: Mask, bounds: gl.tuple, entry: gl.tensor) -> gl.tensor:
    INNER: gl.constexpr = scores.shape[1]
    if mask.TILES is None:
        query, first, highest, outer = bounds
        if (entry < highest) | (entry + INNER - 1 > outer):
            scores = keep_run(scores, first - entry, query + 1 - first)
    elif entry & 1:
        start = (entry >> 1) * INNER
        lane, constant = column_parts(scores)
        subtree = gl.load(mask.SIZES + start + lane + constant, constant < mask.tokens - start - lane, 0)
        scores = keep_within(scores, (bounds[0] - start)[:, None] - lane - constant, subtree)
    return scores


@gluon.jit
def receive_item(shared: Shared, turn: gl.tensor) -> gl.tensor:
    receive(shared.own, turn)
    return gl.max(shared.item.load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _post_item(shared: Shared, turn: gl.tensor, item: gl.tensor) -> Buffer:
    barrier = acquire(shared.own, turn)[1]
    shared.item.store(gl.full([1], item, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    return barrier


@gluon.jit
def _stream(
    shared: Shared, turn: gl.tensor, X: Descriptor, token: gl.tensor, pack: gl.tensor, PACK: gl.constexpr
) -> gl.tensor:
    slot, barrier = acquire(shared.stream, turn)
    mbarrier.expect(barrier, X.block_type.nbytes)
    fetch(X, shared.tiles.index(slot), barrier, token, pack, PACK)
    return turn + 1


@gluon.jit
def produce(
    shared: Shared,
    mask: Mask,
    TAKEN: gl.tensor,
    OWN: gl.tuple,
    buffers: gl.tuple,
    OUT: Descriptor,
    STREAMED: gl.tuple,
    OWN_BYTES: gl.constexpr,
    PACKS: gl.constexpr,
    KV_HEADS: gl.constexpr,
) -> None:
    """Copies each item's `OWN` operands to `buffers`, and streams its halves of any `OUT`, then its keys and values.

    An item past the last one tells the consumers to stop.
    """
    PACK: gl.constexpr = OWN[0].block_shape[1]
    INNER: gl.constexpr = shared.tiles.shape[1]
    item = gl.program_id(0)
    turn = 0
    streamed = 0
    while item < query_tiles(mask, PACK) * PACKS:
        outer, pack = locate(item, mask, PACK, PACKS)
        begin, count = key_tiles(mask, outer, PACK, INNER)
        barrier = _post_item(shared, turn, item)
        mbarrier.expect(barrier, CONSUMERS * OWN_BYTES)
        for half in gl.static_range(CONSUMERS):
            for i in gl.static_range(len(OWN)):
                fetch(OWN[i], buffers[i].index(half), barrier, outer + half * (ROWS // PACK), pack, PACK)
        if OUT is not None:
            for half in gl.static_range(CONSUMERS):
                streamed = _stream(shared, streamed, OUT, outer + half * (ROWS // PACK), pack, PACK)
        item = gl.num_programs(0) + gl.atomic_add(TAKEN, 1, sem="relaxed")
        for step in range(count):
            entry = key_entry(mask, begin, step, INNER)
            start = entry if mask.TILES is None else (entry >> 1) * INNER
            for i in gl.static_range(len(STREAMED)):
                streamed = _stream(shared, streamed, STREAMED[i], start, pack // (PACKS // KV_HEADS), 1)
        turn += 1
    mbarrier.arrive(_post_item(shared, turn, item))
