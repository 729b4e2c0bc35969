"""The kernels that `recurrence.py` launches. Chunks take no notice of where documents begin, so no shape varies.

A document's start only sets decays to zero. For the tokens i and j of a chunk, with the state S before it:

    kept[i, j]    what is left at i of that which j wrote
    carried[i]    what is left at i of S
    lasting[j]    what is left at the chunk's end of that which j wrote
    written       = inverse @ (strength * (v - carried * k @ S)), or strength * v without the delta rule
    inverse       = (1 + strength * kept * k @ k.T below the diagonal) ** -1

`dsolved` is the gradient of what `inverse` multiplies. `SUMS` [HEADS, T] are running sums of the decay in each chunk.
No product takes a transposed accumulator, which Triton 3.4 to 3.7 miscompiles on Hopper.
"""

import triton.language as tl

from headrace.kernels.common_triton import jit


@jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="ieee")


@jit
def _tokens(row: tl.tensor, chunk: tl.tensor, length: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Those of a chunk, and which of them the row has."""
    place = chunk * C + tl.arange(0, C)
    return row.to(tl.int64) * length + place, place < length


@jit
def _load(
    X: tl.tensor, token: tl.tensor, real: tl.tensor, column: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(X + token[:, None] * STRIDE + column[None, :], real[:, None] & (column[None, :] < SIZE), 0.0)


@jit
def _store(
    X: tl.tensor,
    block: tl.tensor,
    token: tl.tensor,
    real: tl.tensor,
    column: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    tl.store(X + token[:, None] * STRIDE + column[None, :], block, real[:, None] & (column[None, :] < SIZE))


@jit
def _square(X: tl.tensor, number: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The addresses of one of many [C, C] matrices."""
    return X + number.to(tl.int64) * (C * C) + tl.arange(0, C)[:, None] * C + tl.arange(0, C)[None, :]


@jit
def _kept(sums: tl.tensor, position: tl.tensor, C: tl.constexpr) -> tl.tensor:
    back = tl.arange(0, C)[:, None] - tl.arange(0, C)[None, :]
    return tl.exp(tl.where((back >= 0) & (back <= position[:, None]), sums[:, None] - sums[None, :], -float("inf")))


@jit
def _kept_transposed(sums: tl.tensor, position: tl.tensor, C: tl.constexpr) -> tl.tensor:
    back = tl.arange(0, C)[None, :] - tl.arange(0, C)[:, None]
    return tl.exp(tl.where((back >= 0) & (back <= position[None, :]), sums[None, :] - sums[:, None], -float("inf")))


@jit
def _decays(
    SUMS: tl.tensor, POSITIONS: tl.tensor, row: tl.tensor, chunk: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sums and positions; `carried` and `lasting`; and what the whole chunk leaves of the state."""
    token, real = _tokens(row, chunk, length, C)
    sums, position = tl.load(SUMS + token, real, 0.0), tl.load(POSITIONS + token, real, 0)
    last, whole = row.to(tl.int64) * length + chunk * C + C - 1, chunk * C + C <= length
    total, reach = tl.load(SUMS + last, whole, 0.0), tl.load(POSITIONS + last, whole, -1)
    carried = tl.where(position > tl.arange(0, C), tl.exp(sums), 0.0)
    lasting = tl.exp(tl.where(C - 1 - tl.arange(0, C) <= reach, total - sums, -float("inf")))
    return sums, position, carried, lasting, tl.where(reach >= C, tl.exp(total), 0.0)


@jit
def prepare(
    KEYS: tl.tensor,
    DECAY: tl.tensor,
    STRENGTH: tl.tensor,
    POSITIONS: tl.tensor,
    SUMS: tl.tensor,
    INVERSE: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    K: tl.constexpr,
    K_STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """A program takes one chunk of one head."""
    head, number, chunks = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS, tl.cdiv(length, C)
    token, real = _tokens(number // chunks, number % chunks, length, C)
    gate = head.to(tl.int64) * tokens + token
    sums = tl.cumsum(tl.load(DECAY + gate, real, 0.0), 0)
    tl.store(SUMS + gate, sums, real)
    if INVERSE is not None:
        k = _load(KEYS + head // (HEADS // GROUPS) * K, token, real, tl.arange(0, BLOCK_K), K_STRIDE, K)
        kept = _kept(sums, tl.load(POSITIONS + token, real, 0), C)
        overlaps = _dot(k, k.T, None) * kept * tl.load(STRENGTH + gate, real, 0.0)[:, None]
        # Blocks on the diagonal double in size. All values are near 1 at most, so fp16 is as exact as tf32 for them.
        narrow: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
        i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
        inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i ^ j == 1), -overlaps, 0.0))
        below = tl.where(i > j, -overlaps, 0.0).to(narrow)
        for level in tl.static_range(1, 6):
            if (1 << level) < C:
                corner, blocks = tl.where((i ^ j) >> level == 1, below, 0.0).to(narrow), inverse.to(narrow)
                inverse = _dot(_dot(blocks, corner, None).to(narrow), blocks, inverse)
        tl.store(_square(INVERSE, tl.program_id(0), C), inverse)


@jit
def forward(
    QUERIES: tl.tensor,
    KEYS: tl.tensor,
    VALUES: tl.tensor,
    SUMS: tl.tensor,
    STRENGTH: tl.tensor,
    SKIP: tl.tensor,
    POSITIONS: tl.tensor,
    INVERSE: tl.tensor,
    OUT: tl.tensor,
    WRITTEN: tl.tensor,
    STATES: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    K: tl.constexpr,
    K_STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    V: tl.constexpr,
    V_STRIDE: tl.constexpr,
    BLOCK_V: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """A program takes some columns of one head's state along one row."""
    head, row, chunks = tl.program_id(1), tl.program_id(2), tl.cdiv(length, C)
    across, column = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    shared, gates = head // (HEADS // GROUPS) * K, head.to(tl.int64) * tokens
    state = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)
    for chunk in range(chunks):
        token, real = _tokens(row, chunk, length, C)
        number = (row.to(tl.int64) * chunks + chunk) * HEADS + head
        q = _load(QUERIES + shared, token, real, across, K_STRIDE, K)
        k = _load(KEYS + shared, token, real, across, K_STRIDE, K)
        v = _load(VALUES + head * V, token, real, column, V_STRIDE, V)
        strength = tl.load(STRENGTH + gates + token, real, 0.0)[:, None]
        sums, position, carried, lasting, left = _decays(SUMS + gates, POSITIONS, row, chunk, length, C)
        before = state.to(k.dtype)
        if STATES is not None:
            _store(STATES + number * (K * V), before, across, across < K, column, V, V)

        if INVERSE is None:
            written = strength * v
        else:
            unsolved = strength * (v - carried[:, None] * _dot(k, before, None))
            written = _dot(tl.load(_square(INVERSE, number, C)), unsolved.to(k.dtype), None)
        if WRITTEN is not None:
            _store(WRITTEN + head * V, written, token, real, column, HEADS * V, V)
        state = _dot(k.T, (lasting[:, None] * written).to(k.dtype), state * left)

        scores = (_dot(q, k.T, None) * _kept(sums, position, C)).to(k.dtype)
        out = scale * _dot(scores, written.to(k.dtype), carried[:, None] * _dot(q, before, None))
        if SKIP is not None:
            out += tl.load(SKIP + head) * v
        _store(OUT + head * V, out, token, real, column, HEADS * V, V)


@jit
def backward(
    QUERIES: tl.tensor,
    KEYS: tl.tensor,
    DOUT: tl.tensor,
    SUMS: tl.tensor,
    STRENGTH: tl.tensor,
    POSITIONS: tl.tensor,
    INVERSE: tl.tensor,
    DSOLVED: tl.tensor,
    DSTATES: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    K: tl.constexpr,
    K_STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_V: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The same walk from the row's end. `DSTATES` are the gradients of the states after each chunk."""
    head, row, chunks = tl.program_id(1), tl.program_id(2), tl.cdiv(length, C)
    across, column = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    shared, gates = head // (HEADS // GROUPS) * K, head.to(tl.int64) * tokens
    dstate = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)
    for done in range(chunks):
        chunk = chunks - 1 - done
        token, real = _tokens(row, chunk, length, C)
        number = (row.to(tl.int64) * chunks + chunk) * HEADS + head
        q = _load(QUERIES + shared, token, real, across, K_STRIDE, K)
        k = _load(KEYS + shared, token, real, across, K_STRIDE, K)
        dout = _load(DOUT + head * V, token, real, column, HEADS * V, V)
        sums, position, carried, lasting, left = _decays(SUMS + gates, POSITIONS, row, chunk, length, C)
        dafter = dstate.to(k.dtype)
        _store(DSTATES + number * (K * V), dafter, across, across < K, column, V, V)

        scores = (_dot(k, q.T, None) * scale * _kept_transposed(sums, position, C)).to(k.dtype)
        dsolved = _dot(scores, dout, lasting[:, None] * _dot(k, dafter, None))
        dstate = _dot(q.T, (scale * carried[:, None] * dout).to(k.dtype), dstate * left)
        if INVERSE is not None:
            dsolved = _dot(tl.load(_square(INVERSE, number, C)).T, dsolved.to(k.dtype), None)
            erased = -carried * tl.load(STRENGTH + gates + token, real, 0.0)
            dstate = _dot(k.T, (erased[:, None] * dsolved).to(k.dtype), dstate)
        _store(DSOLVED + head * V, dsolved, token, real, column, HEADS * V, V)
