"""The mask of `flash_triton`, and the tiles that a program must visit under it.

In flat rows, a query sees one run of keys, and a key is seen by one run of queries. A loop then needs only its bounds.

On trees, or with `EARLIER` queries, a loop follows its row of `TILES` [programs, width], as in FlexAttention (Dong et
al., 2024). A row has its number of entries, and then each entry: twice a tile's index, plus 1 if it needs the mask.
`POSITIONS` is then None unless there is a window.

Where an indexer has chosen among the keys, `CHOICE` [words, T] has a bit for each pair, 32 in a word. A program's token
has a column of words. That is a ring, which is just long enough for the tokens that it may meet.
"""

import triton.language as tl

from headrace.kernels.common_triton import jit


@jit
def first_key(
    POSITIONS: tl.tensor, SIZES: tl.tensor, query: tl.tensor, tokens: tl.tensor, window: tl.tensor
) -> tl.tensor:
    """The first key that a query of flat rows sees. It never falls from one query to the next."""
    query = tl.minimum(query, tokens - 1)
    has_parent = tl.load(SIZES + tl.maximum(query - 1, 0)) > 1  # Padding sees only itself.
    return query - tl.where(has_parent, tl.minimum(tl.load(POSITIONS + query), window - 1), 0)


@jit
def last_query(SIZES: tl.tensor, key: tl.tensor, tokens: tl.tensor, window: tl.tensor) -> tl.tensor:
    """The last query that sees a key of flat rows. It never falls from one key to the next."""
    key = tl.minimum(key, tokens - 1)
    return key + tl.minimum(tl.load(SIZES + key), window) - 1


