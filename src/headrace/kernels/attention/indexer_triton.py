"""The lightning indexer on a GPU: one kernel sums the heads' scores, and one selects by radix, so nothing is sorted.

Between them a score is a *rank*: an int32 that compares as the score does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels import arch
from headrace.kernels.attention.indexer import index_dtype, query_chunks
from headrace.kernels.common_triton import jit
from headrace.kernels.forest import Forest

_HIDDEN = tl.constexpr(-(2**31) + 1)  # the rank of a key that the query does not see
_RANKS_AT_ONCE = 1024  # A pass ends in sums over the whole program, which are slow on many warps.
_MANY_KEYS = 16384  # With more, a chunk has too few queries to fill the GPU with such small programs.


@jit
def _load_rows(ROWS: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(ROWS[:, None] + column, column < DIM, 0.0)


@jit(do_not_specialize=["first_query", "first_token", "queries", "first_key", "keys"])
def _rank_keys(
    Q: tl.tensor,
    HEAD_WEIGHTS: tl.tensor,
    K: tl.tensor,
    ENDS: tl.tensor,
    SIZES: tl.tensor,
    RANKS: tl.tensor,
    first_query: tl.tensor,
    first_token: tl.tensor,
    queries: tl.tensor,
    first_key: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Writes one tile of `RANKS`, which has room for whole tiles."""
    row = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    column = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    query = tl.minimum(row, queries - 1)
    key = first_key + tl.minimum(column, keys - 1)
    first = key if ENDS is None else tl.load(ENDS + key).to(tl.int32)
    stop = first + tl.load(SIZES + first, (first >= 0) & (column < keys), 0)
    low = first_token + tl.program_id(1) * QUERIES
    is_seen = tl.max(((first < low + QUERIES) & (stop > low)).to(tl.int32))

    k = _load_rows(K + key.to(tl.int64) * DIM, DIM, BLOCK)
    first_head = (first_query + query).to(tl.int64) * HEADS
    scores = tl.zeros([QUERIES, KEYS], tl.float32)
    for head in range(is_seen * HEADS):
        q = _load_rows(Q + (first_head + head) * DIM, DIM, BLOCK)
        products = tl.maximum(tl.dot(q, k.T, input_precision="ieee"), 0.0)
        if HEAD_WEIGHTS is not None:
            products *= tl.load(HEAD_WEIGHTS + first_head + head)[:, None]
        scores += products

    bits = scores.to(tl.int32, bitcast=True)
    ranks = tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), _HIDDEN + 1)
    token = first_token + query[:, None]
    visible = (first[None, :] <= token) & (token < stop[None, :])
    tl.store(RANKS + row[:, None] * width + column[None, :], tl.where(visible, ranks, _HIDDEN))


