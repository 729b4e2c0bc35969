"""Top-k routing in Triton, as a counting sort.

One kernel selects experts and counts them for each block of tokens. A second takes each expert's running sum of those
counts, which tells every block where its permuted rows lie, and a third fills them. No block crosses two sequences.

A decode step has so few tokens that each assignment finds its row by counting those before it, which saves launches.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit, warps_for
from headrace.kernels.moe.routing import Routing, RoutingConfig

_SEQUENCES = tl.constexpr(8)  # whose counts a program reads at a time
_SUMMED_BLOCKS = 256
_BLOCK_TOKENS = 4  # Up to 128 experts, they fit one warp, whose many reductions then need no barrier.


@jit
def _block(seq_len: tl.tensor, BLOCK_T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tokens of this program, whose grid is (blocks in a sequence, sequences), and which of them exist."""
    position = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    return tl.program_id(1).to(tl.int64) * seq_len + position, position < seq_len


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
    LOGITS: tl.tensor, token: tl.tensor, valid: tl.tensor, SCORING: tl.constexpr, E: tl.constexpr, BLOCK_E: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Logits and scores, which are -inf and 0 past the last expert."""
    expert = tl.arange(0, BLOCK_E)[None, :]
    logits = tl.load(LOGITS + token[:, None] * E + expert, valid[:, None] & (expert < E), 0.0)
    logits = tl.where(expert < E, logits, float("-inf"))
    if SCORING == "softmax":
        exps = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores = exps / tl.sum(exps, 1, keep_dims=True)
    elif SCORING == "sigmoid":
        scores = tl.where(expert < E, tl.sigmoid(logits), 0.0)
    else:
        scores = tl.where(expert < E, tl.sqrt(_softplus(tl.where(logits < -80, -80.0, logits))), 0.0)
    return logits, scores


@jit
def _probs(scores: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    return scores if SCORING == "softmax" else scores / (tl.sum(scores, 1, keep_dims=True) + 1e-20)


@jit
def _limit_groups(
    sort_key: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    E: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> tl.tensor:
    """Ranks the experts outside the best groups below all others."""
    expert = tl.arange(0, BLOCK_E)[None, :]
    group = expert // (E // GROUPS)
    group_score = tl.full(sort_key.shape, float("-inf"), tl.float32)  # of each expert's group
    for number in range(GROUPS):
        members = tl.where(group == number, sort_key, float("-inf"))
        total, best = tl.max(members, 1, return_indices=True)
        if GROUP_BEST == 2:
            total += tl.max(tl.where(expert == best[:, None], float("-inf"), members), 1)
        group_score = tl.where(group == number, tl.maximum(total, -3e38)[:, None], group_score)
    for _ in range(TOP_GROUPS):
        group_score = tl.where(
            group == (tl.argmax(group_score, 1) // (E // GROUPS))[:, None], float("-inf"), group_score
        )
    return tl.where(group_score == float("-inf"), sort_key, -3.2e38)


@jit
def _select_experts(
    LOGITS: tl.tensor,
    LENGTHS: tl.tensor,
    EXPERT_BIAS: tl.tensor,
    FORCED: tl.tensor,
    EXPERTS: tl.tensor,
    COUNTS: tl.tensor,
    PROB_SUMS: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    seq_len: tl.tensor,
    SCORING: tl.constexpr,
    K: tl.constexpr,
    E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    token, exists = _block(seq_len, BLOCK_T)
    valid = tl.load(LENGTHS + token, exists, 0) > 0
    expert = tl.arange(0, BLOCK_E)
    sort_key, scores = _score(LOGITS, token, valid, SCORING, E, BLOCK_E)
    if FORCED is not None:
        chosen = tl.zeros([BLOCK_T, BLOCK_E], tl.int32)
        for k in range(K):
            forced = tl.minimum(tl.maximum(tl.load(FORCED + token * K + k, valid, 0), 0), E - 1).to(tl.int32)
            tl.store(EXPERTS + token * K + k, tl.where(valid, forced, -1), exists)
            chosen += (expert[None, :] == forced[:, None]).to(tl.int32)
    else:
        if EXPERT_BIAS is not None:
            sort_key = scores + tl.load(EXPERT_BIAS + expert, expert < E, float("-inf"))[None, :]
        elif TOP_GROUPS < GROUPS:
            sort_key = tl.where(expert[None, :] < E, scores, float("-inf"))
        # Logits that are not finite must still give K distinct, valid experts: they are used as addresses.
        sort_key = tl.where(sort_key > -3e38, sort_key, tl.where(expert < E, -3e38, float("-inf"))[None, :])
        if TOP_GROUPS < GROUPS:
            sort_key = _limit_groups(sort_key, GROUPS, TOP_GROUPS, GROUP_BEST, E, BLOCK_E)
        for k in range(K):
            best = tl.argmax(sort_key, 1)
            tl.store(EXPERTS + token * K + k, tl.where(valid, best, -1), exists)
            sort_key = tl.where(expert[None, :] == best[:, None], float("-inf"), sort_key)
        chosen = (sort_key == float("-inf")).to(tl.int32)
    if COUNTS is not None:
        tl.store(COUNTS + _table_column(BLOCK_E), tl.sum(tl.where(valid[:, None], chosen, 0), 0), expert < E)
        prob_sums = tl.sum(tl.where(valid[:, None], _probs(scores, SCORING), 0.0), 0)
        tl.store(PROB_SUMS + _table_column(BLOCK_E), prob_sums, expert < E)


@jit
def _sum_blocks(
    BLOCK_COUNTS: tl.tensor,
    BLOCK_PROB_SUMS: tl.tensor,
    COUNTS: tl.tensor,
    PROB_SUMS: tl.tensor,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Sums one expert's blocks of one sequence, and replaces each count by those before it. The grid is (E, R)."""
    first = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * blocks
    count = 0
    prob_sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, blocks, BLOCK):
        block = start + tl.arange(0, BLOCK)
        counts = tl.load(BLOCK_COUNTS + first + block, block < blocks, 0)
        prob_sums += tl.load(BLOCK_PROB_SUMS + first + block, block < blocks, 0.0)
        tl.store(BLOCK_COUNTS + first + block, count + tl.cumsum(counts, 0) - counts, block < blocks)
        count += tl.sum(counts)
    entry = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(COUNTS + entry, count)
    tl.store(PROB_SUMS + entry, tl.sum(prob_sums))


