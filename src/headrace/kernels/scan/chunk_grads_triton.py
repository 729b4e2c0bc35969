"""The gradients of a recurrence's operands, once those of its states are known. `chunks.py` has the names.

Chunks are independent here. A program takes one chunk of one group, and sums over the heads that share its q and k.
`DGATES` [planes, 3, HEADS, T] gets each program's terms of the gradients of the decay, the strength and the skip.
"""

import triton.language as tl

from headrace.kernels.common_triton import jit
from headrace.kernels.scan.chunk_states_triton import _decays, _dot, _kept, _load, _square, _store, _tokens


@jit
def _sum_before(x: tl.tensor) -> tl.tensor:
    return tl.cumsum(x, 0) - x


@jit
def within_chunks(
    QUERIES: tl.tensor,
    KEYS: tl.tensor,
    VALUES: tl.tensor,
    DOUT: tl.tensor,
    WRITTEN: tl.tensor,
    DSOLVED: tl.tensor,
    SUMS: tl.tensor,
    STRENGTH: tl.tensor,
    SKIP: tl.tensor,
    POSITIONS: tl.tensor,
    DSCORES: tl.tensor,
    DOVERLAPS: tl.tensor,
    DVALUES: tl.tensor,
    DGATES: tl.tensor,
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
    """What pairs of tokens contribute. `DSCORES` and `DOVERLAPS` are the gradients of q @ k.T and of k @ k.T."""
    group, number, chunks = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS, tl.cdiv(length, C)
    token, real = _tokens(number // chunks, number % chunks, length, C)
    across, column = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    below = tl.arange(0, C)[:, None] > tl.arange(0, C)[None, :]
    position = tl.load(POSITIONS + token, real, 0)
    k = _load(KEYS + group * K, token, real, across, K_STRIDE, K)
    scores = _dot(_load(QUERIES + group * K, token, real, across, K_STRIDE, K), k.T, None).to(k.dtype)
    dscores = tl.zeros([C, C], tl.float32)
    if DOVERLAPS is not None:
        overlaps, doverlaps = _dot(k, k.T, None).to(k.dtype), tl.zeros([C, C], tl.float32)

    for member in range(HEADS // GROUPS):
        head = group * (HEADS // GROUPS) + member
        gate = head.to(tl.int64) * tokens + token
        strength, kept = tl.load(STRENGTH + gate, real, 0.0), _kept(tl.load(SUMS + gate, real, 0.0), position, C)
        dout = _load(DOUT + head * V, token, real, column, HEADS * V, V)
        written = _load(WRITTEN + head * V, token, real, column, HEADS * V, V)
        dsolved = _load(DSOLVED + head * V, token, real, column, HEADS * V, V)
        v = _load(VALUES + head * V, token, real, column, V_STRIDE, V).to(tl.float32)

        dv, dstrength = strength[:, None] * dsolved, tl.sum(v * dsolved, 1)
        if SKIP is not None:
            dv += tl.load(SKIP + head) * dout
            tl.store(DGATES + 2 * HEADS * tl.cast(tokens, tl.int64) + gate, tl.sum(v * dout, 1), real)
        _store(DVALUES + head * V, dv, token, real, column, HEADS * V, V)

        own = _dot(dout, written.T, None) * kept * scale
        dscores += own
        dpairs = tl.where(below, own * scores, 0.0)  # of each pair's summed decay
        if DOVERLAPS is not None:
            own = tl.where(below, -_dot(dsolved, written.T, None) * kept, 0.0)
            doverlaps += own * strength[:, None]
            own *= overlaps
            dstrength += tl.sum(own, 1)
            dpairs += own * strength[:, None]
        tl.store(DGATES + gate, _sum_before(tl.sum(dpairs, 0) - tl.sum(dpairs, 1)), real)
        tl.store(DGATES + HEADS * tl.cast(tokens, tl.int64) + gate, dstrength, real)

    tl.store(_square(DSCORES, tl.program_id(0), C), dscores)
    if DOVERLAPS is not None:
        tl.store(_square(DOVERLAPS, tl.program_id(0), C), doverlaps)


@jit
def through_states(
    QUERIES: tl.tensor,
    KEYS: tl.tensor,
    DOUT: tl.tensor,
    WRITTEN: tl.tensor,
    DSOLVED: tl.tensor,
    STATES: tl.tensor,
    DSTATES: tl.tensor,
    SUMS: tl.tensor,
    STRENGTH: tl.tensor,
    POSITIONS: tl.tensor,
    DSCORES: tl.tensor,
    DOVERLAPS: tl.tensor,
    DQUERIES: tl.tensor,
    DKEYS: tl.tensor,
    DGATES: tl.tensor,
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
    """What reading and writing the state contribute, and with that all of dq and dk, for BLOCK_K of their columns."""
    PIECES: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    piece, square, chunks = tl.program_id(0) % PIECES, tl.program_id(0) // PIECES, tl.cdiv(length, C)
    group, number = square % GROUPS, square // GROUPS
    row, chunk = number // chunks, number % chunks
    token, real = _tokens(row, chunk, length, C)
    across, column = piece * BLOCK_K + tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    plane = HEADS * tl.cast(tokens, tl.int64)
    DGATES += (1 + piece) * 3 * plane
    q = _load(QUERIES + group * K, token, real, across, K_STRIDE, K)
    k = _load(KEYS + group * K, token, real, across, K_STRIDE, K)
    dscores = tl.load(_square(DSCORES, square, C))
    dq, dk = _dot(dscores, k, None), _dot(dscores.T, q, None)
    if DOVERLAPS is not None:
        doverlaps = tl.load(_square(DOVERLAPS, square, C))
        dk = _dot(doverlaps.T, k, _dot(doverlaps, k, dk))

    for member in range(HEADS // GROUPS):
        head = group * (HEADS // GROUPS) + member
        gates, matrix = head.to(tl.int64) * tokens, (number.to(tl.int64) * HEADS + head) * (K * V)
        _, _, carried, lasting, left = _decays(SUMS + gates, POSITIONS, row, chunk, length, C)
        before = _load(STATES + matrix, across, across < K, column, V, V)
        dafter = _load(DSTATES + matrix, across, across < K, column, V, V)

        own = _dot(_load(DOUT + head * V, token, real, column, HEADS * V, V), before.T, None) * scale * carried[:, None]
        dq += own
        dcarried = tl.sum(own * q, 1)  # of its logarithm, as are the next ones
        if DOVERLAPS is not None:
            strength = tl.load(STRENGTH + gates + token, real, 0.0)
            own = -carried[:, None] * _dot(_load(DSOLVED + head * V, token, real, column, HEADS * V, V), before.T, None)
            dk += own * strength[:, None]
            dstrength = tl.sum(own * k, 1)
            dcarried += dstrength * strength
            tl.store(DGATES + plane + gates + token, dstrength, real)
        own = lasting[:, None] * _dot(_load(WRITTEN + head * V, token, real, column, HEADS * V, V), dafter.T, None)
        dk += own
        dlasting, dleft = tl.sum(own * k, 1), left * tl.sum(before.to(tl.float32) * dafter)
        tl.store(DGATES + gates + token, dleft + tl.sum(dcarried) + _sum_before(dlasting - dcarried), real)

    _store(DQUERIES + group * K, dq, token, real, across, K_STRIDE, K)
    _store(DKEYS + group * K, dk, token, real, across, K_STRIDE, K)
