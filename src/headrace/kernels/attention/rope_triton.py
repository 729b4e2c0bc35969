"""RoPE in Triton. One program holds all heads of a token, as the two halves that rotate into each other."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, split_rows, sum_partials, warps_for


@jit
def _columns(
    pair: tl.tensor, HALF: tl.constexpr, ROTARY_PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first column of each pair, and how far on its partner is. Values that do not rotate are paired too."""
    if INTERLEAVED:
        first, gap = 2 * pair, 1
    elif ROTARY_PAIRS == HALF:
        first, gap = pair, HALF
    else:
        first = pair + tl.where(pair < ROTARY_PAIRS, 0, ROTARY_PAIRS)
        gap = tl.where(pair < ROTARY_PAIRS, ROTARY_PAIRS, HALF - ROTARY_PAIRS)
    return first, gap


@jit
def _halves(P: tl.tensor, mask: tl.tensor, gap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(P, mask, 0.0).to(tl.float32), tl.load(P + gap, mask, 0.0).to(tl.float32)


@jit
def _mean(x: tl.tensor, NORM: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """The mean over the NORM elements that are normed together: one head, or all."""
    total = tl.sum(x, 1, keep_dims=True)
    if NORM != 2 * HALF:
        total = tl.sum(total, 0, keep_dims=True)
    return total / NORM


@jit
def rope_forward(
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
    ROTARY_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    first, gap = _columns(pair, HALF, ROTARY_PAIRS, INTERLEAVED)
    offs = head * (2 * HALF) + first
    mask = (head < HEADS) & (pair < HALF)
    a, b = _halves(X + token * X_TOKEN + head * X_HEAD + first, mask, gap)
    cos = tl.load(COS + token * ROTARY_PAIRS + pair, pair < ROTARY_PAIRS, 1.0)
    sin = tl.load(SIN + token * ROTARY_PAIRS + pair, pair < ROTARY_PAIRS, 0.0)
    if W is not None:
        wa, wb = _halves(W + head * (0 if NORM == 2 * HALF else 2 * HALF) + first, mask, gap)
        scale = tl.rsqrt(_mean(a * a + b * b, NORM, HALF) + eps)
        a = a * scale * wa
        b = b * scale * wb
    if clip is not None:
        a = tl.clamp(a, -clip, clip, tl.PropagateNan.ALL)
        b = tl.clamp(b, -clip, clip, tl.PropagateNan.ALL)
    out = Y + token * (HEADS * 2 * HALF) + offs
    tl.store(out, a * cos - b * sin, mask)
    tl.store(out + gap, b * cos + a * sin, mask)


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
    ROWS_PER_PROGRAM: tl.constexpr,
    NORM: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROTARY_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    first, gap = _columns(pair, HALF, ROTARY_PAIRS, INTERLEAVED)
    offs = head * (2 * HALF) + first
    in_tile = (head < HEADS) & (pair < HALF)
    if W is not None:
        wa, wb = _halves(W + head * (0 if NORM == 2 * HALF else 2 * HALF) + first, in_tile, gap)
        dwa = tl.zeros_like(wa)
        dwb = tl.zeros_like(wb)
    for i in range(ROWS_PER_PROGRAM):
        token = program * ROWS_PER_PROGRAM + i
        mask = in_tile & (token < tokens)
        dya, dyb = _halves(DY + token * (HEADS * 2 * HALF) + offs, mask, gap)
        cos = tl.load(COS + token * ROTARY_PAIRS + pair, (pair < ROTARY_PAIRS) & (token < tokens), 1.0)
        sin = tl.load(SIN + token * ROTARY_PAIRS + pair, (pair < ROTARY_PAIRS) & (token < tokens), 0.0)
        a, b = _halves(X + token * X_TOKEN + head * X_HEAD + first, mask, gap)
        da = dya * cos + dyb * sin
        db = dyb * cos - dya * sin
        if W is not None:
            scale = tl.where(mask, tl.rsqrt(_mean(a * a + b * b, NORM, HALF) + eps), 0.0)
            unit_a = a * scale
            unit_b = b * scale
            a = unit_a * wa
            b = unit_b * wb
        if clip is not None:
            da = tl.where(tl.abs(a) > clip, 0.0, da)
            db = tl.where(tl.abs(b) > clip, 0.0, db)
        if W is not None:
            dwa = dwa + da * unit_a
            dwb = dwb + db * unit_b
            da = da * wa
            db = db * wb
            projection = _mean(da * unit_a + db * unit_b, NORM, HALF)
            da = (da - unit_a * projection) * scale
            db = (db - unit_b * projection) * scale
        tl.store(DX + token * DX_TOKEN + head * DX_HEAD + first, da, mask)
        tl.store(DX + token * DX_TOKEN + head * DX_HEAD + first + gap, db, mask)
    if DW is not None:
        if NORM == 2 * HALF:
            tl.store(DW + program * NORM + first, tl.sum(dwa, 0, keep_dims=True), pair < HALF)
            tl.store(DW + program * NORM + first + gap, tl.sum(dwb, 0, keep_dims=True), pair < HALF)
        else:
            tl.store(DW + program * NORM + offs, dwa, in_tile)
            tl.store(DW + program * NORM + offs + gap, dwb, in_tile)


def _tile(x: Tensor, weight: Tensor | None, cos: Tensor, interleaved: bool) -> dict[str, Any]:
    heads = x.shape[1]
    half = x.shape[2] // 2
    block_heads = triton.next_power_of_2(heads)
    block_half = triton.next_power_of_2(half)
    return {
        "NORM": 0 if weight is None else len(weight),
        "HEADS": heads,
        "HALF": half,
        "ROTARY_PAIRS": cos.shape[1],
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
    rope_forward[(len(x),)](x, weight, cos, sin, y, *x.stride()[:2], eps, clip, **_tile(x, weight, cos, interleaved))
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
    programs, each = split_rows(len(x)) if trained and weight is not None else (len(x), 1)
    tile = _tile(x, weight, cos, interleaved)
    dweight = None if weight is None or not trained else x.new_empty(programs, len(weight), dtype=torch.float32)
    tensors = (dy.contiguous(), x, weight, cos, sin, dx, dweight)
    strides = (*x.stride()[:2], *dx.stride()[:2])
    _rope_backward[(programs,)](*tensors, len(x), *strides, eps, clip, each, **tile)
    return None if dweight is None else sum_partials(dweight)


@jit
def _rope_inplace(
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
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_PAIRS)[None, :]
    column = tl.arange(0, 2 * BLOCK_PAIRS)[None, :]
    ptrs = X + (token * HEADS + head) * D + (D - 2 * PAIRS) + column
    mask = (head < HEADS) & (column < 2 * PAIRS)
    a, b = tl.load(ptrs, mask, 0.0).to(tl.float32).reshape(BLOCK_HEADS, BLOCK_PAIRS, 2).split()
    cos = tl.load(COS + token * PAIRS + pair, pair < PAIRS, 0.0)
    sin = tl.load(SIN + token * PAIRS + pair, pair < PAIRS, 0.0) * sign
    tl.store(ptrs, tl.interleave(a * cos - b * sin, b * cos + a * sin), mask)


def rope_inplace(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> None:
    tokens, heads, size = x.shape
    pairs = cos.shape[1]
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(pairs)
    _rope_inplace[(tokens,)](
        x, cos, sin, float(sign), heads, size, pairs, *blocks, num_warps=warps_for(2 * blocks[0] * blocks[1])
    )
