"""The lightning indexer (DeepSeek-V3.2, 2025), which chooses the keys that each query attends to.

Its result, `chosen` [T, K], has the indices of each query's keys within the micro-batch, and -1 where there is none.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.kernels.basic.gemm import matmul_fp32
from headrace.kernels.forest import Forest
from headrace.kernels.selection import kernel

SCORES_AT_ONCE = 1 << 25  # elements


def index_dtype(keys: int) -> torch.dtype:
    return torch.int16 if keys <= 1 << 15 else torch.int32


def query_chunks(forest: Forest, rate: int, heads_at_once: int) -> Iterator[tuple[slice, slice]]:
    """Runs of one sequence's queries whose scores fit in memory, each with the keys that it may see."""
    seq_len = forest.positions.shape[1]
    size = max(SCORES_AT_ONCE * rate // (seq_len * heads_at_once), 1)
    for first in range(0, forest.positions.numel(), seq_len):
        for start in range(first, first + seq_len, size):
            stop = min(start + size, first + seq_len)
            yield slice(start, stop), slice(first // rate, -(-stop // rate))


@kernel
def indexer_topk(
    q: Tensor,
    head_weights: Tensor | None,
    keys: Tensor,
    forest: Forest,
    top_k: int,
    rate: int = 1,
    ends: Tensor | None = None,
) -> Tensor:
    """Each query's top k of the keys that it sees, in ascending order and followed by -1. The earlier key wins a tie.

    q [T, heads, D] scores keys [C, D] by the sum of its heads' positive dot products, with `head_weights` [T, heads].
    A key stands for `rate` tokens, and is seen by the subtree of the last. `ends` [C] has those, as in `TokenBlocks`.
    """
    tokens = torch.arange(len(q), device=q.device)
    ends = tokens if ends is None else ends
    spans = forest.subtree_sizes.flatten()[ends.clamp(min=0)].masked_fill(ends < 0, 0)
    chosen = torch.full((len(q), top_k), -1, dtype=index_dtype(len(keys)), device=q.device)
    for queries, candidates in query_chunks(forest, rate, q.shape[1]):
        scores = matmul_fp32(q[queries].flatten(0, 1), keys[candidates].T).relu_().unflatten(0, (-1, q.shape[1]))
        scores = (scores if head_weights is None else scores.mul_(head_weights[queries, :, None])).sum(1)
        distance = tokens[queries, None] - ends[candidates]
        hidden = (distance < 0) | (distance >= spans[candidates])
        # Scores of exactly 0 can tie, and `topk` would settle that by where the document lies in its sequence.
        best = scores.masked_fill_(hidden, -torch.inf).argsort(descending=True, stable=True)[:, :top_k]
        best = (best + candidates.start).masked_fill_(hidden.gather(1, best), len(keys)).sort().values
        chosen[queries, : best.shape[1]] = best.masked_fill_(best == len(keys), -1)
    return chosen
