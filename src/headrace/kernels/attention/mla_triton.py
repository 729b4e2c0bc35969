"""MLA's q, k and v in Triton. One program takes one token, some heads at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, warps_for

_MAX_BLOCK_HEADS = 16


@jit
def _pairs(HALF: tl.constexpr, BLOCK_HALF: tl.constexpr, INTERLEAVED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns that rotate, each beside its partner, and which of them exist."""
    index = tl.arange(0, 2 * BLOCK_HALF)[None, :]
    return index if INTERLEAVED else index // 2 + index % 2 * HALF, index < 2 * HALF


@jit
def _angles(
    COS: tl.tensor, SIN: tl.tensor, token: tl.tensor, HALF: tl.constexpr, BLOCK_HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    return tl.load(COS + token * HALF + pair, pair < HALF, 0.0), tl.load(SIN + token * HALF + pair, pair < HALF, 0.0)


@jit
def _apply_rope(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    a, b = tl.split(tl.reshape(x.to(tl.float32), [x.shape[0], x.shape[1] // 2, 2]))
    return tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), x.shape)


@jit
def _copy(SOURCE: tl.tensor, TARGET: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.arange(0, BLOCK)[None, :]
    mask = valid & (column < WIDTH)
    tl.store(TARGET + column, tl.load(SOURCE + column, mask), mask)


@jit
def _mla_qkv(
    Q: tl.tensor,
    KV: tl.tensor,
    K_ROPE: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    stride: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    HALF: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column, exists = _pairs(HALF, BLOCK_HALF, INTERLEAVED)
    cos, sin = _angles(COS, SIN, token, HALF, BLOCK_HALF)
    k_rope = _apply_rope(tl.load(K_ROPE + token * stride + column, exists, 0.0), cos, sin)
    for first in range(0, HEADS, BLOCK_HEADS):
        head = first + tl.arange(0, BLOCK_HEADS)[:, None]
        row = token * HEADS + head
        valid = head < HEADS
        offs = row * (NOPE_DIM + 2 * HALF) + NOPE_DIM + column
        mask = valid & exists
        tl.store(Q + offs, _apply_rope(tl.load(Q + offs, mask, 0.0), cos, sin), mask)
        tl.store(K + offs, k_rope, mask)
        _copy(KV + row * (NOPE_DIM + V_DIM), K + row * (NOPE_DIM + 2 * HALF), valid, NOPE_DIM, BLOCK)
        _copy(KV + row * (NOPE_DIM + V_DIM) + NOPE_DIM, V + row * V_DIM, valid, V_DIM, BLOCK)


@jit
def _mla_qkv_backward(
    DQ: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    DKV: tl.tensor,
    DK_ROPE: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    HALF: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column, exists = _pairs(HALF, BLOCK_HALF, INTERLEAVED)
    cos, sin = _angles(COS, SIN, token, HALF, BLOCK_HALF)
    dk_rope = tl.zeros([BLOCK_HEADS, 2 * BLOCK_HALF], tl.float32)
    for first in range(0, HEADS, BLOCK_HEADS):
        head = first + tl.arange(0, BLOCK_HEADS)[:, None]
        row = token * HEADS + head
        valid = head < HEADS
        offs = row * (NOPE_DIM + 2 * HALF) + NOPE_DIM + column
        mask = valid & exists
        tl.store(DQ + offs, _apply_rope(tl.load(DQ + offs, mask, 0.0), cos, -sin), mask)
        dk_rope += tl.load(DK + offs, mask, 0.0).to(tl.float32)
        _copy(DK + row * (NOPE_DIM + 2 * HALF), DKV + row * (NOPE_DIM + V_DIM), valid, NOPE_DIM, BLOCK)
        _copy(DV + row * V_DIM, DKV + row * (NOPE_DIM + V_DIM) + NOPE_DIM, valid, V_DIM, BLOCK)
    tl.store(DK_ROPE + token * (2 * HALF) + column, _apply_rope(tl.sum(dk_rope, 0, keep_dims=True), cos, -sin), exists)


def _tile(heads: int, nope_dim: int, half: int, v_dim: int) -> dict[str, Any]:
    block_heads = min(triton.next_power_of_2(heads), _MAX_BLOCK_HEADS)
    block_half = triton.next_power_of_2(half)
    return {
        "HEADS": heads,
        "NOPE_DIM": nope_dim,
        "HALF": half,
        "V_DIM": v_dim,
        "BLOCK_HEADS": block_heads,
        "BLOCK_HALF": block_half,
        "BLOCK": triton.next_power_of_2(max(nope_dim, v_dim)),
        # So few that no two warps hold the same element of q, which one would read after the other had rotated it.
        "num_warps": warps_for(2 * block_heads * block_half),
    }


def mla_qkv(
    q: Tensor, kv: Tensor, k_rope: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    tokens, heads, size = q.shape
    nope_dim = size - k_rope.shape[1]
    k = torch.empty_like(q)
    v = kv.new_empty(tokens, heads, kv.shape[2] - nope_dim)
    tile = _tile(heads, nope_dim, cos.shape[1], v.shape[2])
    _mla_qkv[(tokens,)](q, kv, k_rope, cos, sin, k, v, k_rope.stride(0), interleaved, **tile)
    return k, v


def mla_qkv_backward(
    dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    tokens, heads, v_dim = dv.shape
    half = cos.shape[1]
    nope_dim = dq.shape[2] - 2 * half
    dkv = dk.new_empty(tokens, heads, nope_dim + v_dim)
    dk_rope = dk.new_empty(tokens, 2 * half)
    _mla_qkv_backward[(tokens,)](dq, dk, dv, cos, sin, dkv, dk_rope, interleaved, **_tile(heads, nope_dim, half, v_dim))
    return dkv, dk_rope