@jit
def query_range(SIZES: tl.tensor, EARLIER: tl.tensor, key: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first and the last query that would see a key without a window. Past the last token there are none."""
    first = key
    if EARLIER is not None:
        first -= tl.load(EARLIER + key, key < tokens, 0)
    return first, key + tl.load(SIZES + key, key < tokens, 0) - 1


@jit
def depth(POSITIONS: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.load(POSITIONS + token, token < tokens, 0)


@jit
def apply_mask(scores: tl.tensor, start: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Masks scores whose columns are the tokens from `start` on. Each row keeps those from `first` to `last`."""
    column = tl.arange(0, scores.shape[1])[None, :]
    return tl.where((column >= (first - start)[:, None]) & (column <= (last - start)[:, None]), scores, -float("inf"))


@jit
def apply_tree_mask(
    scores: tl.tensor,
    start: tl.tensor,
    query: tl.tensor,
    POSITIONS: tl.tensor,
    SIZES: tl.tensor,
    EARLIER: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
) -> tl.tensor:
    """Masks scores whose rows are queries, and whose columns are the keys from `start` on."""
    query = tl.minimum(query, tokens - 1)[:, None]
    # Counted from `start`, the keys are constants, which spares registers and each load's address.
    key = tl.arange(0, scores.shape[1])[None, :]
    first, last = query_range(SIZES + start, None if EARLIER is None else EARLIER + start, key, tokens - start)
    visible = (first <= query - start) & (query - start <= last)
    if POSITIONS is not None:
        visible &= tl.load(POSITIONS + query) - window < depth(POSITIONS + start, key, tokens - start)
    return tl.where(visible, scores, -float("inf"))


@jit
def apply_choice(
    scores: tl.tensor, start: tl.tensor, row: tl.tensor, CHOICE: tl.tensor, tokens: tl.tensor, words: tl.tensor
) -> tl.tensor:
    """Masks the pairs that were not chosen. `start` is a multiple of the number of columns, which is at most 64."""
    CHOICE += tl.minimum(row, tokens - 1)
    stride = tokens.to(tl.int64)  # A tree of 2^18 tokens has more than 2^31 words.
    column = tl.arange(0, scores.shape[1])[None, :]
    bits = (tl.load(CHOICE + start // 32 % words * stride) >> start % 32)[:, None]
    if scores.shape[1] > 32:
        bits = tl.where(column < 32, bits, tl.load(CHOICE + (start // 32 + 1) % words * stride)[:, None])
    return tl.where((bits >> column % 32) & 1 != 0, scores, -float("inf"))


@jit(do_not_specialize=["tokens", "words"])
def mark_choice(
    CHOICE: tl.tensor,
    CHOSEN: tl.tensor,
    tokens: tl.tensor,
    words: tl.tensor,
    BY_KEY: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sets the bits of one query's `CHOSEN` keys."""
    slot = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(CHOSEN + tl.program_id(0).to(tl.int64) * SLOTS + slot, slot < SLOTS, -1).to(tl.int32)
    query = tl.zeros_like(key) + tl.program_id(0)
    own = key if BY_KEY else query
    other = query if BY_KEY else key
    tl.atomic_or(CHOICE + other // 32 % words * tokens.to(tl.int64) + own, 1 << (other & 31), key >= 0, sem="relaxed")


@jit
def tile_list(TILES: tl.tensor, tile: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The address of a tile's first entry, and its number of entries."""
    row = TILES + tile.to(tl.int64) * width
    return row + 1, tl.load(row)


@jit(do_not_specialize=["tokens", "window", "width", "behind", "ahead"])
def list_tiles(
    TILES: tl.tensor,
    SHALLOWEST: tl.tensor,
    POSITIONS: tl.tensor,
    SIZES: tl.tensor,
    EARLIER: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    width: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    BY_KEY: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists the tiles that one tile of queries sees, or that see one tile of keys, as far as `width` has room.

    They lie at most `behind` tokens before it and `ahead` after it. `SHALLOWEST` [T] is the least position from the
    start of each query's tile up to that query. Lists by key ask for the mask everywhere.
    """
    outer = tl.program_id(0) * OUTER
    row = TILES + tl.program_id(0).to(tl.int64) * width
    count = 0
    end = tl.cdiv(tl.minimum(outer + OUTER + ahead, tokens), INNER)
    for first_tile in range(tl.maximum(outer - behind, 0) // INNER, end, BLOCK):
        tile = first_tile + tl.arange(0, BLOCK)
        if BY_KEY:
            key = outer + tl.arange(0, OUTER)[None, :]
            low = tile[:, None] * INNER
            high = tl.minimum(low + INNER, tokens) - 1
        else:
            key = tile[:, None] * INNER + tl.arange(0, INNER)[None, :]
            low = outer
            high = tl.minimum(low + OUTER, tokens) - 1
        first, last = query_range(SIZES, EARLIER, key, tokens)
        seen = (first <= high) & (last >= low)
        seen_by_all = (first <= low) & (last >= high)
        if POSITIONS is not None:
            too_deep = depth(POSITIONS, key, tokens) + window
            seen &= tl.load(SHALLOWEST + tl.minimum(last, high), seen, 0) < too_deep
            if not BY_KEY:
                seen_by_all &= tl.max(depth(POSITIONS, outer + tl.arange(0, OUTER), tokens)) < too_deep
        live = tl.max(seen.to(tl.int32), 1)
        masked = 1 if BY_KEY else 1 - tl.min(seen_by_all.to(tl.int32), 1)
        slot = count + tl.cumsum(live, 0)
        tl.store(row + slot, 2 * tile + masked, (live > 0) & (slot < width))
        count += tl.sum(live)
    tl.store(row, count)


@jit(do_not_specialize=["tokens", "window", "width"])
def order_key_tiles(
    ORDER: tl.tensor,
    SIZES: tl.tensor,
    TILES: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    width: tl.tensor,
    OUTER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists the tiles of keys, those with the most queries first. They are few, and a long one must not come last."""
    tile = tl.program_id(0)
    others = tl.arange(0, BLOCK)
    if TILES is None:
        work = last_query(SIZES, tile * OUTER + OUTER - 1, tokens, window) - tile * OUTER
        others_work = last_query(SIZES, others * OUTER + OUTER - 1, tokens, window) - others * OUTER
    else:
        work = tile_list(TILES, tile, width)[1]
        others_work = tile_list(TILES, tl.minimum(others, (tokens - 1) // OUTER), width)[1]
    before = (others * OUTER < tokens) & ((others_work > work) | ((others_work == work) & (others < tile)))
    tl.store(ORDER + tl.sum(before.to(tl.int32)), tile)
