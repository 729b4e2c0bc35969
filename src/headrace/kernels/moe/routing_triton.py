"""Routing as a counting sort.

One kernel chooses experts and counts them for each block of tokens. A running sum over those counts, expert by expert,
tells every block where its slots lie, and a second kernel fills them. No block spans two rows.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit
from headrace.kernels.moe.routing import Routing, RoutingConfig


@jit
def _block(length: tl.tensor, BLOCK_T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tokens of this program, whose grid is (blocks in a row, rows), and which of them exist."""
    position = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    return tl.program_id(1).to(tl.int64) * length + position, position < length


@jit
def _table_column(BLOCK_E: tl.constexpr) -> tl.tensor:
    """This program's entries in a table [E, R, blocks]."""
    return (tl.arange(0, BLOCK_E) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)


@jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))  # 1 + small would round its digits away.
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.03, series, tl.log(1 + small))


@jit
def _score(
    LOGITS: tl.tensor, token: tl.tensor, real: tl.tensor, SCORING: tl.constexpr, E: tl.constexpr, BLOCK_E: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Logits and scores, which are -inf and 0 past the last expert."""
    expert = tl.arange(0, BLOCK_E)[None, :]
    logits = tl.load(LOGITS + token[:, None] * E + expert, real[:, None] & (expert < E), 0.0)
    logits = tl.where(expert < E, logits, float("-inf"))
    if SCORING == "softmax":
        odds = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores = odds / tl.sum(odds, 1, keep_dims=True)
    elif SCORING == "sigmoid":
        scores = tl.where(expert < E, tl.sigmoid(logits), 0.0)
    else:
        scores = tl.where(expert < E, tl.sqrt(_softplus(tl.where(logits < -80, -80.0, logits))), 0.0)
    return logits, scores


@jit
def _shares(scores: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    return scores if SCORING == "softmax" else scores / (tl.sum(scores, 1, keep_dims=True) + 1e-20)


@jit
def _limit_groups(
    rank: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, E: tl.constexpr, BLOCK_E: tl.constexpr
) -> tl.tensor:
    """Ranks the experts outside the best groups below all others."""
    expert = tl.arange(0, BLOCK_E)[None, :]
    group = expert // (E // GROUPS)
    merit = tl.full(rank.shape, float("-inf"), tl.float32)  # of each expert's group
    for number in range(GROUPS):
        members = tl.where(group == number, rank, float("-inf"))
        first, best = tl.max(members, 1, return_indices=True)
        second = tl.max(tl.where(expert == best[:, None], float("-inf"), members), 1)
        merit = tl.where(group == number, tl.maximum(first + second, -3e38)[:, None], merit)
    for _ in range(TOP_GROUPS):
        merit = tl.where(group == (tl.argmax(merit, 1) // (E // GROUPS))[:, None], float("-inf"), merit)
    return tl.where(merit == float("-inf"), rank, -3.2e38)


@jit
def _choose(
    LOGITS: tl.tensor,
    LENGTHS: tl.tensor,
    BIAS: tl.tensor,
    GIVEN: tl.tensor,
    EXPERTS: tl.tensor,
    COUNTS: tl.tensor,
    MASS: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    length: tl.tensor,
    SCORING: tl.constexpr,
    K: tl.constexpr,
    E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    token, exists = _block(length, BLOCK_T)
    real = tl.load(LENGTHS + token, exists, 0) > 0
    expert = tl.arange(0, BLOCK_E)
    rank, scores = _score(LOGITS, token, real, SCORING, E, BLOCK_E)
    if GIVEN is not None:
        chosen = tl.zeros([BLOCK_T, BLOCK_E], tl.int32)
        for k in range(K):
            given = tl.minimum(tl.maximum(tl.load(GIVEN + token * K + k, real, 0), 0), E - 1).to(tl.int32)
            tl.store(EXPERTS + token * K + k, tl.where(real, given, -1), exists)
            chosen += (expert[None, :] == given[:, None]).to(tl.int32)
    else:
        if BIAS is not None:
            rank = scores + tl.load(BIAS + expert, expert < E, float("-inf"))[None, :]
        elif TOP_GROUPS < GROUPS:
            rank = tl.where(expert[None, :] < E, scores, float("-inf"))
        # Logits that are not finite must still give K distinct, valid experts: the choice is used as an address.
        rank = tl.where(rank > -3e38, rank, tl.where(expert < E, -3e38, float("-inf"))[None, :])
        if TOP_GROUPS < GROUPS:
            rank = _limit_groups(rank, GROUPS, TOP_GROUPS, E, BLOCK_E)
        for k in range(K):
            best = tl.argmax(rank, 1)
            tl.store(EXPERTS + token * K + k, tl.where(real, best, -1), exists)
            rank = tl.where(expert[None, :] == best[:, None], float("-inf"), rank)
        chosen = (rank == float("-inf")).to(tl.int32)
    tl.store(COUNTS + _table_column(BLOCK_E), tl.sum(tl.where(real[:, None], chosen, 0), 0), expert < E)
    mass = tl.sum(tl.where(real[:, None], _shares(scores, SCORING), 0.0), 0)
    tl.store(MASS + _table_column(BLOCK_E), mass, expert < E)


@jit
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
    eps: tl.tensor,
    NORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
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
    _, gates = _score(LOGITS, token, real, SCORING, E, BLOCK_E)
    if NORMALIZE:
        gates /= tl.sum(gates * chosen, 1, keep_dims=True) + eps
    ends = tl.load(ENDS + _table_column(BLOCK_E), expert < E, 0)
    slots = (ends - tl.sum(chosen, 0))[None, :] + tl.cumsum(chosen, 0) - chosen
    for k in range(K):
        picked = expert[None, :] == tl.load(EXPERTS + token * K + k, exists, -1)[:, None]
        slot = tl.sum(tl.where(picked, slots, 0), 1)
        slots += picked.to(tl.int32)  # A given choice may repeat an expert.
        tl.store(SLOTS + token * K + k, tl.where(real, slot, -1), exists)
        tl.store(TOKENS + slot, token, real)
        tl.store(GATES + slot, tl.sum(tl.where(picked, gates, 0.0), 1) * scale, real)
    if (tl.program_id(0) == tl.num_programs(0) - 1) & (tl.program_id(1) == tl.num_programs(1) - 1):
        tl.store(OFFSETS, 0)
        tl.store(OFFSETS + 1 + expert, ends, expert < E)


@jit
def _route_backward(
    LOGITS: tl.tensor,
    EXPERTS: tl.tensor,
    SLOTS: tl.tensor,
    DGATES: tl.tensor,
    DMASS: tl.tensor,
    DLOGITS: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    NORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    K: tl.constexpr,
    E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    token, exists = _block(length, BLOCK_T)
    real = tl.load(EXPERTS + token * K, exists, -1) >= 0
    expert = tl.arange(0, BLOCK_E)[None, :]
    logits, scores = _score(LOGITS, token, real, SCORING, E, BLOCK_E)
    chosen = tl.zeros([BLOCK_T, BLOCK_E], tl.float32)
    dgates = tl.zeros([BLOCK_T, BLOCK_E], tl.float32)
    for k in range(K):
        picked = expert == tl.load(EXPERTS + token * K + k, exists, -1)[:, None]
        dgate = tl.load(DGATES + tl.load(SLOTS + token * K + k, real, 0), real, 0.0)
        chosen += picked.to(tl.float32)
        dgates += tl.where(picked, dgate[:, None] * scale, 0.0)
    # Whatever is normalised is a softmax of the scores' logarithms, so their gradient comes first.
    if NORMALIZE:
        gates = scores / (tl.sum(scores * chosen, 1, keep_dims=True) + eps)
        dlogits = gates * (dgates - chosen * tl.sum(gates * dgates, 1, keep_dims=True))
    elif SCORING == "softmax":
        dlogits = scores * (dgates - tl.sum(scores * dgates, 1, keep_dims=True))
    else:
        dlogits = scores * dgates
    shares, dmass = _shares(scores, SCORING), tl.load(DMASS + tl.program_id(1) * E + expert, expert < E, 0.0)
    dlogits += shares * (dmass - tl.sum(shares * dmass, 1, keep_dims=True))
    if SCORING == "sigmoid":
        dlogits *= 1 - scores
    elif SCORING == "sqrtsoftplus":
        dlogits *= tl.where(logits < -80, 0.0, 0.5 * tl.sigmoid(logits)) / tl.maximum(scores * scores, 1e-36)
    at = token[:, None] * E + expert
    tl.store(DLOGITS + at, tl.where(real[:, None], dlogits, 0.0), exists[:, None] & (expert < E))


@jit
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


def _tile(logits: Tensor, rows: int, rule: RoutingConfig) -> tuple[tuple[int, int], dict[str, Any]]:
    size, experts = logits.shape
    block_experts = triton.next_power_of_2(experts)
    block_tokens = min(max(2048 // block_experts, 4), 16)
    grid = (triton.cdiv(size // rows, block_tokens), rows)
    sizes = {"length": size // rows, "K": rule.top_k, "E": experts, "BLOCK_T": block_tokens, "BLOCK_E": block_experts}
    return grid, {**sizes, "SCORING": rule.scoring}


def route(
    logits: Tensor, lengths: Tensor, rule: RoutingConfig, bias: Tensor | None = None, given: Tensor | None = None
) -> Routing:
    (size, n_experts), rows, top_k = logits.shape, len(lengths), rule.top_k
    grid, tile = _tile(logits, rows, rule)
    experts, slots = lengths.new_empty(size, top_k), lengths.new_empty(size, top_k)
    tokens, gates = lengths.new_empty(size * top_k), logits.new_empty(size * top_k)
    counts, mass = lengths.new_empty(n_experts, rows, grid[0]), logits.new_empty(n_experts, rows, grid[0])
    offsets = lengths.new_empty(n_experts + 1)
    _choose[grid](logits, lengths, bias, given, experts, counts, mass, rule.groups, rule.top_groups, **tile)
    ends = counts.flatten().cumsum(0, dtype=torch.int32)
    tensors = (logits, experts, ends, slots, tokens, gates, offsets)
    _assign[grid](*tensors, scale=float(rule.scale), eps=rule.eps, NORMALIZE=rule.normalize, **tile)
    row_counts = counts.transpose(0, 1).sum(2, dtype=torch.int32)
    return Routing(experts, slots, tokens, gates, offsets, row_counts, mass.transpose(0, 1).sum(2))


def route_backward(
    logits: Tensor, routing: Routing, dgates: Tensor, dmass: Tensor, rule: RoutingConfig, dtype: torch.dtype
) -> Tensor:
    grid, tile = _tile(logits, len(dmass), rule)
    dlogits = torch.empty_like(logits, dtype=dtype)
    tensors = (logits, routing.experts, routing.permuted_index, dgates, dmass.contiguous(), dlogits)
    _route_backward[grid](*tensors, scale=float(rule.scale), eps=rule.eps, NORMALIZE=rule.normalize, **tile)
    return dlogits


def combine(x: Tensor, slots: Tensor, base: Tensor | None = None) -> Tensor:
    (size, top_k), width = slots.shape, x.shape[1]
    out = x.new_empty(size, width)
    _combine[(size, triton.cdiv(width, 1024))](x, slots, base, out, top_k, width, 1024)
    return out