@jit
def _find_threshold(
    RANKS: tl.tensor, keys: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rank above which all keys are chosen, and the number of places for those that have exactly that rank.

    Each pass over the ranks settles two bits.
    """
    threshold = tl.full([], _HIDDEN, tl.int32) - 1
    step = tl.full([], 1 << 30, tl.int32)
    reaching = keys  # how many have at least the threshold
    beyond = keys * 0  # how many are above the range in which it is sought
    while (step > 0) & (reaching > TOP_K):
        low = threshold + step
        middle = low + step
        high = middle + step
        lows = tl.zeros([BLOCK], tl.int32)
        middles = tl.zeros([BLOCK], tl.int32)
        highs = tl.zeros([BLOCK], tl.int32)
        for start in range(0, keys, BLOCK):
            column = start + tl.arange(0, BLOCK)
            ranks = tl.load(RANKS + column, column < keys, _HIDDEN)
            lows += (ranks >= low).to(tl.int32)
            middles += (ranks >= middle).to(tl.int32)
            highs += (ranks >= high).to(tl.int32)
        threshold, reaching, beyond = _raise_to(low, tl.sum(lows), threshold, reaching, beyond, TOP_K)
        threshold, reaching, beyond = _raise_to(middle, tl.sum(middles), threshold, reaching, beyond, TOP_K)
        threshold, reaching, beyond = _raise_to(high, tl.sum(highs), threshold, reaching, beyond, TOP_K)
        step = step >> 2
    return threshold, tl.where(reaching > TOP_K, TOP_K - beyond, TOP_K)


@jit
def _raise_to(
    rank: tl.tensor, count: tl.tensor, threshold: tl.tensor, reaching: tl.tensor, beyond: tl.tensor, TOP_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Raises the threshold to a rank, if the `count` of keys that reach it is enough."""
    enough = count >= TOP_K
    beyond = tl.where(enough, beyond, tl.maximum(beyond, count))
    return tl.where(enough, rank, threshold), tl.where(enough, count, reaching), beyond


@jit(do_not_specialize=["first_query", "first_key"])
def _choose_keys(
    RANKS: tl.tensor,
    CHOSEN: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    keys: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists the chosen keys of one row of `RANKS` [queries, keys]."""
    RANKS += tl.program_id(0) * keys
    CHOSEN += (first_query + tl.program_id(0)).to(tl.int64) * TOP_K
    threshold, places = _find_threshold(RANKS, keys, TOP_K, BLOCK)
    count = 0
    for start in range(0, keys, BLOCK):
        column = start + tl.arange(0, BLOCK)
        ranks = tl.load(RANKS + column, column < keys, _HIDDEN)
        tied = (ranks == threshold).to(tl.int32)
        taken = (ranks > _HIDDEN) & ((ranks > threshold) | ((tied > 0) & (tl.cumsum(tied, 0) <= places)))
        slot = count + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(CHOSEN + slot, (first_key + column).to(CHOSEN.dtype.element_ty), taken & (slot < TOP_K))
        places -= tl.sum(tied)
        count += tl.sum(taken.to(tl.int32))


def _tile(q: Tensor) -> tuple[int, int]:
    """The queries and the keys of a program."""
    if q.dtype == torch.float32:
        return 16, 32
    return (64, 128) if arch.is_hopper(q.device) and q.shape[2] <= 128 else (64, 64)


def indexer_topk(
    q: Tensor,
    head_weights: Tensor | None,
    keys: Tensor,
    forest: Forest,
    top_k: int,
    rate: int = 1,
    ends: Tensor | None = None,
    offset: int = 0,
) -> Tensor:
    q = q.contiguous()
    keys = keys.contiguous()
    head_weights = None if head_weights is None else head_weights.float().contiguous()
    tokens, heads, head_dim = q.shape
    tile_queries, tile_keys = _tile(q)
    most_keys = forest.positions.shape[1] // rate
    at_once = min(triton.next_power_of_2(most_keys + tile_keys), _RANKS_AT_ONCE * (4 if most_keys > _MANY_KEYS else 1))
    chosen = torch.full((tokens, top_k), -1, dtype=index_dtype(len(keys)), device=q.device)
    for queries, first_token, candidates in query_chunks(forest, tokens, offset, rate, heads_at_once=1):
        num_queries = queries.stop - queries.start
        num_keys = candidates.stop - candidates.start
        grid = triton.cdiv(num_keys, tile_keys), triton.cdiv(num_queries, tile_queries)
        width = grid[0] * tile_keys
        ranks = q.new_empty(grid[1] * tile_queries, width, dtype=torch.int32)
        _rank_keys[grid](
            *(q, head_weights, keys, ends, forest.subtree_sizes, ranks),
            *(queries.start, first_token, num_queries, candidates.start, num_keys, width),
            *(heads, head_dim, max(triton.next_power_of_2(head_dim), 16), tile_queries, tile_keys),
            num_stages=3 if head_dim <= 128 else 2,
        )
        _choose_keys[(num_queries,)](
            ranks, chosen, queries.start, candidates.start, width, top_k, at_once, num_warps=max(at_once // 256, 1)
        )
        del ranks
    return chosen
