"""The decode steps of the short convolution and the scan in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cache.entries import Entries, Places
from headrace.kernels.common_triton import jit, warps_for
from headrace.kernels.scan.causal_conv import L2_NORM_EPS, ConvEpilogue
from headrace.kernels.scan.chunk_scan import ScanInputs

_EPS = tl.constexpr(L2_NORM_EPS)
_MAX_CHANNELS = 512  # of a program, unless a norm's heads decide
_MAX_STATE_ROWS = 32


@jit
def _conv_step(
    X: tl.tensor,
    WEIGHT: tl.tensor,
    BIAS: tl.tensor,
    RING: tl.tensor,
    SLOTS: tl.tensor,
    POSITIONS: tl.tensor,
    LENGTHS: tl.tensor,
    Y: tl.tensor,
    X_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    L2_NORM: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes UNIT channels of one token. The entry that it writes is the one that it does not read."""
    token = tl.program_id(0).to(tl.int64)
    within = tl.arange(0, BLOCK)
    channel = tl.program_id(1) * UNIT + within
    exists = (within < UNIT) & (channel < CHANNELS)
    live = exists & (tl.load(LENGTHS + token) > 0)
    position = tl.load(POSITIONS + token)
    ring = RING + tl.load(SLOTS + token).to(tl.int64) * (TAPS * CHANNELS) + channel
    own_weight = WEIGHT + channel * WEIGHT_STRIDE + (TAPS - 1)

    x = tl.load(X + token * X_STRIDE + channel, live, 0.0)
    y = x.to(tl.float32) * tl.load(own_weight, exists, 0.0).to(tl.float32)
    for lag in tl.static_range(1, TAPS):
        earlier = tl.load(ring + (position + (TAPS - lag)) % TAPS * CHANNELS, live & (position >= lag), 0.0)
        y += earlier.to(tl.float32) * tl.load(own_weight - lag, exists, 0.0).to(tl.float32)
    tl.store(ring + position % TAPS * CHANNELS, x, live)
    if BIAS is not None:
        y += tl.load(BIAS + channel, exists, 0.0).to(tl.float32)
    if SILU:
        y *= tl.sigmoid(y)
    if L2_NORM:
        y *= tl.rsqrt(tl.sum(y * y, 0) + _EPS)
    tl.store(Y + token * CHANNELS + channel, y, exists)


def conv_step(
    x: Tensor, conv_weight: Tensor, bias: Tensor | None, ring: Entries, places: Places, epilogue: ConvEpilogue
) -> Tensor:
    tokens, channels = x.shape
    unit = epilogue.l2_norm_dim or min(channels, _MAX_CHANNELS)
    block = triton.next_power_of_2(unit)
    y = x.new_empty(x.shape)
    _conv_step[tokens, triton.cdiv(channels, unit)](
        *(x, conv_weight, bias, ring.values, *places, y),
        X_STRIDE=x.stride(0),
        WEIGHT_STRIDE=conv_weight.stride(0),
        CHANNELS=channels,
        TAPS=ring.capacity,
        SILU=epilogue.silu,
        L2_NORM=bool(epilogue.l2_norm_dim),
        UNIT=unit,
        BLOCK=block,
        num_warps=warps_for(2 * block),
    )
    return y


@jit
def _advance_states(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    LOG_DECAY: tl.tensor,
    BETA: tl.tensor,
    SKIP: tl.tensor,
    STATES: tl.tensor,
    SLOTS: tl.tensor,
    POSITIONS: tl.tensor,
    LENGTHS: tl.tensor,
    STARTS: tl.tensor,
    OUT: tl.tensor,
    scale: tl.tensor,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    DELTA: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program holds some rows of one head's state. It takes one token, or with `STARTS` a whole sequence."""
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    first = (sequence if STARTS is None else tl.load(STARTS + sequence)).to(tl.int64)
    row = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    column = tl.arange(0, BLOCK_K)
    key = head // (HEADS // GROUPS) * K_DIM + column
    length = tl.load(LENGTHS + first)
    is_row = (row < V_DIM) & (length > 0)
    is_column = (column < K_DIM) & (length > 0)
    inside = is_row[:, None] & is_column[None, :]
    corner = STATES + (tl.load(SLOTS + first).to(tl.int64) * HEADS + head) * (V_DIM * K_DIM)
    ptrs = corner + (row[:, None] * K_DIM + column[None, :])

    state = tl.load(ptrs, inside & (tl.load(POSITIONS + first) > 0), 0.0)
    for step in range(0, 1 if STARTS is None else length):
        token = first + step
        k = tl.load(K + token * K_STRIDE + key, is_column, 0.0).to(tl.float32)[None, :]
        v = tl.load(V + token * V_STRIDE + head * V_DIM + row, is_row, 0.0).to(tl.float32)
        state *= tl.exp(tl.load(LOG_DECAY + token * HEADS + head))
        if DELTA:
            v -= tl.sum(state * k, 1)
        state += (tl.load(BETA + token * HEADS + head) * v)[:, None] * k
    tl.debug_barrier()  # Several warps may hold one element of a small state.
    tl.store(ptrs, state, inside)

    if OUT is not None:
        q = tl.load(Q + first * Q_STRIDE + key, is_column, 0.0).to(tl.float32)
        out = tl.sum(state * q[None, :], 1) * scale
        if SKIP is not None:
            out += tl.load(SKIP + head) * tl.load(V + first * V_STRIDE + head * V_DIM + row, is_row, 0.0).to(tl.float32)
        tl.store(OUT + (first * HEADS + head) * V_DIM + row, out, row < V_DIM)


def _launch(
    x: ScanInputs, states: Tensor, places: Places, starts: Tensor | None, out: Tensor | None, scale: float, delta: bool
) -> None:
    _, heads, v_dim, k_dim = states.shape
    block_k = triton.next_power_of_2(k_dim)
    block_v = min(triton.next_power_of_2(v_dim), _MAX_STATE_ROWS)
    _advance_states[triton.cdiv(v_dim, block_v), heads, len(x.v if starts is None else starts)](
        *(x.q, x.k, x.v, x.log_decay.contiguous(), x.beta.contiguous(), x.skip),
        *(states, *places, starts, out, float(scale)),
        Q_STRIDE=x.q.stride(0),
        K_STRIDE=x.k.stride(0),
        V_STRIDE=x.v.stride(0),
        HEADS=heads,
        GROUPS=x.k.shape[1],
        K_DIM=k_dim,
        V_DIM=v_dim,
        DELTA=delta,
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        num_warps=warps_for(block_k * block_v // 2),
    )


def scan_step(x: ScanInputs, states: Tensor, places: Places, scale: float, delta_rule: bool) -> Tensor:
    out = x.v.new_empty(x.v.shape)
    _launch(x, states, places, None, out, scale, delta_rule)
    return out


def write_states(x: ScanInputs, states: Tensor, places: Places, starts: Tensor, delta_rule: bool) -> None:
    _launch(x, states, places, starts, None, 1.0, delta_rule)
