"""Attention in which all heads share one vector as both key and value, over a window of tokens and pooled entries.

No fused kernel of torch takes its heads of 512. But shared keys make all heads of a chunk of queries one tall matrix,
so plain products serve. Only one chunk's scores exist at a time, and backward computes them again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.attention.kv_compressor import ALIGNMENT
from headrace.kernels.attention.masked_softmax import ChunkMask, masked_softmax, masked_softmax_backward
from headrace.kernels.basic.gemm import matmul_fp32, matmul_into

QUERY_CHUNK = 256
_KEY_ALIGNMENT = 16  # Rows of scores then load as whole vectors.


class Chunk(NamedTuple):
    """Queries of one row, and ranges that hold all the tokens and entries that they see."""

    queries: slice
    tokens: slice
    entries: slice


TopkIndices = list[Tensor | None]
"""For each chunk, the entries [queries, top k] to which it is limited, counted from the start of its range."""


@dataclass(frozen=True)
class Mask:
    """What a query may see: its window, which includes itself, and the entries of its document that have ended."""

    positions: Tensor  # [R, S]
    window: int
    rate: int = 0  # 0 where there are no entries
    ends: Tensor | None = None  # see `Spans`

    def chunks(self) -> Iterator[Chunk]:
        length, back = self.positions.shape[1], -(-self.window // ALIGNMENT) * ALIGNMENT
        for row in range(0, self.positions.numel(), length):
            for start in range(row, row + length, QUERY_CHUNK):
                stop, entries = min(start + QUERY_CHUNK, row + length), slice(0, 0)
                if step := self.rate * ALIGNMENT:
                    entries = slice(row // step * ALIGNMENT, -(-stop // step) * ALIGNMENT)
                yield Chunk(slice(start, stop), slice(max(start - back, row), stop), entries)

    def sight(self, chunk: Chunk, chosen: Tensor | None = None) -> ChunkMask:
        positions = self.positions.flatten()[chunk.queries]
        ends = positions[:0] if self.ends is None else self.ends[chunk.entries]
        allowed = None
        if chosen is not None:
            allowed = positions.new_zeros(len(positions), len(ends), dtype=torch.bool).scatter_(1, chosen.long(), True)
        near = chunk.tokens.stop - chunk.tokens.start
        return ChunkMask(positions, ends, allowed, chunk.queries.start, chunk.tokens.start, near, self.window)


def indexer_topk(q: Tensor, head_weights: Tensor, keys: Tensor, reach: Mask, top_k: int) -> TopkIndices:
    """q [T, heads, D] scores keys [C, D] by the sum of its heads' positive products, with `head_weights` [T, heads]."""
    choice: TopkIndices = []
    for chunk in reach.chunks():
        candidates = keys[chunk.entries]
        if len(candidates) <= top_k:
            choice.append(None)
            continue
        scores = matmul_fp32(q[chunk.queries].flatten(0, 1), candidates.T).relu_().unflatten(0, (-1, q.shape[1]))
        scores = scores.mul_(head_weights[chunk.queries, :, None]).sum(1)
        # Scores of exactly 0 can tie, and `topk` would settle that by where the document lies in its row.
        order = scores.masked_fill_(~reach.sight(chunk).entries(), -torch.inf).argsort(descending=True, stable=True)
        choice.append(order[:, :top_k].to(torch.int16 if len(candidates) <= 1 << 15 else torch.int32))
    return choice


def _scores(
    q: Tensor, tokens: Tensor, entries: Tensor, reach: Mask, choice: TopkIndices | None
) -> Iterator[tuple[Chunk, ChunkMask, Tensor, Tensor]]:
    """Each chunk, what it sees, its keys [K, D], and their products with its heads [queries * heads, K] in fp32."""
    zeros = tokens.new_zeros(_KEY_ALIGNMENT, tokens.shape[1])
    for index, chunk in enumerate(reach.chunks()):
        parts = [tokens[chunk.tokens], entries[chunk.entries]]
        keys = torch.cat([*parts, zeros[: -sum(map(len, parts)) % _KEY_ALIGNMENT]])
        sight = reach.sight(chunk, choice[index] if choice else None)
        yield chunk, sight, keys, matmul_fp32(q[chunk.queries].flatten(0, 1), keys.T)


class MultiQueryAttention(torch.autograd.Function):
    """q [T, heads, D] with tokens [T, D], entries [C, D] and the logits `sinks` [heads] give [T, heads, D]."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        tokens: Tensor,
        entries: Tensor,
        sinks: Tensor,
        reach: Mask,
        choice: TopkIndices | None,
        scale: float,
    ) -> Tensor:
        ctx.save_for_backward(q, tokens, entries, sinks)
        ctx.settings, out = (reach, choice, scale), q.new_empty(q.shape)
        for chunk, sight, keys, scores in _scores(q, tokens, entries, reach, choice):
            p = masked_softmax(scores, sinks, sight, scale, q.dtype)
            matmul_into(p, keys, out[chunk.queries].flatten(0, 1), accumulate=False)
            del scores, p
        return out

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        (q, tokens, entries, sinks), (reach, choice, scale) = ctx.saved_tensors, ctx.settings
        dq, dsinks = q.new_empty(q.shape), sinks.new_empty(q.shape[:2])
        dtokens, dentries = (torch.zeros_like(x, dtype=torch.float32) for x in (tokens, entries))
        for chunk, sight, keys, scores in _scores(q, tokens, entries, reach, choice):
            dout = dy[0][chunk.queries].flatten(0, 1)
            p, dscores = masked_softmax_backward(
                scores, matmul_fp32(dout, keys.T), sinks, sight, scale, q.dtype, dsinks[chunk.queries]
            )
            matmul_into(dscores, keys, dq[chunk.queries].flatten(0, 1), accumulate=False, scale=scale)
            dkeys = matmul_fp32(p.T, dout)
            matmul_into(dscores.T, q[chunk.queries].flatten(0, 1), dkeys, accumulate=True, scale=scale)
            dtokens[chunk.tokens].add_(dkeys[: sight.near])
            dentries[chunk.entries].add_(dkeys[sight.near :][: len(sight.ends)])
            del scores, p, dscores
        return dq, dtokens.to(q.dtype), dentries.to(q.dtype), dsinks.sum(0), None, None, None
