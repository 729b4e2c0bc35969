"""The lightning indexer (DeepSeek-V3.2, 2025), which chooses the keys that each query attends to.

Its result, `chosen` [T, K], has the indices of each query's keys within the micro-batch, and -1 where there is none.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.forest import Forest
from headrace.kernels.selection import kernel

SCORES_AT_ONCE = 1 << 25  # elements


def index_dtype(keys: int) -> torch.dtype:
    return torch.int16 if keys <= 1 << 15 else torch.int32


class Chunk(NamedTuple):
    """A run of one sequence's queries whose scores fit in memory."""

    queries: slice  # of q
    first_token: int  # the first one's place in the forest
    keys: slice  # those that it may see


def query_chunks(forest: Forest, queries: int, offset: int, rate: int, heads_at_once: int) -> Iterator[Chunk]:
    sequences, seq_len = forest.positions.shape
    each = queries // sequences
    size = max(SCORES_AT_ONCE * rate // (seq_len * heads_at_once), 1)
    for sequence, start in itertools.product(range(sequences), range(0, each, size)):
        count = min(size, each - start)
        first_query = sequence * each + start
        first_token = sequence * seq_len + offset + start
        keys = slice(sequence * seq_len // rate, -(-(first_token + count) // rate))
        yield Chunk(slice(first_query, first_query + count), first_token, keys)


@kernel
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
    """Each query's top k of the keys that it sees, in ascending order and followed by -1. The earlier key wins a tie.

    q [T, heads, D] scores keys [C, D] by the sum of its heads' positive dot products, with `head_weights` [T, heads].
    A key stands for `rate` tokens, and is seen by the subtree of the last. `ends` [C] has those, as in `TokenBlocks`.
    The queries may be only a part of each sequence, which starts at `offset`.
    """
    tokens = torch.arange(forest.positions.numel(), device=q.device)
    ends = tokens if ends is None else ends
    spans = forest.subtree_sizes.flatten()[ends.clamp(min=0)].masked_fill(ends < 0, 0)
    chosen = torch.full((len(q), top_k), -1, dtype=index_dtype(len(keys)), device=q.device)
    for queries, first_token, candidates in query_chunks(forest, len(q), offset, rate, q.shape[1]):
        by_head = q[queries].float().transpose(0, 1)
        products = torch.bmm(by_head, keys[candidates].float().T.expand(len(by_head), -1, -1)).relu_()
        scores = (products if head_weights is None else products.mul_(head_weights[queries].T[..., None])).sum(0)
        distance = tokens[first_token : first_token + len(scores), None] - ends[candidates]
        hidden = (distance < 0) | (distance >= spans[candidates])
        # Scores of exactly 0 can tie, and `topk` would settle that by where the document lies in its sequence.
        best = scores.masked_fill_(hidden, -torch.inf).argsort(descending=True, stable=True)[:, :top_k]
        best = (best + candidates.start).masked_fill_(hidden.gather(1, best), len(keys)).sort().values
        chosen[queries, : best.shape[1]] = best.masked_fill_(best == len(keys), -1)
    return chosen
