"""FlashAttention-2 (Dao, 2023) over packed examples: the kernels that `varlen_attention_triton` launches.

All sequences form one line of T tokens, and tiles take no notice of where examples begin. A program owns OUTER tokens
of one head, and loops over the tokens that they meet, INNER at a time. Backward computes the scores twice, once for the
queries and once for the keys, so each gradient is summed by one program in one order. `flash_mask_triton` says
which tokens meet.

A head of q or k has QK_DIM columns, held in two blocks of MAIN and REST, since a block's width is a power of two. An
operand is a tensor descriptor or a pointer. Logits and `LSE` [HEADS, T] are in units of log 2.
"""

import triton.language as tl

from headrace.kernels.attention.flash_mask_triton import (
    apply_choice,
    apply_mask,
    apply_tree_mask,
    depth,
    first_key,
    last_query,
    query_range,
    tile_list,
)
from headrace.kernels.common_triton import LOG2_E, jit


@jit
def _load(
    X: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    QK_DIM: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
) -> tl.tensor:
    """A block [ROWS, WIDTH], from token `start` and column FIRST on. What lies outside the tensor is zero."""
    if isinstance(X, tl.tensor_descriptor):
        block = X.load([start, head * HEAD_STRIDE + FIRST])
    else:
        row = tl.arange(0, ROWS)[:, None]
        column = FIRST + tl.arange(0, WIDTH)[None, :]
        mask = (row < tokens - start) & ((column < QK_DIM) | (FIRST + WIDTH <= QK_DIM))
        corner = X + tl.cast(start, tl.int64) * TOKEN_STRIDE + head * HEAD_STRIDE
        block = tl.load(corner + (row * TOKEN_STRIDE + column), mask, 0.0)
    return block


@jit
def _store(
    X: tl.tensor,
    block: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    FIRST: tl.constexpr,
    QK_DIM: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    column = FIRST + tl.arange(0, block.shape[1])[None, :]
    ptrs = X + (token.to(tl.int64)[:, None] * HEADS + head) * QK_DIM + column
    tl.store(ptrs, block, (token[:, None] < tokens) & (column < QK_DIM))


@jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, acc, input_precision="ieee")