@jit
def _permute(
    LOGITS: tl.tensor,
    EXPERTS: tl.tensor,
    COUNTS: tl.tensor,
    COUNTS_BEFORE: tl.tensor,
    PERMUTED_INDEX: tl.tensor,
    TOKENS: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    OFFSETS: tl.tensor,
    seq_len: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    NORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    K: tl.constexpr,
    E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    token, exists = _block(seq_len, BLOCK_T)
    valid = tl.load(EXPERTS + token * K, exists, -1) >= 0
    expert = tl.arange(0, BLOCK_E)
    chosen = tl.zeros([BLOCK_T, BLOCK_E], tl.int32)
    for k in range(K):
        chosen += (expert[None, :] == tl.load(EXPERTS + token * K + k, exists, -1)[:, None]).to(tl.int32)
    _, topk_weights = _score(LOGITS, token, valid, SCORING, E, BLOCK_E)
    if NORMALIZE:
        topk_weights /= tl.sum(topk_weights * chosen, 1, keep_dims=True) + eps
    before = tl.load(COUNTS_BEFORE + _table_column(BLOCK_E), expert < E, 0)
    total = tl.zeros([BLOCK_E], tl.int32)
    for start in range(0, tl.num_programs(1), _SEQUENCES):
        sequence = start + tl.arange(0, _SEQUENCES)[:, None]
        counts = tl.load(COUNTS + sequence * E + expert[None, :], (sequence < tl.num_programs(1)) & (expert < E), 0)
        before += tl.sum(tl.where(sequence < tl.program_id(1), counts, 0), 0)
        total += tl.sum(counts, 0)
    ends = tl.cumsum(total, 0)
    permuted_index = (ends - total + before)[None, :] + tl.cumsum(chosen, 0) - chosen
    for k in range(K):
        picked = expert[None, :] == tl.load(EXPERTS + token * K + k, exists, -1)[:, None]
        perm_row = tl.sum(tl.where(picked, permuted_index, 0), 1)
        permuted_index += picked.to(tl.int32)  # A forced selection may repeat an expert.
        tl.store(PERMUTED_INDEX + token * K + k, tl.where(valid, perm_row, -1), exists)
        tl.store(TOKENS + perm_row, token, valid)
        tl.store(TOPK_WEIGHTS + perm_row, tl.sum(tl.where(picked, topk_weights, 0.0), 1) * scale, valid)
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        tl.store(OFFSETS, 0)
        tl.store(OFFSETS + 1 + expert, ends, expert < E)


@jit
def _permute_few(
    LOGITS: tl.tensor,
    EXPERTS: tl.tensor,
    PERMUTED_INDEX: tl.tensor,
    TOKENS: tl.tensor,
    TOPK_WEIGHTS: tl.tensor,
    OFFSETS: tl.tensor,
    assignments: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    NORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    K: tl.constexpr,
    E: tl.constexpr,
    BLOCK_A: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    """Program n gives assignment n its permuted row, and expert n its offset, as far as each exists."""
    number = tl.program_id(0)
    other = tl.arange(0, BLOCK_A)
    others_expert = tl.load(EXPERTS + other, other < assignments, -1)
    others_expert = tl.where(others_expert < 0, E, others_expert)  # Padding comes last.
    tl.store(OFFSETS + number, tl.sum((others_expert < number).to(tl.int32)), number <= E)
    if number < assignments:
        token = number // K
        own = tl.load(EXPERTS + number)
        perm_row = tl.sum(((others_expert < own) | ((others_expert == own) & (other < number))).to(tl.int32))
        expert = tl.arange(0, BLOCK_E)[None, :]
        _, scores = _score(LOGITS, tl.full([1], token, tl.int32), tl.full([1], True, tl.int1), SCORING, E, BLOCK_E)
        if NORMALIZE:
            chosen = tl.zeros([1, BLOCK_E], tl.int32)
            for k in tl.static_range(K):
                chosen += (expert == tl.load(EXPERTS + token * K + k)).to(tl.int32)
            scores /= tl.sum(scores * chosen) + eps
        tl.store(PERMUTED_INDEX + number, tl.where(own >= 0, perm_row, -1))
        tl.store(TOKENS + perm_row, token, own >= 0)
        tl.store(TOPK_WEIGHTS + perm_row, tl.sum(tl.where(expert == own, scores, 0.0)) * scale, own >= 0)


@jit
def _add_balance(
    COUNTS: tl.tensor,
    PROB_SUMS: tl.tensor,
    OFFSETS: tl.tensor,
    SEQUENCE_WEIGHT: tl.tensor,
    AUX_LOSS: tl.tensor,
    LOAD: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    expert = tl.arange(0, BLOCK_E)
    rows = tl.load(OFFSETS + expert + 1, expert < E) - tl.load(OFFSETS + expert, expert < E)
    tl.store(LOAD + expert, tl.load(LOAD + expert, expert < E) + rows, expert < E)
    terms = tl.zeros([_SEQUENCES, BLOCK_E], tl.float32)
    for start in range(0, sequences, _SEQUENCES):
        sequence = start + tl.arange(0, _SEQUENCES)[:, None]
        offs = sequence * E + expert[None, :]
        mask = (sequence < sequences) & (expert < E)
        weight = tl.load(SEQUENCE_WEIGHT + sequence, sequence < sequences, 0.0)
        terms += tl.load(COUNTS + offs, mask, 0) * weight * tl.load(PROB_SUMS + offs, mask, 0.0)
    tl.store(AUX_LOSS, tl.load(AUX_LOSS) + tl.sum(terms) * scale)


@jit
def _route_backward(
    LOGITS: tl.tensor,
    EXPERTS: tl.tensor,
    PERMUTED_INDEX: tl.tensor,
    DTOPK_WEIGHTS: tl.tensor,
    COUNTS: tl.tensor,
    SEQUENCE_WEIGHT: tl.tensor,
    DLOGITS: tl.tensor,
    aux_scale: tl.tensor,
    seq_len: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    NORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    K: tl.constexpr,
    E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    token, exists = _block(seq_len, BLOCK_T)
    valid = tl.load(EXPERTS + token * K, exists, -1) >= 0
    expert = tl.arange(0, BLOCK_E)[None, :]
    logits, scores = _score(LOGITS, token, valid, SCORING, E, BLOCK_E)
    chosen = tl.zeros([BLOCK_T, BLOCK_E], tl.float32)
    dtopk_weights = tl.zeros([BLOCK_T, BLOCK_E], tl.float32)
    for k in range(K):
        picked = expert == tl.load(EXPERTS + token * K + k, exists, -1)[:, None]
        dweight = tl.load(DTOPK_WEIGHTS + tl.load(PERMUTED_INDEX + token * K + k, valid, 0), valid, 0.0)
        chosen += picked.to(tl.float32)
        dtopk_weights += tl.where(picked, dweight[:, None] * scale, 0.0)
    # Whatever is normalised is a softmax of the scores' logarithms, so their gradient comes first.
    if NORMALIZE:
        topk_weights = scores / (tl.sum(scores * chosen, 1, keep_dims=True) + eps)
        dlogits = topk_weights * (dtopk_weights - chosen * tl.sum(topk_weights * dtopk_weights, 1, keep_dims=True))
    elif SCORING == "softmax":
        dlogits = scores * (dtopk_weights - tl.sum(scores * dtopk_weights, 1, keep_dims=True))
    else:
        dlogits = scores * dtopk_weights
    probs = _probs(scores, SCORING)
    counts = tl.load(COUNTS + tl.program_id(1) * E + expert, expert < E, 0)
    dprob_sums = counts * (tl.load(SEQUENCE_WEIGHT + tl.program_id(1)) * aux_scale)
    dlogits += probs * (dprob_sums - tl.sum(probs * dprob_sums, 1, keep_dims=True))
    if SCORING == "sigmoid":
        dlogits *= 1 - scores
    elif SCORING == "sqrtsoftplus":
        dlogits *= tl.where(logits < -80, 0.0, 0.5 * tl.sigmoid(logits)) / tl.maximum(scores * scores, 1e-36)
    offs = token[:, None] * E + expert
    tl.store(DLOGITS + offs, tl.where(valid[:, None], dlogits, 0.0), exists[:, None] & (expert < E))


def _tile(logits: Tensor, sequences: int, config: RoutingConfig) -> tuple[tuple[int, int], dict[str, Any]]:
    size, experts = logits.shape
    block_experts = triton.next_power_of_2(experts)
    grid = (triton.cdiv(size // sequences, _BLOCK_TOKENS), sequences)
    sizes = {
        "seq_len": size // sequences,
        "K": config.top_k,
        "E": experts,
        "BLOCK_T": _BLOCK_TOKENS,
        "BLOCK_E": block_experts,
    }
    return grid, {**sizes, "SCORING": config.scoring, "num_warps": warps_for(_BLOCK_TOKENS * block_experts)}


def route(
    logits: Tensor,
    lengths: Tensor,
    config: RoutingConfig,
    expert_bias: Tensor | None = None,
    forced: Tensor | None = None,
) -> Routing:
    size, n_experts = logits.shape
    sequences = len(lengths)
    top_k = config.top_k
    grid, tile = _tile(logits, sequences, config)
    experts = lengths.new_empty(size, top_k)
    permuted_index = lengths.new_empty(size, top_k)
    tokens = lengths.new_empty(size * top_k)
    topk_weights = logits.new_empty(size * top_k)
    by_block = (lengths.new_empty(n_experts, sequences, grid[0]), logits.new_empty(n_experts, sequences, grid[0]))
    counts = lengths.new_empty(sequences, n_experts)
    prob_sums = logits.new_empty(sequences, n_experts)
    offsets = lengths.new_empty(n_experts + 1)
    grouping = (config.groups, config.top_groups, config.group_best)
    _select_experts[grid](logits, lengths, expert_bias, forced, experts, *by_block, *grouping, **tile)
    _sum_blocks[n_experts, sequences](*by_block, counts, prob_sums, grid[0], _SUMMED_BLOCKS, num_warps=1)
    tensors = (logits, experts, counts, by_block[0], permuted_index, tokens, topk_weights, offsets)
    _permute[grid](*tensors, scale=float(config.scale), eps=config.eps, NORMALIZE=config.normalize, **tile)
    return Routing(experts, permuted_index, tokens, topk_weights, offsets, counts, prob_sums)


def route_few(
    logits: Tensor,
    lengths: Tensor,
    config: RoutingConfig,
    expert_bias: Tensor | None = None,
    forced: Tensor | None = None,
) -> tuple[Tensor, ...]:
    size, n_experts = logits.shape
    assignments = size * config.top_k
    block = triton.next_power_of_2(assignments)
    sizes = {"SCORING": config.scoring, "K": config.top_k, "E": n_experts, "BLOCK_E": triton.next_power_of_2(n_experts)}
    experts, permuted_index = (lengths.new_empty(size, config.top_k) for _ in range(2))
    permuted = (permuted_index, lengths.new_empty(assignments), logits.new_empty(assignments))
    offsets = lengths.new_empty(n_experts + 1)
    _select_experts[size, 1](
        *(logits, lengths, expert_bias, forced, experts, None, None),
        *(config.groups, config.top_groups, config.group_best, size),
        **sizes,
        BLOCK_T=1,
        num_warps=1,
    )
    _permute_few[(max(assignments, len(offsets)),)](
        *(logits, experts, *permuted, offsets, assignments, float(config.scale), config.eps, config.normalize),
        **sizes,
        BLOCK_A=block,
        num_warps=warps_for(block // 2),
    )
    return experts, *permuted, offsets


def add_balance(routing: Routing, sequence_weight: Tensor, scale: float, aux_loss: Tensor, load: Tensor) -> None:
    sequences, experts = routing.counts.shape
    tensors = (routing.counts, routing.prob_sums, routing.offsets, sequence_weight.contiguous(), aux_loss, load)
    _add_balance[(1,)](*tensors, sequences, float(scale), experts, triton.next_power_of_2(experts), num_warps=1)


def route_backward(
    logits: Tensor,
    routing: Routing,
    dtopk_weights: Tensor,
    sequence_weight: Tensor,
    aux_scale: float,
    config: RoutingConfig,
    dtype: torch.dtype,
) -> Tensor:
    grid, tile = _tile(logits, len(routing.counts), config)
    dlogits = torch.empty_like(logits, dtype=dtype)
    _route_backward[grid](
        *(logits, routing.experts, routing.permuted_index, dtopk_weights),
        *(routing.counts, sequence_weight.contiguous(), dlogits, float(aux_scale)),
        scale=float(config.scale),
        eps=config.eps,
        NORMALIZE=config.normalize,
        **tile,
    )
    return dlogits
