"""The kernels that `chosen_attention_triton` launches. Their notation is that of `flash_triton`.

A pair's *lag* is the number of squares between its query's and its key's. `BITS` [lags, SQUARE / 32, T] has a bit for
each chosen pair, and is the whole mask. `WEIGHTS` and `DSCORES` are [squares of a chunk's queries, HEADS, lags, SQUARE
queries, SQUARE keys], seen as matrices of SQUARE columns. Only those squares are written and read that hold a pair of
one document.

On Hopper a GEMM that is in flight at the end of a loop's step must keep its operands. So only those of `chosen_dq` and
`chosen_dkv` are left so: they take both from shared memory, by loads that have no other use.
"""

import triton.language as tl

from headrace.kernels.attention import chosen_attention
from headrace.kernels.attention.flash_mask_triton import first_key, last_query
from headrace.kernels.attention.flash_triton import _load, _store, dot
from headrace.kernels.common_triton import LOG2_E, jit

SQUARE = tl.constexpr(chosen_attention.SQUARE)


@jit
def _in_square(token: tl.tensor) -> tl.tensor:
    return tl.cast(token, tl.int32) % SQUARE


@jit
def _word(query: tl.tensor, key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The offset of the row of `BITS` that has this pair."""
    lag = query // SQUARE - key // SQUARE
    return (lag * (SQUARE // 32) + _in_square(key) // 32).to(tl.int64) * tokens


@jit(do_not_specialize=["tokens", "span"])
def mark_chosen(
    BITS: tl.tensor,
    CHOSEN: tl.tensor,
    POSITIONS: tl.tensor,
    SIZES: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sets the bits of one query's keys. Padding may have chosen some that it does not see."""
    query = tl.program_id(0)
    slot = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(CHOSEN + query.to(tl.int64) * SLOTS + slot, slot < SLOTS, -1).to(tl.int32)
    seen = (key >= first_key(POSITIONS, SIZES, query, tokens, span)) & (key <= query)
    tl.atomic_or(BITS + _word(query, key, tokens) + query, 1 << (key & 31), seen, sem="relaxed")


@jit
def _is_chosen(
    BITS: tl.tensor, outer: tl.tensor, start: tl.tensor, tokens: tl.tensor, OUTER: tl.constexpr, INNER: tl.constexpr
) -> tl.tensor:
    """The mask of the queries from `outer` on and the keys from `start` on, which are at most 64."""
    BITS += _word(outer, start, tokens) + tl.minimum(outer + tl.arange(0, OUTER), tokens - 1)
    column = tl.arange(0, INNER)[None, :]
    bits = tl.load(BITS)[:, None]
    if INNER < 32:
        bits >>= start % 32
    if INNER > 32:
        bits = tl.where(column < 32, bits, tl.load(BITS + tokens)[:, None])
    # Bits 1 and 2 of a column are the thread's, and the others are constants. So a pair needs no shift of its own.
    return (bits >> (column & 6)) & (1 << (column & 25)) != 0


@jit
def _keys_of_square(
    POSITIONS: tl.tensor, SIZES: tl.tensor, query: tl.tensor, tokens: tl.tensor, span: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The start and the end of the whole squares of keys that this query's square sees."""
    corner = query // SQUARE * SQUARE
    return first_key(POSITIONS, SIZES, corner, tokens, span) // SQUARE * SQUARE, corner + SQUARE


@jit
def _head(
    X: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    return _load(X, start, head, tokens, ROWS, 0, BLOCK, DIM, HEADS * DIM, DIM)


@jit
def _corner(
    query: tl.tensor, key: tl.tensor, head: tl.tensor, first: tl.tensor, lags: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row and the column at which a pair is stored, in the chunk that starts with query `first`."""
    square = ((query - first) // SQUARE * HEADS + head) * lags + query // SQUARE - key // SQUARE
    return square * SQUARE + _in_square(query), _in_square(key)


@jit
def _addresses(X: tl.tensor, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    corner = X + row.to(tl.int64) * SQUARE + column // COLUMNS * COLUMNS  # which tells the compiler its alignment
    return corner + (tl.arange(0, ROWS)[:, None] * SQUARE + tl.arange(0, COLUMNS)[None, :])


@jit
def _load_pairs(X: tl.tensor, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    if isinstance(X, tl.tensor_descriptor):
        pairs = X.load([row, column])
    else:
        pairs = tl.load(_addresses(X, row, column, ROWS, KEYS))
    return pairs


@jit
def _store_pairs(X: tl.tensor, row: tl.tensor, column: tl.tensor, pairs: tl.tensor) -> None:
    if isinstance(X, tl.tensor_descriptor):
        X.store([row, column], pairs.to(X.dtype))
    else:
        tl.store(_addresses(X, row, column, pairs.shape[0], pairs.shape[1]), pairs)


@jit
def _into_registers(x: tl.tensor) -> tl.tensor:
    """x as the product of a GEMM, which is the only operand that Triton keeps in registers through a loop."""
    row = tl.arange(0, x.shape[0])
    return dot(tl.where(row[:, None] == row[None, :], 1.0, 0.0), x, None).to(x.dtype)


@jit(do_not_specialize=["tokens", "span"])
def chosen_forward(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    BITS: tl.tensor,
    OUT: tl.tensor,
    LSE: tl.tensor,
    POSITIONS: tl.tensor,
    SIZES: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """The online softmax of some queries of one head."""
    # Late queries have the most keys, so they go first.
    outer = (tl.cdiv(tokens, OUTER) - 1 - tl.program_id(0) // HEADS) * OUTER
    head = tl.program_id(0) % HEADS
    kv_head = head // (HEADS // KV_HEADS)
    q = _head(Q, outer, head, tokens, OUTER, HEADS, DIM, BLOCK)
    row_max = tl.full([OUTER], -1e30, tl.float32)
    row_sum = tl.zeros([OUTER], tl.float32)
    out = tl.zeros([OUTER, BLOCK], tl.float32)
    qk_scale = scale * LOG2_E
    for start in range(first_key(POSITIONS, SIZES, outer, tokens, span) // INNER * INNER, outer + OUTER, INNER):
        chosen = _is_chosen(BITS, outer, start, tokens, OUTER, INNER)
        scores = dot(q, _head(K, start, kv_head, tokens, INNER, KV_HEADS, DIM, BLOCK).T, None)
        scores = tl.where(chosen, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * qk_scale)
        weights = tl.exp2(scores * qk_scale - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        out = dot(weights, _head(V, start, kv_head, tokens, INNER, KV_HEADS, DIM, BLOCK), out * rescale[:, None])
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # Padding may have chosen nothing.
    query = outer + tl.arange(0, OUTER)
    _store(OUT, out * (1 / row_sum)[:, None], query, head, tokens, 0, DIM, HEADS)
    tl.store(LSE + head * tokens + query, row_max + tl.log2(row_sum), query < tokens)


@jit(do_not_specialize=["first", "lags", "tokens", "span"])
def chosen_pairs(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    DOUT: tl.tensor,
    OUT: tl.tensor,
    LSE: tl.tensor,
    BITS: tl.tensor,
    WEIGHTS: tl.tensor,
    DSCORES: tl.tensor,
    first: tl.tensor,
    lags: tl.tensor,
    POSITIONS: tl.tensor,
    SIZES: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Writes `WEIGHTS` and `DSCORES` for some queries of one head."""
    head = tl.program_id(0)
    outer = first + tl.program_id(1) * OUTER
    kv_head = head // (HEADS // KV_HEADS)
    query = outer + tl.arange(0, OUTER)
    lse = tl.load(LSE + head * tokens + query, query < tokens, float("inf"))
    dout = _head(DOUT, outer, head, tokens, OUTER, HEADS, DIM, BLOCK)
    IN_REGISTERS: tl.constexpr = OUTER == SQUARE  # Two such tiles would leave no shared memory to the keys.
    if IN_REGISTERS:
        dout = _into_registers(dout)
    delta = tl.sum(dout.to(tl.float32) * _head(OUT, outer, head, tokens, OUTER, HEADS, DIM, BLOCK).to(tl.float32), 1)
    q = _head(Q, outer, head, tokens, OUTER, HEADS, DIM, BLOCK)
    if IN_REGISTERS:
        q = _into_registers(q)
    begin, end = _keys_of_square(POSITIONS, SIZES, outer, tokens, span)
    for start in tl.range(begin, end, INNER, num_stages=STAGES):  # Stated here, it covers `BITS` too.
        row, column = _corner(outer, start, head, first, lags, HEADS)
        chosen = _is_chosen(BITS, outer, start, tokens, OUTER, INNER)
        scores = dot(q, _head(K, start, kv_head, tokens, INNER, KV_HEADS, DIM, BLOCK).T, None)
        weights = tl.where(chosen, tl.exp2(scores * (scale * LOG2_E) - lse[:, None]), 0.0)
        _store_pairs(WEIGHTS, row, column, weights)
        dweights = dot(dout, _head(V, start, kv_head, tokens, INNER, KV_HEADS, DIM, BLOCK).T, None)
        _store_pairs(DSCORES, row, column, weights * (dweights - delta[:, None]))


@jit(do_not_specialize=["first", "lags", "tokens", "span"])
def chosen_dq(
    DSCORES: tl.tensor,
    K: tl.tensor,
    DQ: tl.tensor,
    first: tl.tensor,
    lags: tl.tensor,
    POSITIONS: tl.tensor,
    SIZES: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """The gradient of some queries of one head."""
    head = tl.program_id(0)
    outer = first + tl.program_id(1) * OUTER
    dq = tl.zeros([OUTER, BLOCK], tl.float32)
    begin, end = _keys_of_square(POSITIONS, SIZES, outer, tokens, span)
    for start in range(begin, end, INNER):
        row, column = _corner(outer, start, head, first, lags, HEADS)
        k = _head(K, start, head // (HEADS // KV_HEADS), tokens, INNER, KV_HEADS, DIM, BLOCK)
        dq = dot(_load_pairs(DSCORES, row, column, OUTER, INNER), k, dq)
    _store(DQ, dq * scale, outer + tl.arange(0, OUTER), head, tokens, 0, DIM, HEADS)


@jit(do_not_specialize=["lowest", "stop", "first", "lags", "tokens", "span"])
def chosen_dkv(
    DSCORES: tl.tensor,
    WEIGHTS: tl.tensor,
    Q: tl.tensor,
    DOUT: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    lowest: tl.tensor,
    stop: tl.tensor,
    first: tl.tensor,
    lags: tl.tensor,
    POSITIONS: tl.tensor,
    SIZES: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Adds the terms of the queries from `first` to `stop` to `DK`, unscaled, or `DV`. Keys count from `lowest`."""
    outer = lowest + tl.program_id(1) * OUTER
    corner = outer // SQUARE * SQUARE
    begin = tl.maximum(corner, first)
    end = tl.minimum((last_query(SIZES, corner + SQUARE - 1, tokens, span) // SQUARE + 1) * SQUARE, stop)
    if begin >= end:
        return
    if tl.program_id(0) % 2 == 0:
        PAIRS, X, SUMS = DSCORES, Q, DK
    else:
        PAIRS, X, SUMS = WEIGHTS, DOUT, DV
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0) // 2
    total = tl.zeros([OUTER, BLOCK], tl.float32)
    for step in range((end - begin) // INNER * GROUP):
        start = begin + step // GROUP * INNER
        head = kv_head * GROUP + step % GROUP
        row, column = _corner(start, outer, head, first, lags, HEADS)
        x = _head(X, start, head, tokens, INNER, HEADS, DIM, BLOCK)
        total = dot(_load_pairs(PAIRS, row, column, INNER, OUTER).T, x, total)
    total += _head(SUMS, outer, kv_head, tokens, OUTER, KV_HEADS, DIM, BLOCK)
    _store(SUMS, total, outer + tl.arange(0, OUTER), kv_head, tokens, 0, DIM, KV_HEADS)
