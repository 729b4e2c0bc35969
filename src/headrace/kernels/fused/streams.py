"""Hyper-connections: a program takes one token's streams, or the small matrices of several tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.fused.jit import jit

_TOKENS = 32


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
    BASE: tl.tensor,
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
    if BASE is not None:
        y += tl.load(BASE + at, inside, 0.0).to(tl.float32)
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


def mix(
    x: Tensor,
    matrix: Tensor,
    base: Tensor | None = None,
    other: Tensor | None = None,
    other_matrix: Tensor | None = None,
) -> Tensor:
    tokens, m, n = matrix.shape
    width, other_n = x.shape[1] // n, 0 if other_matrix is None else other_matrix.shape[2]
    y, block = x.new_empty(tokens, m * width), min(triton.next_power_of_2(width), 1024)
    tensors = [each if each is None else each.contiguous() for each in (x, matrix, base, other, other_matrix)]
    _mix[tokens, triton.cdiv(width, block)](*tensors, y, m, n, other_n, width, triton.next_power_of_2(m), block)
    return y


def mix_gradient(dy: Tensor, x: Tensor, width: int) -> Tensor:
    m, n = dy.shape[1] // width, x.shape[1] // width
    out, block = x.new_empty(len(x), m, n, dtype=torch.float32), min(triton.next_power_of_2(width), 1024)
    _mix_gradient[(len(x) * m,)](dy.contiguous(), x.contiguous(), out, m, n, width, triton.next_power_of_2(n), block)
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
