"""Norm, clamp and RoPE: a program holds all heads of a token, as the two halves that rotate into each other."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, split_rows, sum_partials, warps_for


@jit
def _columns(
    pair: tl.tensor, HALF: tl.constexpr, TURNED: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first column of each pair, and how far on its partner is. Values that do not turn are paired too."""
    if INTERLEAVED:
        first, gap = 2 * pair, 1
    elif TURNED == HALF:
        first, gap = pair, HALF
    else:
        first, gap = pair + tl.where(pair < TURNED, 0, TURNED), tl.where(pair < TURNED, TURNED, HALF - TURNED)
    return first, gap


@jit
def _halves(P: tl.tensor, inside: tl.tensor, gap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(P, inside, 0.0).to(tl.float32), tl.load(P + gap, inside, 0.0).to(tl.float32)


@jit
def _mean(x: tl.tensor, NORM: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Over the NORM elements that are normed together: one head, or all."""
    total = tl.sum(x, 1, keep_dims=True)
    if NORM != 2 * HALF:
        total = tl.sum(total, 0, keep_dims=True)
    return total / NORM


@jit
def _rope_forward(
    X: tl.tensor,
    W: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    Y: tl.tensor,
    X_TOKEN: tl.constexpr,
    X_HEAD: tl.constexpr,
    eps: tl.tensor,
    clip: tl.tensor,
    NORM: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    first, gap = _columns(pair, HALF, TURNED, INTERLEAVED)
    at, inside = head * (2 * HALF) + first, (head < HEADS) & (pair < HALF)
    a, b = _halves(X + token * X_TOKEN + head * X_HEAD + first, inside, gap)
    cos = tl.load(COS + token * TURNED + pair, pair < TURNED, 1.0)
    sin = tl.load(SIN + token * TURNED + pair, pair < TURNED, 0.0)
    if W is not None:
        wa, wb = _halves(W + head * (0 if NORM == 2 * HALF else 2 * HALF) + first, inside, gap)
        scale = tl.rsqrt(_mean(a * a + b * b, NORM, HALF) + eps)
        a, b = a * scale * wa, b * scale * wb
    if clip is not None:
        a, b = tl.clamp(a, -clip, clip, tl.PropagateNan.ALL), tl.clamp(b, -clip, clip, tl.PropagateNan.ALL)
    out = Y + token * (HEADS * 2 * HALF) + at
    tl.store(out, a * cos - b * sin, inside)
    tl.store(out + gap, b * cos + a * sin, inside)


@jit
def _rope_backward(
    DY: tl.tensor,
    X: tl.tensor,
    W: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    DX: tl.tensor,
    DW: tl.tensor,
    tokens: tl.tensor,
    X_TOKEN: tl.constexpr,
    X_HEAD: tl.constexpr,
    DX_TOKEN: tl.constexpr,
    DX_HEAD: tl.constexpr,
    eps: tl.tensor,
    clip: tl.tensor,
    EACH: tl.constexpr,
    NORM: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    first, gap = _columns(pair, HALF, TURNED, INTERLEAVED)
    at, in_tile = head * (2 * HALF) + first, (head < HEADS) & (pair < HALF)
    if W is not None:
        wa, wb = _halves(W + head * (0 if NORM == 2 * HALF else 2 * HALF) + first, in_tile, gap)
        dwa, dwb = tl.zeros_like(wa), tl.zeros_like(wb)
    for i in range(EACH):
        token = program * EACH + i
        inside = in_tile & (token < tokens)
        dya, dyb = _halves(DY + token * (HEADS * 2 * HALF) + at, inside, gap)
        cos = tl.load(COS + token * TURNED + pair, (pair < TURNED) & (token < tokens), 1.0)
        sin = tl.load(SIN + token * TURNED + pair, (pair < TURNED) & (token < tokens), 0.0)
        a, b = _halves(X + token * X_TOKEN + head * X_HEAD + first, inside, gap)
        da, db = dya * cos + dyb * sin, dyb * cos - dya * sin
        if W is not None:
            scale = tl.where(inside, tl.rsqrt(_mean(a * a + b * b, NORM, HALF) + eps), 0.0)
            unit_a, unit_b = a * scale, b * scale
            a, b = unit_a * wa, unit_b * wb
        if clip is not None:
            da, db = tl.where(tl.abs(a) > clip, 0.0, da), tl.where(tl.abs(b) > clip, 0.0, db)
        if W is not None:
            dwa, dwb = dwa + da * unit_a, dwb + db * unit_b
            da, db = da * wa, db * wb
            along = _mean(da * unit_a + db * unit_b, NORM, HALF)
            da, db = (da - unit_a * along) * scale, (db - unit_b * along) * scale
        tl.store(DX + token * DX_TOKEN + head * DX_HEAD + first, da, inside)
        tl.store(DX + token * DX_TOKEN + head * DX_HEAD + first + gap, db, inside)
    if DW is not None:
        if NORM == 2 * HALF:
            tl.store(DW + program * NORM + first, tl.sum(dwa, 0, keep_dims=True), pair < HALF)
            tl.store(DW + program * NORM + first + gap, tl.sum(dwb, 0, keep_dims=True), pair < HALF)
        else:
            tl.store(DW + program * NORM + at, dwa, in_tile)
            tl.store(DW + program * NORM + at + gap, dwb, in_tile)


def _tile(x: Tensor, weight: Tensor | None, cos: Tensor, interleaved: bool) -> dict[str, Any]:
    heads, half = x.shape[1], x.shape[2] // 2
    block_heads, block_half = triton.next_power_of_2(heads), triton.next_power_of_2(half)
    return {
        "NORM": 0 if weight is None else len(weight),
        "HEADS": heads,
        "HALF": half,
        "TURNED": cos.shape[1],
        "INTERLEAVED": interleaved,
        "BLOCK_HEADS": block_heads,
        "BLOCK_HALF": block_half,
        "num_warps": warps_for(2 * block_heads * block_half),
    }


def norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    clip: float | None,
    interleaved: bool = False,
) -> Tensor:
    y = x.new_empty(x.shape)
    _rope_forward[(len(x),)](x, weight, cos, sin, y, *x.stride()[:2], eps, clip, **_tile(x, weight, cos, interleaved))
    return y


def norm_rope_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    clip: float | None,
    dx: Tensor,
    trained: bool = True,
    interleaved: bool = False,
) -> Tensor | None:
    (programs, each), tile = split_rows(len(x)), _tile(x, weight, cos, interleaved)
    dweight = None if weight is None or not trained else x.new_empty(programs, len(weight), dtype=torch.float32)
    tensors, strides = (dy.contiguous(), x, weight, cos, sin, dx, dweight), (*x.stride()[:2], *dx.stride()[:2])
    _rope_backward[(programs,)](*tensors, len(x), *strides, eps, clip, each, **tile)
    return None if dweight is None else sum_partials(dweight)


@jit
def _turn_ends(
    X: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    sign: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HEADS)[:, None]
    pair, column = tl.arange(0, BLOCK_PAIRS)[None, :], tl.arange(0, 2 * BLOCK_PAIRS)[None, :]
    at, inside = X + (token * HEADS + head) * D + (D - 2 * PAIRS) + column, (head < HEADS) & (column < 2 * PAIRS)
    a, b = tl.load(at, inside, 0.0).to(tl.float32).reshape(BLOCK_HEADS, BLOCK_PAIRS, 2).split()
    cos = tl.load(COS + token * PAIRS + pair, pair < PAIRS, 0.0)
    sin = tl.load(SIN + token * PAIRS + pair, pair < PAIRS, 0.0) * sign
    tl.store(at, tl.interleave(a * cos - b * sin, b * cos + a * sin), inside)


def rope_inplace(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> None:
    (tokens, heads, size), pairs = x.shape, cos.shape[1]
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(pairs)
    _turn_ends[(tokens,)](
        x, cos, sin, float(sign), heads, size, pairs, *blocks, num_warps=warps_for(2 * blocks[0] * blocks[1])
    )
