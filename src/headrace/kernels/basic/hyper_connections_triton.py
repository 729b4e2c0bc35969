"""Hyper-connections. Streams are large, so each kernel does all that there is to do in one pass over them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit

_TOKENS = 32  # whose small matrices one program balances
_EXPANDED = (512, 1)  # columns and warps
_COLLAPSED = (64, 64, 4)  # tokens, columns and warps


@jit
def _add_mixed(
    y: tl.tensor, X: tl.tensor, MATRIX: tl.tensor, column: tl.tensor, M: tl.constexpr, N: tl.constexpr, H: tl.constexpr
) -> tl.tensor:
    token, m = tl.program_id(0).to(tl.int64), tl.arange(0, y.shape[0])[:, None]
    for n in tl.static_range(N):
        x = tl.load(X + (token * N + n) * H + column, column < H, 0.0).to(tl.float32)
        y += tl.load(MATRIX + (token * M + m) * N + n, m < M, 0.0) * x
    return y


@jit
def _mix(
    X: tl.tensor,
    MATRIX: tl.tensor,
    OTHER: tl.tensor,
    OTHER_MATRIX: tl.tensor,
    Y: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    OTHER_N: tl.constexpr,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    m, column = tl.arange(0, ROWS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = (tl.program_id(0).to(tl.int64) * M + m) * H + column, (m < M) & (column < H)
    y = _add_mixed(tl.zeros([ROWS, BLOCK], tl.float32), X, MATRIX, column, M, N, H)
    if OTHER is not None:
        y = _add_mixed(y, OTHER, OTHER_MATRIX, column, M, OTHER_N, H)
    tl.store(Y + at, y, inside)


@jit
def _mix_gradient(
    DY: tl.tensor,
    X: tl.tensor,
    OUT: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    n = tl.arange(0, ROWS)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, H, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        dy = tl.load(DY + row * H + column, column < H, 0.0)
        x = tl.load(X + (row // M * N + n[:, None]) * H + column, (n[:, None] < N) & (column < H), 0.0)
        sums += dy.to(tl.float32) * x.to(tl.float32)
    tl.store(OUT + row * N + n, tl.sum(sums, 1), n < N)


@jit
def _expansion_backward(
    DY: tl.tensor,
    STREAMS: tl.tensor,
    CARRY: tl.tensor,
    RESULT: tl.tensor,
    SPREAD: tl.tensor,
    DSTREAMS: tl.tensor,
    DCARRY: tl.tensor,
    DRESULT: tl.tensor,
    DSPREAD: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, source, target = tl.program_id(0).to(tl.int64), tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    dcarry, dspread = tl.zeros([SIDE, SIDE], tl.float32), tl.zeros([1, SIDE], tl.float32)
    for start in range(0, H, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        at, inside = (token * N + source) * H + column, (source < N) & (column < H)
        streams = tl.load(STREAMS + at, inside, 0.0).to(tl.float32)
        result = tl.load(RESULT + token * H + column, column < H, 0.0).to(tl.float32)
        dstreams, dresult = tl.zeros([SIDE, BLOCK], tl.float32), tl.zeros([1, BLOCK], tl.float32)
        for n in tl.static_range(N):
            dy = tl.load(DY + (token * N + n) * H + column, column < H, 0.0).to(tl.float32)
            dstreams += tl.load(CARRY + (token * N + source) * N + n, source < N, 0.0) * dy
            dresult += tl.load(SPREAD + token * N + n) * dy
            dcarry += tl.where(target == n, tl.sum(streams * dy, 1, keep_dims=True), 0.0)
            dspread += tl.where(target == n, tl.sum(result * dy, 1, keep_dims=True), 0.0)
        tl.store(DSTREAMS + at, dstreams, inside)
        tl.store(DRESULT + token * H + column, dresult, column < H)
    tl.store(DCARRY + (token * N + source) * N + target, dcarry, (source < N) & (target < N))
    tl.store(DSPREAD + token * N + target, dspread, target < N)


@jit
def _collapse_backward(
    DY: tl.tensor,
    SHARES: tl.tensor,
    STREAMS: tl.tensor,
    THROUGH_NORM: tl.tensor,
    DPRODUCT: tl.tensor,
    PROJECTION: tl.tensor,
    BASE: tl.tensor,
    OUT: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    LOGITS: tl.constexpr,
    DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A tile of one stream. Its neighbours in the grid take the other streams, and find `DY` in the cache."""
    n, tile, ACROSS = tl.program_id(0) % N, tl.program_id(0) // N, tl.cdiv(H, BLOCK)
    token = (tile // ACROSS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column, logit, real = tile % ACROSS * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, DEPTH), token < tokens
    at, inside = (token * N + n) * H + column, real & (column < H)
    total = tl.load(SHARES + token * N + n, real, 0.0) * tl.load(DY + token * H + column, inside, 0.0)
    total += tl.load(THROUGH_NORM + token, real, 0.0) * tl.load(STREAMS + at, inside, 0.0)
    if BASE is not None:
        total += tl.load(BASE + at, inside, 0.0)
    dproduct = tl.load(DPRODUCT + token * LOGITS + logit[None, :], real & (logit[None, :] < LOGITS), 0.0)
    weight = tl.load(PROJECTION + (logit[:, None] * N + n) * H + column, (logit[:, None] < LOGITS) & (column < H), 0.0)
    tl.store(OUT + at, tl.dot(dproduct, weight, total, input_precision="ieee"), inside)


@jit
def _sinkhorn(
    X: tl.tensor,
    Y: tl.tensor,
    DIVISORS: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    STEPS: tl.constexpr,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token, n = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, SIDE)[None, :]
    real = (token < tokens) & (n < N)
    at, inside = (token * N + n)[:, :, None] * N + n[:, None, :], real[:, :, None] & real[:, None, :]
    x = tl.load(X + at, inside, 0.0)
    for step in range(STEPS):
        by_rows = step % 2 == 1
        divisor = tl.where(real, tl.where(by_rows, tl.sum(x, 2), tl.sum(x, 1)) + eps, 1.0)
        tl.store(DIVISORS + (token * STEPS + step) * N + n, divisor, real)
        x = x / tl.where(by_rows, divisor[:, :, None], divisor[:, None, :])
    tl.store(Y + at, x, inside)


@jit
def _sinkhorn_backward(
    DY: tl.tensor,
    Y: tl.tensor,
    DIVISORS: tl.tensor,
    DX: tl.tensor,
    tokens: tl.tensor,
    STEPS: tl.constexpr,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token, n = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, SIDE)[None, :]
    real = (token < tokens) & (n < N)
    at, inside = (token * N + n)[:, :, None] * N + n[:, None, :], real[:, :, None] & real[:, None, :]
    dy, y = tl.load(DY + at, inside, 0.0), tl.load(Y + at, inside, 0.0)
    for undone in range(STEPS):
        step = STEPS - 1 - undone
        by_rows = step % 2 == 1
        sums = tl.load(DIVISORS + (token * STEPS + step) * N + n, real, 1.0)
        divisor = tl.where(by_rows, sums[:, :, None], sums[:, None, :])
        shared = tl.where(by_rows, tl.sum(dy * y, 2)[:, :, None], tl.sum(dy * y, 1)[:, None, :])
        dy, y = tl.where(inside, (dy - shared) / divisor, 0.0), y * divisor
    tl.store(DX + at, dy, inside)


def hc_mix(x: Tensor, matrix: Tensor, other: Tensor | None = None, other_matrix: Tensor | None = None) -> Tensor:
    tokens, m, n = matrix.shape
    width, other_n = x.shape[1] // n, 0 if other_matrix is None else other_matrix.shape[2]
    y, block = x.new_empty(tokens, m * width), min(triton.next_power_of_2(width), 1024)
    tensors = [each if each is None else each.contiguous() for each in (x, matrix, other, other_matrix)]
    _mix[tokens, triton.cdiv(width, block)](*tensors, y, m, n, other_n, width, triton.next_power_of_2(m), block)
    return y


def hc_mix_grad(dy: Tensor, x: Tensor, width: int) -> Tensor:
    m, n = dy.shape[1] // width, x.shape[1] // width
    out, block = x.new_empty(len(x), m, n, dtype=torch.float32), min(triton.next_power_of_2(width), 1024)
    _mix_gradient[(len(x) * m,)](dy.contiguous(), x.contiguous(), out, m, n, width, triton.next_power_of_2(n), block)
    return out


def hc_post_backward(
    dy: Tensor, streams: Tensor, carry: Tensor, result: Tensor, spread: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs, (columns, warps) = [x.contiguous() for x in (streams, carry, result, spread)], _EXPANDED
    dstreams, dcarry, dresult, dspread = outputs = list(map(torch.empty_like, inputs))
    n, width = carry.shape[1], result.shape[1]
    sizes = (n, width, triton.next_power_of_2(n), min(triton.next_power_of_2(width), columns))
    _expansion_backward[(len(dy),)](dy.contiguous(), *inputs, *outputs, *sizes, num_warps=warps)
    return dstreams, dcarry, dresult, dspread


def hc_pre_backward(
    dy: Tensor,
    shares: Tensor,
    streams: Tensor,
    through_norm: Tensor,
    dproduct: Tensor,
    projection: Tensor,
    base: Tensor | None,
) -> Tensor:
    (tokens, n), width, logits, (rows, columns, warps) = shares.shape, dy.shape[1], len(projection), _COLLAPSED
    inputs = [
        x if x is None else x.contiguous() for x in (dy, shares, streams, through_norm, dproduct, projection, base)
    ]
    out, depth = streams.new_empty(streams.shape), max(triton.next_power_of_2(logits), 16)
    tiles = triton.cdiv(tokens, rows) * triton.cdiv(width, columns) * n
    _collapse_backward[(tiles,)](*inputs, out, tokens, n, width, logits, depth, rows, columns, num_warps=warps)
    return out


def sinkhorn(x: Tensor, iterations: int, eps: float) -> tuple[Tensor, Tensor]:
    (tokens, n, _), steps = x.shape, 2 * iterations - 1
    y, divisors = x.new_empty(x.shape), x.new_empty(tokens, steps, n)
    _sinkhorn[(triton.cdiv(tokens, _TOKENS),)](
        x.contiguous(), y, divisors, tokens, eps, steps, n, triton.next_power_of_2(n), _TOKENS, num_warps=1
    )
    return y, divisors


def sinkhorn_backward(dy: Tensor, y: Tensor, divisors: Tensor) -> Tensor:
    (tokens, steps, n), dx = divisors.shape, torch.empty_like(y)
    _sinkhorn_backward[(triton.cdiv(tokens, _TOKENS),)](
        dy.contiguous(), y, divisors, dx, tokens, steps, n, triton.next_power_of_2(n), _TOKENS, num_warps=1
    )
    return dx
