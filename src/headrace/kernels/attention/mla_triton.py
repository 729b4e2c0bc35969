"""Latent attention's q, k and v: a program takes one token, some heads at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, warps_for

_HEADS_AT_ONCE = 16


@jit
def _pairs(HALF: tl.constexpr, BLOCK_HALF: tl.constexpr, INTERLEAVED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns that turn, each beside its partner, and which of them exist."""
    index = tl.arange(0, 2 * BLOCK_HALF)[None, :]
    return index if INTERLEAVED else index // 2 + index % 2 * HALF, index < 2 * HALF


@jit
def _angles(
    COS: tl.tensor, SIN: tl.tensor, token: tl.tensor, HALF: tl.constexpr, BLOCK_HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    return tl.load(COS + token * HALF + pair, pair < HALF, 0.0), tl.load(SIN + token * HALF + pair, pair < HALF, 0.0)


@jit
def _turn(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    a, b = tl.split(tl.reshape(x.to(tl.float32), [x.shape[0], x.shape[1] // 2, 2]))
    return tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), x.shape)


@jit
def _copy(FROM: tl.tensor, TO: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.arange(0, BLOCK)[None, :]
    inside = real & (column < WIDTH)
    tl.store(TO + column, tl.load(FROM + column, inside), inside)


@jit
def _assemble(
    Q: tl.tensor,
    KV: tl.tensor,
    SHARED: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    stride: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    HALF: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column, exists = _pairs(HALF, BLOCK_HALF, INTERLEAVED)
    cos, sin = _angles(COS, SIN, token, HALF, BLOCK_HALF)
    shared = _turn(tl.load(SHARED + token * stride + column, exists, 0.0), cos, sin)
    for first in range(0, HEADS, BLOCK_HEADS):
        head = first + tl.arange(0, BLOCK_HEADS)[:, None]
        row, real = token * HEADS + head, head < HEADS
        at, inside = row * (PLAIN + 2 * HALF) + PLAIN + column, real & exists
        tl.store(Q + at, _turn(tl.load(Q + at, inside, 0.0), cos, sin), inside)
        tl.store(K + at, shared, inside)
        _copy(KV + row * (PLAIN + VALUE), K + row * (PLAIN + 2 * HALF), real, PLAIN, BLOCK)
        _copy(KV + row * (PLAIN + VALUE) + PLAIN, V + row * VALUE, real, VALUE, BLOCK)


@jit
def _assemble_backward(
    DQ: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    COS: tl.tensor,
    SIN: tl.tensor,
    DKV: tl.tensor,
    DSHARED: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    HALF: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column, exists = _pairs(HALF, BLOCK_HALF, INTERLEAVED)
    cos, sin = _angles(COS, SIN, token, HALF, BLOCK_HALF)
    dshared = tl.zeros([BLOCK_HEADS, 2 * BLOCK_HALF], tl.float32)
    for first in range(0, HEADS, BLOCK_HEADS):
        head = first + tl.arange(0, BLOCK_HEADS)[:, None]
        row, real = token * HEADS + head, head < HEADS
        at, inside = row * (PLAIN + 2 * HALF) + PLAIN + column, real & exists
        tl.store(DQ + at, _turn(tl.load(DQ + at, inside, 0.0), cos, -sin), inside)
        dshared += tl.load(DK + at, inside, 0.0).to(tl.float32)
        _copy(DK + row * (PLAIN + 2 * HALF), DKV + row * (PLAIN + VALUE), real, PLAIN, BLOCK)
        _copy(DV + row * VALUE, DKV + row * (PLAIN + VALUE) + PLAIN, real, VALUE, BLOCK)
    tl.store(DSHARED + token * (2 * HALF) + column, _turn(tl.sum(dshared, 0, keep_dims=True), cos, -sin), exists)


def _tile(heads: int, plain: int, half: int, value: int) -> dict[str, Any]:
    block_heads, block_half = min(triton.next_power_of_2(heads), _HEADS_AT_ONCE), triton.next_power_of_2(half)
    return {
        "HEADS": heads,
        "PLAIN": plain,
        "HALF": half,
        "VALUE": value,
        "BLOCK_HEADS": block_heads,
        "BLOCK_HALF": block_half,
        "BLOCK": triton.next_power_of_2(max(plain, value)),
        # So few that no two warps hold the same element of q, which one would read after the other had turned it.
        "num_warps": warps_for(2 * block_heads * block_half),
    }


def mla_qkv(
    q: Tensor, kv: Tensor, shared: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    tokens, heads, size = q.shape
    plain = size - shared.shape[1]
    k, v = torch.empty_like(q), kv.new_empty(tokens, heads, kv.shape[2] - plain)
    tile = _tile(heads, plain, cos.shape[1], v.shape[2])
    _assemble[(tokens,)](q, kv, shared, cos, sin, k, v, shared.stride(0), interleaved, **tile)
    return k, v


def mla_qkv_backward(
    dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    (tokens, heads, value), half = dv.shape, cos.shape[1]
    plain = dq.shape[2] - 2 * half
    dkv, dshared = dk.new_empty(tokens, heads, plain + value), dk.new_empty(tokens, 2 * half)
    _assemble_backward[(tokens,)](dq, dk, dv, cos, sin, dkv, dshared, interleaved, **_tile(heads, plain, half, value))
    return dkv, dshared
