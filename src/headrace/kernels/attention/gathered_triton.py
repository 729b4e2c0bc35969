"""The kernels that `sparse_attention_triton` launches. A program takes one query, and its tile's rows are heads.

`CHOSEN` [T, SLOTS] has the keys that it gathers from `KV` [C, KV_HEADS, WIDTH]. A head is held in blocks of MAIN and
REST, and logits and `LSE` [T, heads] are in units of log 2, as in `flash_triton`. `FACTORS` [T, KV_HEADS, 2, GROUP,
PADDED_SLOTS] has the gradient of the scores, and then the probabilities.
"""

import triton.language as tl

from headrace.kernels.attention.flash_triton import dot
from headrace.kernels.common_triton import LOG2_E, jit


@jit
def _load(ROWS: tl.tensor, valid: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, STOP: tl.constexpr) -> tl.tensor:
    """WIDTH columns from `first` on, of the rows at these addresses. Invalid rows and columns from STOP on are zero."""
    column = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(ROWS[:, None] + column, valid[:, None] & (column < STOP), 0.0)


@jit
def _store(ROWS: tl.tensor, block: tl.tensor, valid: tl.tensor, first: tl.tensor, STOP: tl.constexpr) -> None:
    column = first + tl.arange(0, block.shape[1])[None, :]
    tl.store(ROWS[:, None] + column, block, valid[:, None] & (column < STOP))


