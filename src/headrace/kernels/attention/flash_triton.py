"""Flash attention over packed documents: the three kernels that `documents.py` launches.

All rows form one line of T tokens, and tiles take no notice of where documents begin. A program owns OWN tokens of one
head, and walks over the tokens that they meet, OTHER at a time. Backward computes the scores twice, once for the
queries and once for the keys, so each gradient is summed by one program in one order.

A head of q or k has SIZE columns, held in two blocks of MAIN and REST, since a block's width is a power of two. An
operand is a tensor descriptor or a pointer. Logits and `LSE` [HEADS, T] are in units of log 2.
"""

import triton.language as tl

from headrace.kernels.common_triton import jit

LOG2_E = tl.constexpr(1.4426950408889634)


@jit
def _load(
    X: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
) -> tl.tensor:
    """[ROWS, WIDTH], from token `start` and column FIRST on. What lies outside the tensor is zero."""
    if isinstance(X, tl.tensor_descriptor):
        block = X.load([start, head * HEAD_STRIDE + FIRST])
    else:
        row, column = tl.arange(0, ROWS)[:, None], FIRST + tl.arange(0, WIDTH)[None, :]
        inside = (row < tokens - start) & ((column < SIZE) | (FIRST + WIDTH <= SIZE))
        corner = X + tl.cast(start, tl.int64) * TOKEN_STRIDE + head * HEAD_STRIDE
        block = tl.load(corner + (row * TOKEN_STRIDE + column), inside, 0.0)
    return block


