"""Routing as a counting sort.

One kernel chooses experts and counts them for each block of tokens. A running sum over those counts, expert by expert,
tells every block where its slots lie, and a second kernel fills them. No block spans two rows.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.routing import Routing


@triton.jit
def _block(length: tl.tensor, BLOCK_T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tokens of this program, whose grid is (blocks in a row, rows), and which of them exist."""
    position = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    return tl.program_id(1).to(tl.int64) * length + position, position < length


@triton.jit
def _table_column(BLOCK_E: tl.constexpr) -> tl.tensor:
    """This program's entries in a table [E, R, blocks]."""
    return (tl.arange(0, BLOCK_E) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _softmax(
    LOGITS: tl.tensor, token: tl.tensor, real: tl.tensor, E: tl.constexpr, BLOCK_E: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    expert = tl.arange(0, BLOCK_E)[None, :]
    logits = tl.load(LOGITS + token[:, None] * E + expert, real[:, None] & (expert < E), 0.0)
    logits = tl.where(expert < E, logits, float("-inf"))
    odds = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    return logits, odds / tl.sum(odds, 1, keep_dims=True)


@triton.jit
def _choose(
    LOGITS: tl.tensor,
    LENGTHS: tl.tensor,
    EXPERTS: tl.tensor,
    COUNTS: tl.tensor,
    MASS: tl.tensor,
    length: tl.tensor,
    K: tl.constexpr,
    E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    token, exists = _block(length, BLOCK_T)
    real = tl.load(LENGTHS + token, exists, 0) > 0
    expert = tl.arange(0, BLOCK_E)
    logits, probs = _softmax(LOGITS, token, real, E, BLOCK_E)
    # Logits that are not finite must still give K distinct, valid experts: the choice is used as an address.
    rank = tl.where(logits > -3e38, logits, tl.where(expert < E, -3e38, float("-inf"))[None, :])
    for k in range(K):
        best = tl.argmax(rank, 1)
        tl.store(EXPERTS + token * K + k, tl.where(real, best, -1), exists)
        rank = tl.where(expert[None, :] == best[:, None], float("-inf"), rank)
    chosen = (rank == float("-inf")) & real[:, None]
    tl.store(COUNTS + _table_column(BLOCK_E), tl.sum(chosen.to(tl.int32), 0), expert < E)
    tl.store(MASS + _table_column(BLOCK_E), tl.sum(tl.where(real[:, None], probs, 0.0), 0), expert < E)


@triton.jit
def _assign(
    LOGITS: tl.tensor,
    EXPERTS: tl.tensor,
    ENDS: tl.tensor,
    SLOTS: tl.tensor,
    TOKENS: tl.tensor,
    GATES: tl.tensor,
    OFFSETS: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr,
    E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    token, exists = _block(length, BLOCK_T)
    real = tl.load(EXPERTS + token * K, exists, -1) >= 0
    expert = tl.arange(0, BLOCK_E)
    chosen = tl.zeros([BLOCK_T, BLOCK_E], tl.int32)
    for k in range(K):
        chosen += (expert[None, :] == tl.load(EXPERTS + token * K + k, exists, -1)[:, None]).to(tl.int32)
    _, gates = _softmax(LOGITS, token, real, E, BLOCK_E)
    if NORMALIZE:
        gates /= tl.where(real, tl.sum(gates * chosen, 1), 1.0)[:, None]
    ends = tl.load(ENDS + _table_column(BLOCK_E), expert < E, 0)
    slots = (ends - tl.sum(chosen, 0))[None, :] + tl.cumsum(chosen, 0) - 1
    for k in range(K):
        picked = expert[None, :] == tl.load(EXPERTS + token * K + k, exists, -1)[:, None]
        slot = tl.sum(tl.where(picked, slots, 0), 1)
        tl.store(SLOTS + token * K + k, tl.where(real, slot, -1), exists)
        tl.store(TOKENS + slot, token, real)
        tl.store(GATES + slot, tl.sum(tl.where(picked, gates, 0.0), 1) * scale, real)
    if (tl.program_id(0) == tl.num_programs(0) - 1) & (tl.program_id(1) == tl.num_programs(1) - 1):
        tl.store(OFFSETS, 0)
        tl.store(OFFSETS + 1 + expert, ends, expert < E)


@triton.jit
def _route_backward(
    LOGITS: tl.tensor,
    EXPERTS: tl.tensor,
    SLOTS: tl.tensor,
    DGATES: tl.tensor,
    DMASS: tl.tensor,
    DLOGITS: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr,
    E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    token, exists = _block(length, BLOCK_T)
    real = tl.load(EXPERTS + token * K, exists, -1) >= 0
    expert = tl.arange(0, BLOCK_E)[None, :]
    _, probs = _softmax(LOGITS, token, real, E, BLOCK_E)
    gates = tl.zeros([BLOCK_T, BLOCK_E], tl.float32)
    dgates = tl.zeros([BLOCK_T, BLOCK_E], tl.float32)
    for k in range(K):
        picked = expert == tl.load(EXPERTS + token * K + k, exists, -1)[:, None]
        dgate = tl.load(DGATES + tl.load(SLOTS + token * K + k, real, 0), real, 0.0)
        gates = tl.where(picked, probs, gates)
        dgates = tl.where(picked, dgate[:, None] * scale, dgates)
    # Normalised gates are a softmax over the chosen experts; others are entries of the softmax over all.
    gates = gates / tl.where(real, tl.sum(gates, 1), 1.0)[:, None] if NORMALIZE else probs
    dmass = tl.load(DMASS + tl.program_id(1) * E + expert, expert < E, 0.0)
    dlogits = gates * (dgates - tl.sum(gates * dgates, 1, keep_dims=True))
    dlogits += probs * (dmass - tl.sum(probs * dmass, 1, keep_dims=True))
    at = token[:, None] * E + expert
    tl.store(DLOGITS + at, tl.where(real[:, None], dlogits, 0.0), exists[:, None] & (expert < E))


@triton.jit
def _combine(
    X: tl.tensor,
    SLOTS: tl.tensor,
    BASE: tl.tensor,
    OUT: tl.tensor,
    K: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if BASE is not None:
        total = tl.load(BASE + token * H + column, column < H, 0.0).to(tl.float32)
    for k in tl.static_range(K):
        slot = tl.load(SLOTS + token * K + k).to(tl.int64)
        total += tl.load(X + slot * H + column, (column < H) & (slot >= 0), 0.0).to(tl.float32)
    tl.store(OUT + token * H + column, total, column < H)


def _tile(logits: Tensor, rows: int, top_k: int) -> tuple[tuple[int, int], dict[str, Any]]:
    size, experts = logits.shape
    block_experts = triton.next_power_of_2(experts)
    block_tokens = min(max(2048 // block_experts, 4), 16)
    grid = (triton.cdiv(size // rows, block_tokens), rows)
    return grid, {"length": size // rows, "K": top_k, "E": experts, "BLOCK_T": block_tokens, "BLOCK_E": block_experts}


def route(logits: Tensor, lengths: Tensor, top_k: int, normalize: bool, scale: float) -> Routing:
    (size, n_experts), rows = logits.shape, len(lengths)
    grid, tile = _tile(logits, rows, top_k)
    experts, slots = lengths.new_empty(size, top_k), lengths.new_empty(size, top_k)
    tokens, gates = lengths.new_empty(size * top_k), logits.new_empty(size * top_k)
    counts, mass = lengths.new_empty(n_experts, rows, grid[0]), logits.new_empty(n_experts, rows, grid[0])
    offsets = lengths.new_empty(n_experts + 1)
    _choose[grid](logits, lengths, experts, counts, mass, **tile)
    ends = counts.flatten().cumsum(0, dtype=torch.int32)
    _assign[grid](logits, experts, ends, slots, tokens, gates, offsets, scale=scale, NORMALIZE=normalize, **tile)
    row_counts = counts.transpose(0, 1).sum(2, dtype=torch.int32)
    return Routing(experts, slots, tokens, gates, offsets, row_counts, mass.transpose(0, 1).sum(2))


def route_backward(
    logits: Tensor, routing: Routing, dgates: Tensor, dmass: Tensor, normalize: bool, scale: float, dtype: torch.dtype
) -> Tensor:
    grid, tile = _tile(logits, len(dmass), routing.experts.shape[1])
    dlogits = torch.empty_like(logits, dtype=dtype)
    tensors = (logits, routing.experts, routing.slots, dgates, dmass.contiguous(), dlogits)
    _route_backward[grid](*tensors, scale=scale, NORMALIZE=normalize, **tile)
    return dlogits


def combine(x: Tensor, slots: Tensor, base: Tensor | None = None) -> Tensor:
    (size, top_k), width = slots.shape, x.shape[1]
    out = x.new_empty(size, width)
    _combine[(size, triton.cdiv(width, 1024))](x, slots, base, out, top_k, width, 1024)
    return out
