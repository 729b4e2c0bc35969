"""The chunked scan's passes along a sequence. Chunks take no notice of where documents begin, so no shape varies.

A document's start only sets decays to zero. For the tokens i and j of a chunk, with the state S before it:

    decay_mask[i, j]    what is left at i of that which j wrote
    decay_in[i]         what is left at i of S
    decay_out[j]        what is left at the chunk's end of that which j wrote
    v_new               = inverse @ rhs, or beta * v without the delta rule
    rhs                 = beta * (v - decay_in * k @ S)
    inverse             = (1 + beta * decay_mask * k @ k.T below the diagonal) ** -1

`CUM_DECAY` [HEADS, T] holds the running sums of the log decay in each chunk. On prefix trees, S is the state after
the parent's chunk, which `forks_triton` keeps on `STACK`. Without forks that is None.
No GEMM takes a transposed accumulator, which Triton 3.4 to 3.7 miscompiles on Hopper.
"""

import triton.language as tl

from headrace.kernels.common_triton import jit
from headrace.kernels.scan.forks_triton import has_later_sibling, read_boundary, read_stack, write_stack


@jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="ieee")


@jit
def _tokens(sequence: tl.tensor, chunk: tl.tensor, seq_len: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tokens of a chunk, and which of them the sequence has."""
    index = chunk * C + tl.arange(0, C)
    return sequence.to(tl.int64) * seq_len + index, index < seq_len


@jit
def _load(
    X: tl.tensor, token: tl.tensor, valid: tl.tensor, column: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(X + token[:, None] * STRIDE + column[None, :], valid[:, None] & (column[None, :] < SIZE), 0.0)


@jit
def _store(
    X: tl.tensor,
    block: tl.tensor,
    token: tl.tensor,
    valid: tl.tensor,
    column: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    tl.store(X + token[:, None] * STRIDE + column[None, :], block, valid[:, None] & (column[None, :] < SIZE))


@jit
def _square(X: tl.tensor, number: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The addresses of one of many [C, C] matrices."""
    return X + number.to(tl.int64) * (C * C) + tl.arange(0, C)[:, None] * C + tl.arange(0, C)[None, :]


@jit
def _decay_mask(cum_decay: tl.tensor, position: tl.tensor, C: tl.constexpr) -> tl.tensor:
    lag = tl.arange(0, C)[:, None] - tl.arange(0, C)[None, :]
    return tl.exp(
        tl.where((lag >= 0) & (lag <= position[:, None]), cum_decay[:, None] - cum_decay[None, :], -float("inf"))
    )


@jit
def _decay_mask_transposed(cum_decay: tl.tensor, position: tl.tensor, C: tl.constexpr) -> tl.tensor:
    lag = tl.arange(0, C)[None, :] - tl.arange(0, C)[:, None]
    return tl.exp(
        tl.where((lag >= 0) & (lag <= position[None, :]), cum_decay[None, :] - cum_decay[:, None], -float("inf"))
    )


@jit
def _decays(
    CUM_DECAY: tl.tensor,
    POSITIONS: tl.tensor,
    sequence: tl.tensor,
    chunk: tl.tensor,
    seq_len: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A chunk's `cum_decay` and positions, `decay_in`, `decay_out`, and what the whole chunk leaves of the state."""
    token, valid = _tokens(sequence, chunk, seq_len, C)
    cum_decay = tl.load(CUM_DECAY + token, valid, 0.0)
    position = tl.load(POSITIONS + token, valid, 0)
    last = sequence.to(tl.int64) * seq_len + chunk * C + C - 1
    whole = chunk * C + C <= seq_len
    total = tl.load(CUM_DECAY + last, whole, 0.0)
    last_position = tl.load(POSITIONS + last, whole, -1)
    decay_in = tl.where(position > tl.arange(0, C), tl.exp(cum_decay), 0.0)
    decay_out = tl.exp(tl.where(C - 1 - tl.arange(0, C) <= last_position, total - cum_decay, -float("inf")))
    return cum_decay, position, decay_in, decay_out, tl.where(last_position >= C, tl.exp(total), 0.0)


@jit
def prepare_chunks(
    KEYS: tl.tensor,
    LOG_DECAY: tl.tensor,
    BETA: tl.tensor,
    POSITIONS: tl.tensor,
    CUM_DECAY: tl.tensor,
    INVERSE: tl.tensor,
    seq_len: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    K: tl.constexpr,
    K_STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Writes `CUM_DECAY` and `INVERSE`. One program takes one chunk of one head."""
    head = tl.program_id(0) % HEADS
    number = tl.program_id(0) // HEADS
    chunks = tl.cdiv(seq_len, C)
    token, valid = _tokens(number // chunks, number % chunks, seq_len, C)
    gate = head.to(tl.int64) * tokens + token
    cum_decay = tl.cumsum(tl.load(LOG_DECAY + gate, valid, 0.0), 0)
    tl.store(CUM_DECAY + gate, cum_decay, valid)
    if INVERSE is not None:
        k = _load(KEYS + head // (HEADS // GROUPS) * K, token, valid, tl.arange(0, BLOCK_K), K_STRIDE, K)
        decay_mask = _decay_mask(cum_decay, tl.load(POSITIONS + token, valid, 0), C)
        kkt = _dot(k, k.T, None) * decay_mask * tl.load(BETA + gate, valid, 0.0)[:, None]
        # Blocks on the diagonal double in size. All values are near 1 at most, so fp16 is as exact as tf32 for them.
        DOT_DTYPE: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
        i = tl.arange(0, C)[:, None]
        j = tl.arange(0, C)[None, :]
        inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i ^ j == 1), -kkt, 0.0))
        below = tl.where(i > j, -kkt, 0.0).to(DOT_DTYPE)
        for level in tl.static_range(1, 6):
            if (1 << level) < C:
                corner = tl.where((i ^ j) >> level == 1, below, 0.0).to(DOT_DTYPE)
                blocks = inverse.to(DOT_DTYPE)
                inverse = _dot(_dot(blocks, corner, None).to(DOT_DTYPE), blocks, inverse)
        tl.store(_square(INVERSE, tl.program_id(0), C), inverse)


@jit
def scan_forward(
    QUERIES: tl.tensor,
    KEYS: tl.tensor,
    VALUES: tl.tensor,
    CUM_DECAY: tl.tensor,
    BETA: tl.tensor,
    SKIP: tl.tensor,
    POSITIONS: tl.tensor,
    PARENT_OFFSETS: tl.tensor,
    SUBTREE_SIZES: tl.tensor,
    STACK: tl.tensor,
    INVERSE: tl.tensor,
    OUT: tl.tensor,
    V_NEW: tl.tensor,
    STATES: tl.tensor,
    scale: tl.tensor,
    seq_len: tl.tensor,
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
    """The forward scan. One program takes some columns of one head's state along one sequence."""
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    chunks = tl.cdiv(seq_len, C)
    k_column = tl.arange(0, BLOCK_K)
    column = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    qk_offset = head // (HEADS // GROUPS) * K
    gate_offs = head.to(tl.int64) * tokens
    state = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)
    height = 0
    for chunk in range(chunks):
        token, valid = _tokens(sequence, chunk, seq_len, C)
        number = (sequence.to(tl.int64) * chunks + chunk) * HEADS + head
        q = _load(QUERIES + qk_offset, token, valid, k_column, K_STRIDE, K)
        k = _load(KEYS + qk_offset, token, valid, k_column, K_STRIDE, K)
        v = _load(VALUES + head * V, token, valid, column, V_STRIDE, V)
        beta = tl.load(BETA + gate_offs + token, valid, 0.0)[:, None]
        cum_decay, position, decay_in, decay_out, chunk_decay = _decays(
            CUM_DECAY + gate_offs, POSITIONS, sequence, chunk, seq_len, C
        )
        if STACK is not None:
            # Before a branch, the parent's state takes the place of this chunk's.
            first, offset, after_fork = read_boundary(PARENT_OFFSETS, SUBTREE_SIZES, sequence, chunk + 1, seq_len, C)
            decay_out = tl.where(offset > 1, 0.0, decay_out)
        state_in = state.to(k.dtype)
        if STATES is not None:
            _store(STATES + number * (K * V), state_in, k_column, k_column < K, column, V, V)

        if INVERSE is None:
            v_new = beta * v
        else:
            rhs = beta * (v - decay_in[:, None] * _dot(k, state_in, None))
            v_new = _dot(tl.load(_square(INVERSE, number, C)), rhs.to(k.dtype), None)
        if V_NEW is not None:
            _store(V_NEW + head * V, v_new, token, valid, column, HEADS * V, V)
        written = (decay_out[:, None] * v_new).to(k.dtype)
        state *= chunk_decay
        if STACK is not None and offset > 1:
            state = read_stack(STACK, height - 1, BLOCK_K, BLOCK_V)
            height -= tl.where(has_later_sibling(SUBTREE_SIZES, first, offset), 0, 1)
        state = _dot(k.T, written, state)

        scores = (_dot(q, k.T, None) * _decay_mask(cum_decay, position, C)).to(k.dtype)
        out = scale * _dot(scores, v_new.to(k.dtype), decay_in[:, None] * _dot(q, state_in, None))
        if SKIP is not None:
            out += tl.load(SKIP + head) * v
        _store(OUT + head * V, out, token, valid, column, HEADS * V, V)
        if STACK is not None and after_fork:
            write_stack(STACK, height, state)
            height += 1


@jit
def scan_backward(
    QUERIES: tl.tensor,
    KEYS: tl.tensor,
    DOUT: tl.tensor,
    CUM_DECAY: tl.tensor,
    BETA: tl.tensor,
    POSITIONS: tl.tensor,
    PARENT_OFFSETS: tl.tensor,
    SUBTREE_SIZES: tl.tensor,
    STACK: tl.tensor,
    INVERSE: tl.tensor,
    DRHS: tl.tensor,
    DSTATES: tl.tensor,
    scale: tl.tensor,
    seq_len: tl.tensor,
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
    """The backward scan, from the sequence's end. `DSTATES` are the gradients of the states after each chunk."""
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    chunks = tl.cdiv(seq_len, C)
    k_column = tl.arange(0, BLOCK_K)
    column = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    qk_offset = head // (HEADS // GROUPS) * K
    gate_offs = head.to(tl.int64) * tokens
    dstate = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)
    height = 0
    for done in range(chunks):
        chunk = chunks - 1 - done
        token, valid = _tokens(sequence, chunk, seq_len, C)
        number = (sequence.to(tl.int64) * chunks + chunk) * HEADS + head
        q = _load(QUERIES + qk_offset, token, valid, k_column, K_STRIDE, K)
        k = _load(KEYS + qk_offset, token, valid, k_column, K_STRIDE, K)
        dout = _load(DOUT + head * V, token, valid, column, HEADS * V, V)
        cum_decay, position, decay_in, decay_out, chunk_decay = _decays(
            CUM_DECAY + gate_offs, POSITIONS, sequence, chunk, seq_len, C
        )
        if STACK is not None:
            first, offset, after_fork = read_boundary(PARENT_OFFSETS, SUBTREE_SIZES, sequence, chunk, seq_len, C)
        dstate_out = dstate.to(k.dtype)
        _store(DSTATES + number * (K * V), dstate_out, k_column, k_column < K, column, V, V)

        scores = (_dot(k, q.T, None) * scale * _decay_mask_transposed(cum_decay, position, C)).to(k.dtype)
        drhs = _dot(scores, dout, decay_out[:, None] * _dot(k, dstate_out, None))
        dread = (scale * decay_in[:, None] * dout).to(k.dtype)
        dstate *= chunk_decay
        if STACK is not None and after_fork | has_later_sibling(SUBTREE_SIZES, first, offset):
            height -= 1
            dstate += read_stack(STACK, height, BLOCK_K, BLOCK_V)
        dstate = _dot(q.T, dread, dstate)
        if INVERSE is not None:
            drhs = _dot(tl.load(_square(INVERSE, number, C)).T, drhs.to(k.dtype), None)
            erased = -decay_in * tl.load(BETA + gate_offs + token, valid, 0.0)
            dstate = _dot(k.T, (erased[:, None] * drhs).to(k.dtype), dstate)
        _store(DRHS + head * V, drhs, token, valid, column, HEADS * V, V)
        if STACK is not None:
            if offset > 1:
                write_stack(STACK, height, dstate)
                height += 1
            dstate = tl.where(offset > 1, 0.0, dstate)