@jit
def _store(
    X: tl.tensor,
    block: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    column = FIRST + tl.arange(0, block.shape[1])[None, :]
    at = X + (token.to(tl.int64)[:, None] * HEADS + head) * SIZE + column
    tl.store(at, block, (token[:, None] < tokens) & (column < SIZE))


@jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@jit
def _first_key(
    POSITIONS: tl.tensor, LENGTHS: tl.tensor, query: tl.tensor, tokens: tl.tensor, window: tl.tensor
) -> tl.tensor:
    """It never falls from one query to the next. Padding sees only itself."""
    query = tl.minimum(query, tokens - 1)
    return query - tl.where(tl.load(LENGTHS + query) > 0, tl.minimum(tl.load(POSITIONS + query), window - 1), 0)


@jit
def _last_query(
    POSITIONS: tl.tensor, LENGTHS: tl.tensor, key: tl.tensor, tokens: tl.tensor, window: tl.tensor
) -> tl.tensor:
    key = tl.minimum(key, tokens - 1)
    return key + tl.minimum(tl.maximum(tl.load(LENGTHS + key) - tl.load(POSITIONS + key), 1), window) - 1


@jit
def _hide(scores: tl.tensor, start: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Columns are the tokens from `start` on. Each row keeps those from its `first` to its `last`."""
    column = tl.arange(0, scores.shape[1])[None, :]
    return tl.where((column >= (first - start)[:, None]) & (column <= (last - start)[:, None]), scores, -float("inf"))


@jit(do_not_specialize=["tokens", "window"])
def attend(
    Q: tl.tensor,
    Q_REST: tl.tensor,
    K: tl.tensor,
    K_REST: tl.tensor,
    V: tl.tensor,
    SINKS: tl.tensor,
    OUT: tl.tensor,
    LSE: tl.tensor,
    POSITIONS: tl.tensor,
    LENGTHS: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    V_SIZE: tl.constexpr,
    V_BLOCK: tl.constexpr,
    V_TOKEN: tl.constexpr,
    V_HEAD: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    # Late queries have the most keys, so they go first.
    own, head = (tl.cdiv(tokens, OWN) - 1 - tl.program_id(0) // HEADS) * OWN, tl.program_id(0) % HEADS
    query, kv_head = own + tl.arange(0, OWN), head // (HEADS // KV_HEADS)
    first = _first_key(POSITIONS, LENGTHS, query, tokens, window)
    lowest = _first_key(POSITIONS, LENGTHS, own, tokens, window)
    highest = _first_key(POSITIONS, LENGTHS, own + OWN - 1, tokens, window)
    q = _load(Q, own, head, tokens, OWN, 0, MAIN, SIZE, HEADS * SIZE, SIZE)
    if REST:
        q_rest = _load(Q_REST, own, head, tokens, OWN, MAIN, REST, SIZE, HEADS * SIZE, SIZE)

    # The peak starts finite, since a query may see nothing of the first keys.
    peak, mass = tl.full([OWN], -1e30, tl.float32), tl.zeros([OWN], tl.float32)
    if SINKS is not None:
        peak, mass = tl.zeros_like(peak) + tl.load(SINKS + head) * LOG2_E, mass + 1
    out, factor = tl.zeros([OWN, V_BLOCK], tl.float32), scale * LOG2_E
    for start in range(lowest // OTHER * OTHER, tl.minimum(own + OWN, tokens), OTHER):
        k = _load(K, start, kv_head, tokens, OTHER, 0, MAIN, SIZE, KV_HEADS * SIZE, SIZE)
        scores = _dot(q, k.T, None)
        if REST:
            k_rest = _load(K_REST, start, kv_head, tokens, OTHER, MAIN, REST, SIZE, KV_HEADS * SIZE, SIZE)
            scores = _dot(q_rest, k_rest.T, scores)
        if (start < highest) | (start + OTHER - 1 > own):
            scores = _hide(scores, start, first, query)
        earlier, peak = peak, tl.maximum(peak, tl.max(scores, 1) * factor)
        p, shrink = tl.exp2(scores * factor - peak[:, None]), tl.exp2(earlier - peak)
        mass = mass * shrink + tl.sum(p, 1)
        v = _load(V, start, kv_head, tokens, OTHER, 0, V_BLOCK, V_SIZE, V_TOKEN, V_HEAD)
        out = _dot(p, v, out * shrink[:, None])
    _store(OUT, out * (1 / mass)[:, None], query, head, tokens, 0, V_SIZE, HEADS)
    tl.store(LSE + head * tokens + query, peak + tl.log2(mass), query < tokens)


@jit(do_not_specialize=["tokens", "window"])
def query_gradient(
    Q: tl.tensor,
    Q_REST: tl.tensor,
    K: tl.tensor,
    K_REST: tl.tensor,
    V: tl.tensor,
    DOUT: tl.tensor,
    OUT: tl.tensor,
    LSE: tl.tensor,
    DELTA: tl.tensor,
    DQ: tl.tensor,
    POSITIONS: tl.tensor,
    LENGTHS: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    V_SIZE: tl.constexpr,
    V_BLOCK: tl.constexpr,
    V_TOKEN: tl.constexpr,
    V_HEAD: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """Also writes `DELTA` [HEADS, T], the softmax's own term, which `key_gradient` reads."""
    own, head = (tl.cdiv(tokens, OWN) - 1 - tl.program_id(0) // HEADS) * OWN, tl.program_id(0) % HEADS
    query, kv_head = own + tl.arange(0, OWN), head // (HEADS // KV_HEADS)
    first = _first_key(POSITIONS, LENGTHS, query, tokens, window)
    lowest = _first_key(POSITIONS, LENGTHS, own, tokens, window)
    highest = _first_key(POSITIONS, LENGTHS, own + OWN - 1, tokens, window)
    lse = tl.load(LSE + head * tokens + query, query < tokens, 0.0)
    out = _load(OUT, own, head, tokens, OWN, 0, V_BLOCK, V_SIZE, HEADS * V_SIZE, V_SIZE)
    dout = _load(DOUT, own, head, tokens, OWN, 0, V_BLOCK, V_SIZE, HEADS * V_SIZE, V_SIZE)
    q = _load(Q, own, head, tokens, OWN, 0, MAIN, SIZE, HEADS * SIZE, SIZE)
    dq = tl.zeros([OWN, MAIN], tl.float32)
    if REST:
        q_rest = _load(Q_REST, own, head, tokens, OWN, MAIN, REST, SIZE, HEADS * SIZE, SIZE)
        dq_rest = tl.zeros([OWN, REST], tl.float32)
    delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(DELTA + head * tokens + query, delta, query < tokens)

    for start in range(lowest // OTHER * OTHER, tl.minimum(own + OWN, tokens), OTHER):
        k = _load(K, start, kv_head, tokens, OTHER, 0, MAIN, SIZE, KV_HEADS * SIZE, SIZE)
        v = _load(V, start, kv_head, tokens, OTHER, 0, V_BLOCK, V_SIZE, V_TOKEN, V_HEAD)
        scores = _dot(q, k.T, None)
        if REST:
            k_rest = _load(K_REST, start, kv_head, tokens, OTHER, MAIN, REST, SIZE, KV_HEADS * SIZE, SIZE)
            scores = _dot(q_rest, k_rest.T, scores)
        if (start < highest) | (start + OTHER - 1 > own):
            scores = _hide(scores, start, first, query)
        p = tl.exp2(scores * (scale * LOG2_E) - lse[:, None])
        dscores = p * (_dot(dout, v.T, None) - delta[:, None])
        dq = _dot(dscores, k, dq)
        if REST:
            dq_rest = _dot(dscores, k_rest, dq_rest)
    _store(DQ, dq * scale, query, head, tokens, 0, SIZE, HEADS)
    if REST:
        _store(DQ, dq_rest * scale, query, head, tokens, MAIN, SIZE, HEADS)


@jit(do_not_specialize=["tokens", "window"])
def order_keys(
    ORDER: tl.tensor,
    POSITIONS: tl.tensor,
    LENGTHS: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    OWN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists the tiles of keys, those with the most queries first. They are few, and a long one must not come last."""
    tile, others = tl.program_id(0), tl.arange(0, BLOCK)
    work = _last_query(POSITIONS, LENGTHS, tile * OWN + OWN - 1, tokens, window) - tile * OWN
    theirs = _last_query(POSITIONS, LENGTHS, others * OWN + OWN - 1, tokens, window) - others * OWN
    before = (others * OWN < tokens) & ((theirs > work) | ((theirs == work) & (others < tile)))
    tl.store(ORDER + tl.sum(before.to(tl.int32)), tile)


@jit(do_not_specialize=["tokens", "window"])
def key_gradient(
    Q: tl.tensor,
    Q_REST: tl.tensor,
    K: tl.tensor,
    K_REST: tl.tensor,
    V: tl.tensor,
    DOUT: tl.tensor,
    LSE: tl.tensor,
    DELTA: tl.tensor,
    ORDER: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    POSITIONS: tl.tensor,
    LENGTHS: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    V_SIZE: tl.constexpr,
    V_BLOCK: tl.constexpr,
    V_TOKEN: tl.constexpr,
    V_HEAD: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """The gradients of k and v, summed over the heads that share them. Rows of its scores are keys.

    Wide heads have no registers for both sums, and take one launch without `DK` and one without `DV`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    own, kv_head = tl.load(ORDER + tl.program_id(0) // KV_HEADS) * OWN, tl.program_id(0) % KV_HEADS
    key = own + tl.arange(0, OWN)
    last = _last_query(POSITIONS, LENGTHS, key, tokens, window)
    highest = _last_query(POSITIONS, LENGTHS, own + OWN - 1, tokens, window)
    k = _load(K, own, kv_head, tokens, OWN, 0, MAIN, SIZE, KV_HEADS * SIZE, SIZE)
    if DK is not None:
        v = _load(V, own, kv_head, tokens, OWN, 0, V_BLOCK, V_SIZE, V_TOKEN, V_HEAD)
    dk, dv = tl.zeros([OWN, MAIN], tl.float32), tl.zeros([OWN, V_BLOCK], tl.float32)
    if REST:
        k_rest = _load(K_REST, own, kv_head, tokens, OWN, MAIN, REST, SIZE, KV_HEADS * SIZE, SIZE)
        dk_rest = tl.zeros([OWN, REST], tl.float32)

    for step in range(tl.cdiv(highest + 1 - own, OTHER) * GROUP):
        start, head = own + step // GROUP * OTHER, kv_head * GROUP + step % GROUP
        query = start + tl.arange(0, OTHER)
        lse = tl.load(LSE + head * tokens + query, query < tokens, 0.0)
        delta = tl.load(DELTA + head * tokens + query, query < tokens, 0.0)
        q = _load(Q, start, head, tokens, OTHER, 0, MAIN, SIZE, HEADS * SIZE, SIZE)
        dout = _load(DOUT, start, head, tokens, OTHER, 0, V_BLOCK, V_SIZE, HEADS * V_SIZE, V_SIZE)
        scores = _dot(k, q.T, None)
        if REST:
            q_rest = _load(Q_REST, start, head, tokens, OTHER, MAIN, REST, SIZE, HEADS * SIZE, SIZE)
            scores = _dot(k_rest, q_rest.T, scores)
        scores = _hide(scores, start, key, last)  # Here, a branch around it costs more than it saves.
        p = tl.exp2(scores * (scale * LOG2_E) - lse[None, :])
        if DV is not None:
            dv = _dot(p, dout, dv)
        if DK is not None:
            dscores = p * (_dot(v, dout.T, None) - delta[None, :])
            dk = _dot(dscores, q, dk)
            if REST:
                dk_rest = _dot(dscores, q_rest, dk_rest)
    if DV is not None:
        _store(DV, dv, key, kv_head, tokens, 0, V_SIZE, KV_HEADS)
    if DK is not None:
        _store(DK, dk * scale, key, kv_head, tokens, 0, SIZE, KV_HEADS)
    if DK is not None and REST:
        _store(DK, dk_rest * scale, key, kv_head, tokens, MAIN, SIZE, KV_HEADS)