@jit
def _place(
    program: tl.tensor, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's query and KV head, and which of that head's GROUP query heads its rows are."""
    BLOCKS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    group = program // BLOCKS
    return (group // KV_HEADS).to(tl.int64), group % KV_HEADS, program % BLOCKS * HEADS + tl.arange(0, HEADS)


@jit
def _keys(CHOSEN: tl.tensor, start: tl.tensor, SLOTS: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    slot = start + tl.arange(0, KEYS)
    return tl.load(CHOSEN + slot, slot < SLOTS, -1).to(tl.int32)


@jit
def _list_end(CHOSEN: tl.tensor, SLOTS: tl.constexpr, ALL_SLOTS: tl.constexpr) -> tl.tensor:
    """The slot after a list's last key."""
    return tl.max(tl.where(_keys(CHOSEN, 0, SLOTS, ALL_SLOTS) >= 0, tl.arange(0, ALL_SLOTS) + 1, 0))


@jit
def gathered_forward(
    Q: tl.tensor,
    KV: tl.tensor,
    CHOSEN: tl.tensor,
    OUT: tl.tensor,
    LSE: tl.tensor,
    scale: tl.tensor,
    V_FIRST: tl.constexpr,
    V_DIM: tl.constexpr,
    V_BLOCK: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    ALL_SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    QK_DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    query, kv_head, member = _place(tl.program_id(0), GROUP, KV_HEADS, HEADS)
    row = (query * KV_HEADS + kv_head) * GROUP + member
    is_head = member < GROUP
    CHOSEN += query * SLOTS
    q = _load(Q + row * QK_DIM, is_head, 0, MAIN, QK_DIM)
    if REST:
        q_rest = _load(Q + row * QK_DIM, is_head, MAIN, REST, QK_DIM)

    row_max = tl.full([HEADS], -1e30, tl.float32)
    row_sum = tl.zeros([HEADS], tl.float32)
    out = tl.zeros([HEADS, V_BLOCK], tl.float32)
    qk_scale = scale * LOG2_E
    for start in range(0, _list_end(CHOSEN, SLOTS, ALL_SLOTS), KEYS):
        key = _keys(CHOSEN, start, SLOTS, KEYS)
        entries = KV + (key.to(tl.int64) * KV_HEADS + kv_head) * WIDTH
        k = _load(entries, key >= 0, 0, MAIN, QK_DIM)
        scores = dot(q, k.T, None)
        if REST:
            scores = dot(q_rest, _load(entries, key >= 0, MAIN, REST, QK_DIM).T, scores)
        scores = tl.where(key[None, :] >= 0, scores, -float("inf"))
        prev_max = row_max
        row_max = tl.maximum(row_max, tl.max(scores, 1) * qk_scale)
        p = tl.exp2(scores * qk_scale - row_max[:, None])
        rescale = tl.exp2(prev_max - row_max)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        v = k if V_FIRST == 0 and V_BLOCK == MAIN else _load(entries + V_FIRST, key >= 0, 0, V_BLOCK, V_DIM)
        out = dot(p, v, out * rescale[:, None])
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    _store(OUT + row * V_DIM, out * (1 / row_sum)[:, None], is_head, 0, V_DIM)
    tl.store(LSE + row, row_max + tl.log2(row_sum), is_head)


@jit
def softmax_delta(OUT: tl.tensor, DOUT: tl.tensor, DELTA: tl.tensor, V_DIM: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """The softmax's own term in the gradient of one head's scores."""
    column = tl.arange(0, BLOCK)
    index = tl.program_id(0).to(tl.int64) * V_DIM + column
    out = tl.load(OUT + index, column < V_DIM, 0.0).to(tl.float32)
    tl.store(DELTA + tl.program_id(0), tl.sum(out * tl.load(DOUT + index, column < V_DIM, 0.0).to(tl.float32)))


@jit
def gathered_factors(
    Q: tl.tensor,
    KV: tl.tensor,
    CHOSEN: tl.tensor,
    DOUT: tl.tensor,
    LSE: tl.tensor,
    DELTA: tl.tensor,
    FACTORS: tl.tensor,
    scale: tl.tensor,
    V_FIRST: tl.constexpr,
    V_DIM: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    QK_DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Writes the `FACTORS` of one tile of slots. It loops over the columns, as a GEMM does."""
    query, kv_head, member = _place(tl.program_id(1), GROUP, KV_HEADS, HEADS)
    row = (query * KV_HEADS + kv_head) * GROUP + member
    is_head = member < GROUP
    start = tl.program_id(0) * KEYS
    key = _keys(CHOSEN + query * SLOTS, start, SLOTS, KEYS)
    entries = KV + (key.to(tl.int64) * KV_HEADS + kv_head) * WIDTH
    scores = tl.zeros([HEADS, KEYS], tl.float32)
    dp = tl.zeros([HEADS, KEYS], tl.float32)
    DIM: tl.constexpr = QK_DIM if QK_DIM > V_DIM else V_DIM
    for first in range(0, tl.where(tl.max(key) >= 0, DIM, 0), COLUMNS):
        k = _load(entries, key >= 0, first, COLUMNS, DIM)
        v = k if V_FIRST == 0 else _load(entries + V_FIRST, key >= 0, first, COLUMNS, V_DIM)
        scores = dot(_load(Q + row * QK_DIM, is_head, first, COLUMNS, QK_DIM), k.T, scores)
        dp = dot(_load(DOUT + row * V_DIM, is_head, first, COLUMNS, V_DIM), v.T, dp)
    lse = tl.load(LSE + row, is_head, 0.0)
    p = tl.exp2(tl.where(key[None, :] >= 0, scores * (scale * LOG2_E) - lse[:, None], -float("inf")))
    dscores = p * (dp - tl.load(DELTA + row, is_head, 0.0)[:, None]) * scale
    factors = FACTORS + (2 * row - member) * PADDED_SLOTS
    _store(factors, dscores, is_head, start, PADDED_SLOTS)
    _store(factors + GROUP * PADDED_SLOTS, p, is_head, start, PADDED_SLOTS)


@jit
def gathered_dq(
    FACTORS: tl.tensor,
    KV: tl.tensor,
    CHOSEN: tl.tensor,
    DQ: tl.tensor,
    PADDED_SLOTS: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    ALL_SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    QK_DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The gradient of q. In one kernel with `gathered_factors`, it would spill registers."""
    query, kv_head, member = _place(tl.program_id(0), GROUP, KV_HEADS, HEADS)
    row = (query * KV_HEADS + kv_head) * GROUP + member
    is_head = member < GROUP
    CHOSEN += query * SLOTS
    dq = tl.zeros([HEADS, MAIN], tl.float32)
    if REST:
        dq_rest = tl.zeros([HEADS, REST], tl.float32)
    for start in range(0, _list_end(CHOSEN, SLOTS, ALL_SLOTS), KEYS):
        key = _keys(CHOSEN, start, SLOTS, KEYS)
        entries = KV + (key.to(tl.int64) * KV_HEADS + kv_head) * WIDTH
        dscores = _load(FACTORS + (2 * row - member) * PADDED_SLOTS, is_head, start, KEYS, PADDED_SLOTS)
        dq = dot(dscores, _load(entries, key >= 0, 0, MAIN, QK_DIM), dq)
        if REST:
            dq_rest = dot(dscores, _load(entries, key >= 0, MAIN, REST, QK_DIM), dq_rest)
    _store(DQ + row * QK_DIM, dq, is_head, 0, QK_DIM)
    if REST:
        _store(DQ + row * QK_DIM, dq_rest, is_head, MAIN, QK_DIM)


@jit
def sum_terms(
    TERMS: tl.tensor,
    ORDER: tl.tensor,
    BOUNDS: tl.tensor,
    DKV: tl.tensor,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds one key's terms to some columns of its gradient. `BOUNDS` has its range of `ORDER`, which has its slots."""
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    entry = tl.program_id(0) // BLOCKS
    column = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    begin = tl.load(BOUNDS + entry // KV_HEADS)
    end = tl.load(BOUNDS + entry // KV_HEADS + 1)
    if begin < end:
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(begin, end, ROWS):
            index = start + tl.arange(0, ROWS)
            slot = tl.load(ORDER + index, index < end, 0).to(tl.int32)
            row = (slot // SLOTS * KV_HEADS + entry % KV_HEADS) * PADDED_SLOTS + slot % SLOTS
            mask = (index < end)[:, None] & (column < WIDTH)[None, :]
            sums += tl.load(TERMS + row.to(tl.int64)[:, None] * WIDTH + column[None, :], mask, 0.0).to(tl.float32)
        gradient = DKV + entry.to(tl.int64) * WIDTH + column
        tl.store(gradient, tl.load(gradient, column < WIDTH) + tl.sum(sums, 0), column < WIDTH)
