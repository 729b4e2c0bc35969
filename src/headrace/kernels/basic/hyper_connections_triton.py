"""Hyper-connections in Triton. The residual streams are large, so each kernel does all its work in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit

_TOKENS = 32  # whose small matrices one program balances
_POST_TILE = (512, 1)  # columns and warps
_PRE_TILE = (64, 64, 4)  # tokens, columns and warps


@jit
def _add_mixed(
    y: tl.tensor, X: tl.tensor, MATRIX: tl.tensor, column: tl.tensor, M: tl.constexpr, N: tl.constexpr, H: tl.constexpr
) -> tl.tensor:
    token = tl.program_id(0).to(tl.int64)
    m = tl.arange(0, y.shape[0])[:, None]
    for n in tl.static_range(N):
        x = tl.load(X + (token * N + n) * H + column, column < H, 0.0).to(tl.float32)
        y += tl.load(MATRIX + (token * M + m) * N + n, m < M, 0.0) * x
    return y


@jit
def _hc_mix(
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
    m = tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    offs = (tl.program_id(0).to(tl.int64) * M + m) * H + column
    mask = (m < M) & (column < H)
    y = _add_mixed(tl.zeros([ROWS, BLOCK], tl.float32), X, MATRIX, column, M, N, H)
    if OTHER is not None:
        y = _add_mixed(y, OTHER, OTHER_MATRIX, column, M, OTHER_N, H)
    tl.store(Y + offs, y, mask)


@jit
def _hc_mix_grad(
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
def _hc_post_backward(
    DY: tl.tensor,
    RESIDUAL: tl.tensor,
    H_RES: tl.tensor,
    LAYER_OUT: tl.tensor,
    H_POST: tl.tensor,
    DRESIDUAL: tl.tensor,
    DH_RES: tl.tensor,
    DLAYER_OUT: tl.tensor,
    DH_POST: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    source = tl.arange(0, SIDE)[:, None]
    target = tl.arange(0, SIDE)[None, :]
    dh_res = tl.zeros([SIDE, SIDE], tl.float32)
    dh_post = tl.zeros([1, SIDE], tl.float32)
    for start in range(0, H, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        offs = (token * N + source) * H + column
        mask = (source < N) & (column < H)
        residual = tl.load(RESIDUAL + offs, mask, 0.0).to(tl.float32)
        layer_out = tl.load(LAYER_OUT + token * H + column, column < H, 0.0).to(tl.float32)
        dresidual = tl.zeros([SIDE, BLOCK], tl.float32)
        dlayer_out = tl.zeros([1, BLOCK], tl.float32)
        for n in tl.static_range(N):
            dy = tl.load(DY + (token * N + n) * H + column, column < H, 0.0).to(tl.float32)
            dresidual += tl.load(H_RES + (token * N + source) * N + n, source < N, 0.0) * dy
            dlayer_out += tl.load(H_POST + token * N + n) * dy
            dh_res += tl.where(target == n, tl.sum(residual * dy, 1, keep_dims=True), 0.0)
            dh_post += tl.where(target == n, tl.sum(layer_out * dy, 1, keep_dims=True), 0.0)
        tl.store(DRESIDUAL + offs, dresidual, mask)
        tl.store(DLAYER_OUT + token * H + column, dlayer_out, column < H)
    tl.store(DH_RES + (token * N + source) * N + target, dh_res, (source < N) & (target < N))
    tl.store(DH_POST + token * N + target, dh_post, target < N)


@jit
def _hc_pre_backward(
    DY: tl.tensor,
    H_PRE: tl.tensor,
    RESIDUAL: tl.tensor,
    NORM_GRAD_SCALE: tl.tensor,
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
    """One program has a tile of one residual stream. Its neighbours take the others, and find `DY` in the cache."""
    n = tl.program_id(0) % N
    tile = tl.program_id(0) // N
    ACROSS = tl.cdiv(H, BLOCK)
    token = (tile // ACROSS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tile % ACROSS * BLOCK + tl.arange(0, BLOCK)[None, :]
    logit = tl.arange(0, DEPTH)
    valid = token < tokens
    offs = (token * N + n) * H + column
    mask = valid & (column < H)
    total = tl.load(H_PRE + token * N + n, valid, 0.0) * tl.load(DY + token * H + column, mask, 0.0)
    total += tl.load(NORM_GRAD_SCALE + token, valid, 0.0) * tl.load(RESIDUAL + offs, mask, 0.0)
    if BASE is not None:
        total += tl.load(BASE + offs, mask, 0.0)
    dproduct = tl.load(DPRODUCT + token * LOGITS + logit[None, :], valid & (logit[None, :] < LOGITS), 0.0)
    weight = tl.load(PROJECTION + (logit[:, None] * N + n) * H + column, (logit[:, None] < LOGITS) & (column < H), 0.0)
    tl.store(OUT + offs, tl.dot(dproduct, weight, total, input_precision="ieee"), mask)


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
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    n = tl.arange(0, SIDE)[None, :]
    valid = (token < tokens) & (n < N)
    offs = (token * N + n)[:, :, None] * N + n[:, None, :]
    mask = valid[:, :, None] & valid[:, None, :]
    x = tl.load(X + offs, mask, 0.0)
    for step in range(STEPS):
        by_rows = step % 2 == 1
        divisor = tl.where(valid, tl.where(by_rows, tl.sum(x, 2), tl.sum(x, 1)) + eps, 1.0)
        tl.store(DIVISORS + (token * STEPS + step) * N + n, divisor, valid)
        x = x / tl.where(by_rows, divisor[:, :, None], divisor[:, None, :])
    tl.store(Y + offs, x, mask)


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
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    n = tl.arange(0, SIDE)[None, :]
    valid = (token < tokens) & (n < N)
    offs = (token * N + n)[:, :, None] * N + n[:, None, :]
    mask = valid[:, :, None] & valid[:, None, :]
    dy = tl.load(DY + offs, mask, 0.0)
    y = tl.load(Y + offs, mask, 0.0)
    for undone in range(STEPS):
        step = STEPS - 1 - undone
        by_rows = step % 2 == 1
        sums = tl.load(DIVISORS + (token * STEPS + step) * N + n, valid, 1.0)
        divisor = tl.where(by_rows, sums[:, :, None], sums[:, None, :])
        shared = tl.where(by_rows, tl.sum(dy * y, 2)[:, :, None], tl.sum(dy * y, 1)[:, None, :])
        dy = tl.where(mask, (dy - shared) / divisor, 0.0)
        y = y * divisor
    tl.store(DX + offs, dy, mask)


def hc_mix(x: Tensor, matrix: Tensor, other: Tensor | None = None, other_matrix: Tensor | None = None) -> Tensor:
    tokens, m, n = matrix.shape
    width = x.shape[1] // n
    other_n = 0 if other_matrix is None else other_matrix.shape[2]
    y = x.new_empty(tokens, m * width)
    block = min(triton.next_power_of_2(width), 1024)
    tensors = [each if each is None else each.contiguous() for each in (x, matrix, other, other_matrix)]
    _hc_mix[tokens, triton.cdiv(width, block)](*tensors, y, m, n, other_n, width, triton.next_power_of_2(m), block)
    return y


def hc_mix_grad(dy: Tensor, x: Tensor, width: int) -> Tensor:
    m = dy.shape[1] // width
    n = x.shape[1] // width
    out = x.new_empty(len(x), m, n, dtype=torch.float32)
    block = min(triton.next_power_of_2(width), 1024)
    _hc_mix_grad[(len(x) * m,)](dy.contiguous(), x.contiguous(), out, m, n, width, triton.next_power_of_2(n), block)
    return out


def hc_post_backward(
    dy: Tensor, residual: Tensor, h_res: Tensor, layer_out: Tensor, h_post: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = [x.contiguous() for x in (residual, h_res, layer_out, h_post)]
    columns, warps = _POST_TILE
    dresidual, dh_res, dlayer_out, dh_post = outputs = list(map(torch.empty_like, inputs))
    n = h_res.shape[1]
    width = layer_out.shape[1]
    sizes = (n, width, triton.next_power_of_2(n), min(triton.next_power_of_2(width), columns))
    _hc_post_backward[(len(dy),)](dy.contiguous(), *inputs, *outputs, *sizes, num_warps=warps)
    return dresidual, dh_res, dlayer_out, dh_post


def hc_pre_backward(
    dy: Tensor,
    h_pre: Tensor,
    residual: Tensor,
    norm_grad_scale: Tensor,
    dproduct: Tensor,
    projection: Tensor,
    base: Tensor | None,
) -> Tensor:
    tokens, n = h_pre.shape
    width = dy.shape[1]
    logits = len(projection)
    rows, columns, warps = _PRE_TILE
    inputs = [
        x if x is None else x.contiguous() for x in (dy, h_pre, residual, norm_grad_scale, dproduct, projection, base)
    ]
    out = residual.new_empty(residual.shape)
    depth = max(triton.next_power_of_2(logits), 16)
    tiles = triton.cdiv(tokens, rows) * triton.cdiv(width, columns) * n
    _hc_pre_backward[(tiles,)](*inputs, out, tokens, n, width, logits, depth, rows, columns, num_warps=warps)
    return out


def sinkhorn(x: Tensor, iterations: int, eps: float) -> tuple[Tensor, Tensor]:
    tokens, n, _ = x.shape
    steps = 2 * iterations - 1
    y = x.new_empty(x.shape)
    divisors = x.new_empty(tokens, steps, n)
    _sinkhorn[(triton.cdiv(tokens, _TOKENS),)](
        x.contiguous(), y, divisors, tokens, eps, steps, n, triton.next_power_of_2(n), _TOKENS, num_warps=1
    )
    return y, divisors


def sinkhorn_backward(dy: Tensor, y: Tensor, divisors: Tensor) -> Tensor:
    tokens, steps, n = divisors.shape
    dx = torch.empty_like(y)
    _sinkhorn_backward[(triton.cdiv(tokens, _TOKENS),)](
        dy.contiguous(), y, divisors, dx, tokens, steps, n, triton.next_power_of_2(n), _TOKENS, num_warps=1
    )
    return dx
