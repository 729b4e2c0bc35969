"""The gradients of the scan's inputs, once those of its states are known. `chunk_states_triton` has the notation.

Chunks are independent here. A program takes one chunk of one group, and sums over the heads that share its q and k.
`DGATES` [1 + pieces of K, 3, HEADS, T] gets each program's terms of the gradients of the log decay, beta and the skip.
"""

import triton.language as tl

from headrace.kernels.common_triton import jit
from headrace.kernels.scan.chunk_states_triton import _decay_mask, _decays, _dot, _load, _square, _store, _tokens


@jit
def _exclusive_cumsum(x: tl.tensor) -> tl.tensor:
    return tl.cumsum(x, 0) - x


@jit
def within_chunks(
    QUERIES: tl.tensor,
    KEYS: tl.tensor,
    VALUES: tl.tensor,
    DOUT: tl.tensor,
    V_NEW: tl.tensor,
    DRHS: tl.tensor,
    CUM_DECAY: tl.tensor,
    BETA: tl.tensor,
    SKIP: tl.tensor,
    POSITIONS: tl.tensor,
    DSCORES: tl.tensor,
    DKKT: tl.tensor,
    DVALUES: tl.tensor,
    DGATES: tl.tensor,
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
    """The terms from pairs of tokens. `DSCORES` and `DKKT` are the gradients of q @ k.T and of k @ k.T."""
    group = tl.program_id(0) % GROUPS
    number = tl.program_id(0) // GROUPS
    chunks = tl.cdiv(seq_len, C)
    token, valid = _tokens(number // chunks, number % chunks, seq_len, C)
    k_column = tl.arange(0, BLOCK_K)
    column = tl.arange(0, BLOCK_V)
    below = tl.arange(0, C)[:, None] > tl.arange(0, C)[None, :]
    position = tl.load(POSITIONS + token, valid, 0)
    k = _load(KEYS + group * K, token, valid, k_column, K_STRIDE, K)
    scores = _dot(_load(QUERIES + group * K, token, valid, k_column, K_STRIDE, K), k.T, None).to(k.dtype)
    dscores = tl.zeros([C, C], tl.float32)
    if DKKT is not None:
        kkt = _dot(k, k.T, None).to(k.dtype)
        dkkt = tl.zeros([C, C], tl.float32)

    for member in range(HEADS // GROUPS):
        head = group * (HEADS // GROUPS) + member
        gate = head.to(tl.int64) * tokens + token
        beta = tl.load(BETA + gate, valid, 0.0)
        decay_mask = _decay_mask(tl.load(CUM_DECAY + gate, valid, 0.0), position, C)
        dout = _load(DOUT + head * V, token, valid, column, HEADS * V, V)
        v_new = _load(V_NEW + head * V, token, valid, column, HEADS * V, V)
        drhs = _load(DRHS + head * V, token, valid, column, HEADS * V, V)
        v = _load(VALUES + head * V, token, valid, column, V_STRIDE, V).to(tl.float32)

        dv = beta[:, None] * drhs
        dbeta = tl.sum(v * drhs, 1)
        if SKIP is not None:
            dv += tl.load(SKIP + head) * dout
            tl.store(DGATES + 2 * HEADS * tl.cast(tokens, tl.int64) + gate, tl.sum(v * dout, 1), valid)
        _store(DVALUES + head * V, dv, token, valid, column, HEADS * V, V)

        term = _dot(dout, v_new.T, None) * decay_mask * scale
        dscores += term
        dpairs = tl.where(below, term * scores, 0.0)  # of each pair's summed decay
        if DKKT is not None:
            term = tl.where(below, -_dot(drhs, v_new.T, None) * decay_mask, 0.0)
            dkkt += term * beta[:, None]
            term *= kkt
            dbeta += tl.sum(term, 1)
            dpairs += term * beta[:, None]
        tl.store(DGATES + gate, _exclusive_cumsum(tl.sum(dpairs, 0) - tl.sum(dpairs, 1)), valid)
        tl.store(DGATES + HEADS * tl.cast(tokens, tl.int64) + gate, dbeta, valid)

    tl.store(_square(DSCORES, tl.program_id(0), C), dscores)
    if DKKT is not None:
        tl.store(_square(DKKT, tl.program_id(0), C), dkkt)


@jit
def through_states(
    QUERIES: tl.tensor,
    KEYS: tl.tensor,
    DOUT: tl.tensor,
    V_NEW: tl.tensor,
    DRHS: tl.tensor,
    STATES: tl.tensor,
    DSTATES: tl.tensor,
    CUM_DECAY: tl.tensor,
    BETA: tl.tensor,
    POSITIONS: tl.tensor,
    DSCORES: tl.tensor,
    DKKT: tl.tensor,
    DQUERIES: tl.tensor,
    DKEYS: tl.tensor,
    DGATES: tl.tensor,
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
    """The terms from reading and writing the state, and with them all of dq and dk, for BLOCK_K of their columns."""
    PIECES: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    piece = tl.program_id(0) % PIECES
    square = tl.program_id(0) // PIECES
    chunks = tl.cdiv(seq_len, C)
    group = square % GROUPS
    number = square // GROUPS
    sequence = number // chunks
    chunk = number % chunks
    token, valid = _tokens(sequence, chunk, seq_len, C)
    k_column = piece * BLOCK_K + tl.arange(0, BLOCK_K)
    gate_stride = HEADS * tl.cast(tokens, tl.int64)
    DGATES += (1 + piece) * 3 * gate_stride
    q = _load(QUERIES + group * K, token, valid, k_column, K_STRIDE, K)
    k = _load(KEYS + group * K, token, valid, k_column, K_STRIDE, K)
    dscores = tl.load(_square(DSCORES, square, C))
    dq = _dot(dscores, k, None)
    dk = _dot(dscores.T, q, None)
    if DKKT is not None:
        dkkt = tl.load(_square(DKKT, square, C))
        dk = _dot(dkkt.T, k, _dot(dkkt, k, dk))

    for member in range(HEADS // GROUPS):
        head = group * (HEADS // GROUPS) + member
        gate_offs = head.to(tl.int64) * tokens
        matrix = (number.to(tl.int64) * HEADS + head) * (K * V)
        _, _, decay_in, decay_out, chunk_decay = _decays(CUM_DECAY + gate_offs, POSITIONS, sequence, chunk, seq_len, C)
        beta = tl.load(BETA + gate_offs + token, valid, 0.0)
        read = tl.zeros([C, BLOCK_K], tl.float32)
        erased = tl.zeros([C, BLOCK_K], tl.float32)
        ddecay_out = tl.zeros([C], tl.float32)
        kept = tl.zeros([BLOCK_K], tl.float32)
        # In a loop, the five loads go to shared memory at once. Through registers they would wait for each other.
        for first in range(0, V, BLOCK_V):
            column = first + tl.arange(0, BLOCK_V)
            state_in = _load(STATES + matrix, k_column, k_column < K, column, V, V)
            dstate_out = _load(DSTATES + matrix, k_column, k_column < K, column, V, V)
            kept += tl.sum(state_in.to(tl.float32) * dstate_out, 1)
            read = _dot(_load(DOUT + head * V, token, valid, column, HEADS * V, V), state_in.T, read)
            if DKKT is not None:
                erased = _dot(_load(DRHS + head * V, token, valid, column, HEADS * V, V), state_in.T, erased)
            # The last product must be used here, which waits for all three. The states have a single buffer, since
            # `kept` reads them too, and Triton 3.6 would load the next ones over a GEMM that is still in flight.
            v_new = _load(V_NEW + head * V, token, valid, column, HEADS * V, V)
            written = decay_out[:, None] * _dot(v_new, dstate_out.T, None)
            dk += written
            ddecay_out += tl.sum(written * k, 1)

        dq += read * (scale * decay_in)[:, None]
        ddecay_in = scale * decay_in * tl.sum(read * q, 1)  # of its logarithm, as are the other decays'
        if DKKT is not None:
            dk -= erased * (decay_in * beta)[:, None]
            dbeta = -decay_in * tl.sum(erased * k, 1)
            ddecay_in += dbeta * beta
            tl.store(DGATES + gate_stride + gate_offs + token, dbeta, valid)
        dchunk_decay = chunk_decay * tl.sum(kept)
        tl.store(
            DGATES + gate_offs + token,
            dchunk_decay + tl.sum(ddecay_in) + _exclusive_cumsum(ddecay_out - ddecay_in),
            valid,
        )

    _store(DQUERIES + group * K, dq, token, valid, k_column, K_STRIDE, K)
    _store(DKEYS + group * K, dk, token, valid, k_column, K_STRIDE, K)