@jit(do_not_specialize=["tokens", "window", "width", "words"])
def flash_forward(
    Q: tl.tensor,
    Q_REST: tl.tensor,
    K: tl.tensor,
    K_REST: tl.tensor,
    V: tl.tensor,
    SINKS: tl.tensor,
    OUT: tl.tensor,
    LSE: tl.tensor,
    POSITIONS: tl.tensor,
    SIZES: tl.tensor,
    EARLIER: tl.tensor,
    TILES: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    width: tl.tensor,
    CHOICE: tl.tensor,
    words: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QK_DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    V_DIM: tl.constexpr,
    V_BLOCK: tl.constexpr,
    V_TOKEN: tl.constexpr,
    V_HEAD: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    # Late queries have the most keys, so they go first.
    outer = (tl.cdiv(tokens, OUTER) - 1 - tl.program_id(0) // HEADS) * OUTER
    head = tl.program_id(0) % HEADS
    query = outer + tl.arange(0, OUTER)
    kv_head = head // (HEADS // KV_HEADS)
    if TILES is None:
        first = first_key(POSITIONS, SIZES, query, tokens, window)
        begin = first_key(POSITIONS, SIZES, outer, tokens, window) // INNER * INNER
        highest = first_key(POSITIONS, SIZES, outer + OUTER - 1, tokens, window)
        end = tl.minimum(outer + OUTER, tokens)
    else:
        entries, end = tile_list(TILES, outer // OUTER, width)
        begin = 0
    q = _load(Q, outer, head, tokens, OUTER, 0, MAIN, QK_DIM, HEADS * QK_DIM, QK_DIM)
    if REST:
        q_rest = _load(Q_REST, outer, head, tokens, OUTER, MAIN, REST, QK_DIM, HEADS * QK_DIM, QK_DIM)

    # The maximum starts finite, since a query may see nothing of the first keys.
    row_max = tl.full([OUTER], -1e30, tl.float32)
    row_sum = tl.zeros([OUTER], tl.float32)
    if SINKS is not None:
        row_max = tl.zeros_like(row_max) + tl.load(SINKS + head) * LOG2_E
        row_sum = row_sum + 1
    out = tl.zeros([OUTER, V_BLOCK], tl.float32)
    qk_scale = scale * LOG2_E
    for step in range(begin, end, INNER if TILES is None else 1):
        entry = 0 if TILES is None else tl.load(entries + step)
        start = step if TILES is None else (entry >> 1) * INNER
        k = _load(K, start, kv_head, tokens, INNER, 0, MAIN, QK_DIM, KV_HEADS * QK_DIM, QK_DIM)
        scores = dot(q, k.T, None)
        if REST:
            k_rest = _load(K_REST, start, kv_head, tokens, INNER, MAIN, REST, QK_DIM, KV_HEADS * QK_DIM, QK_DIM)
            scores = dot(q_rest, k_rest.T, scores)
        if TILES is None:
            if (start < highest) | (start + INNER - 1 > outer):
                scores = apply_mask(scores, start, first, query)
        elif entry & 1:
            scores = apply_tree_mask(scores, start, query, POSITIONS, SIZES, EARLIER, tokens, window)
        if CHOICE is not None:
            scores = apply_choice(scores, start, query, CHOICE, tokens, words)
        prev_max = row_max
        row_max = tl.maximum(row_max, tl.max(scores, 1) * qk_scale)
        p = tl.exp2(scores * qk_scale - row_max[:, None])
        rescale = tl.exp2(prev_max - row_max)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        v = _load(V, start, kv_head, tokens, INNER, 0, V_BLOCK, V_DIM, V_TOKEN, V_HEAD)
        out = dot(p, v, out * rescale[:, None])
    if CHOICE is not None:  # Padding may have chosen nothing.
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    _store(OUT, out * (1 / row_sum)[:, None], query, head, tokens, 0, V_DIM, HEADS)
    tl.store(LSE + head * tokens + query, row_max + tl.log2(row_sum), query < tokens)


@jit(do_not_specialize=["tokens", "window", "width", "words"])
def flash_backward_dq(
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
    SIZES: tl.tensor,
    EARLIER: tl.tensor,
    TILES: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    width: tl.tensor,
    CHOICE: tl.tensor,
    words: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QK_DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    V_DIM: tl.constexpr,
    V_BLOCK: tl.constexpr,
    V_TOKEN: tl.constexpr,
    V_HEAD: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """The gradient of q. It also writes `DELTA` [HEADS, T], the softmax's own term, for `flash_backward_dkv`."""
    outer = (tl.cdiv(tokens, OUTER) - 1 - tl.program_id(0) // HEADS) * OUTER
    head = tl.program_id(0) % HEADS
    query = outer + tl.arange(0, OUTER)
    kv_head = head // (HEADS // KV_HEADS)
    if TILES is None:
        first = first_key(POSITIONS, SIZES, query, tokens, window)
        begin = first_key(POSITIONS, SIZES, outer, tokens, window) // INNER * INNER
        highest = first_key(POSITIONS, SIZES, outer + OUTER - 1, tokens, window)
        end = tl.minimum(outer + OUTER, tokens)
    else:
        entries, end = tile_list(TILES, outer // OUTER, width)
        begin = 0
    lse = tl.load(LSE + head * tokens + query, query < tokens, 0.0)
    out = _load(OUT, outer, head, tokens, OUTER, 0, V_BLOCK, V_DIM, HEADS * V_DIM, V_DIM)
    dout = _load(DOUT, outer, head, tokens, OUTER, 0, V_BLOCK, V_DIM, HEADS * V_DIM, V_DIM)
    q = _load(Q, outer, head, tokens, OUTER, 0, MAIN, QK_DIM, HEADS * QK_DIM, QK_DIM)
    dq = tl.zeros([OUTER, MAIN], tl.float32)
    if REST:
        q_rest = _load(Q_REST, outer, head, tokens, OUTER, MAIN, REST, QK_DIM, HEADS * QK_DIM, QK_DIM)
        dq_rest = tl.zeros([OUTER, REST], tl.float32)
    delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(DELTA + head * tokens + query, delta, query < tokens)

    for step in range(begin, end, INNER if TILES is None else 1):
        entry = 0 if TILES is None else tl.load(entries + step)
        start = step if TILES is None else (entry >> 1) * INNER
        k = _load(K, start, kv_head, tokens, INNER, 0, MAIN, QK_DIM, KV_HEADS * QK_DIM, QK_DIM)
        v = _load(V, start, kv_head, tokens, INNER, 0, V_BLOCK, V_DIM, V_TOKEN, V_HEAD)
        scores = dot(q, k.T, None)
        if REST:
            k_rest = _load(K_REST, start, kv_head, tokens, INNER, MAIN, REST, QK_DIM, KV_HEADS * QK_DIM, QK_DIM)
            scores = dot(q_rest, k_rest.T, scores)
        if TILES is None:
            if (start < highest) | (start + INNER - 1 > outer):
                scores = apply_mask(scores, start, first, query)
        elif entry & 1:
            scores = apply_tree_mask(scores, start, query, POSITIONS, SIZES, EARLIER, tokens, window)
        if CHOICE is not None:
            scores = apply_choice(scores, start, query, CHOICE, tokens, words)
        p = tl.exp2(scores * (scale * LOG2_E) - lse[:, None])
        dscores = p * (dot(dout, v.T, None) - delta[:, None])
        dq = dot(dscores, k, dq)
        if REST:
            dq_rest = dot(dscores, k_rest, dq_rest)
    _store(DQ, dq * scale, query, head, tokens, 0, QK_DIM, HEADS)
    if REST:
        _store(DQ, dq_rest * scale, query, head, tokens, MAIN, QK_DIM, HEADS)


@jit(do_not_specialize=["tokens", "window", "width", "words"])
def flash_backward_dkv(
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
    SIZES: tl.tensor,
    EARLIER: tl.tensor,
    TILES: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    width: tl.tensor,
    CHOICE: tl.tensor,
    words: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QK_DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    V_DIM: tl.constexpr,
    V_BLOCK: tl.constexpr,
    V_TOKEN: tl.constexpr,
    V_HEAD: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """The gradients of k and v, summed over the heads that share them. Rows of its scores are keys.

    Wide heads have no registers for both sums, and take one launch without `DK` and one without `DV`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    outer = tl.load(ORDER + tl.program_id(0) // KV_HEADS) * OUTER
    kv_head = tl.program_id(0) % KV_HEADS
    key = outer + tl.arange(0, OUTER)
    # Without a window, the queries of a tile of keys are one run even on trees.
    TREE_WINDOW: tl.constexpr = TILES is not None and POSITIONS is not None
    if TILES is None:
        first = key
        last = last_query(SIZES, key, tokens, window)
        begin = outer
        count = tl.cdiv(last_query(SIZES, outer + OUTER - 1, tokens, window) + 1 - outer, INNER)
    else:
        first, last = query_range(SIZES, EARLIER, key, tokens)
        entries, count = tile_list(TILES, outer // OUTER, width)
        begin = (tl.load(entries) >> 1) * INNER
    if TREE_WINDOW:
        too_deep = depth(POSITIONS, key, tokens) + window
    k = _load(K, outer, kv_head, tokens, OUTER, 0, MAIN, QK_DIM, KV_HEADS * QK_DIM, QK_DIM)
    if DK is not None:
        v = _load(V, outer, kv_head, tokens, OUTER, 0, V_BLOCK, V_DIM, V_TOKEN, V_HEAD)
    dk = tl.zeros([OUTER, MAIN], tl.float32)
    dv = tl.zeros([OUTER, V_BLOCK], tl.float32)
    if REST:
        k_rest = _load(K_REST, outer, kv_head, tokens, OUTER, MAIN, REST, QK_DIM, KV_HEADS * QK_DIM, QK_DIM)
        dk_rest = tl.zeros([OUTER, REST], tl.float32)

    for step in range(count * GROUP):
        if TREE_WINDOW:  # Read in its own step, the entry would cost the pipeline a stage.
            start = begin
            upcoming = (step + 1) // GROUP
            begin = (tl.load(entries + upcoming, upcoming < count, 0) >> 1) * INNER
        else:
            start = begin + step // GROUP * INNER
        head = kv_head * GROUP + step % GROUP
        query = start + tl.arange(0, INNER)
        lse = tl.load(LSE + head * tokens + query, query < tokens, 0.0)
        delta = tl.load(DELTA + head * tokens + query, query < tokens, 0.0)
        q = _load(Q, start, head, tokens, INNER, 0, MAIN, QK_DIM, HEADS * QK_DIM, QK_DIM)
        dout = _load(DOUT, start, head, tokens, INNER, 0, V_BLOCK, V_DIM, HEADS * V_DIM, V_DIM)
        scores = dot(k, q.T, None)
        if REST:
            q_rest = _load(Q_REST, start, head, tokens, INNER, MAIN, REST, QK_DIM, HEADS * QK_DIM, QK_DIM)
            scores = dot(k_rest, q_rest.T, scores)
        scores = apply_mask(scores, start, first, last)  # Here, a branch around it costs more than it saves.
        if TREE_WINDOW:
            scores = tl.where(depth(POSITIONS, query, tokens)[None, :] < too_deep[:, None], scores, -float("inf"))
        if CHOICE is not None:
            scores = apply_choice(scores, start, key, CHOICE, tokens, words)
        p = tl.exp2(scores * (scale * LOG2_E) - lse[None, :])
        if DV is not None:
            dv = dot(p, dout, dv)
        if DK is not None:
            dscores = p * (dot(v, dout.T, None) - delta[None, :])
            dk = dot(dscores, q, dk)
            if REST:
                dk_rest = dot(dscores, q_rest, dk_rest)
    if DV is not None:
        _store(DV, dv, key, kv_head, tokens, 0, V_DIM, KV_HEADS)
    if DK is not None:
        _store(DK, dk * scale, key, kv_head, tokens, 0, QK_DIM, KV_HEADS)
    if DK is not None and REST:
        _store(DK, dk_rest * scale, key, kv_head, tokens, MAIN, QK_DIM, KV_HEADS)
