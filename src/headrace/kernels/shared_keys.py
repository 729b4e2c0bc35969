"""Attention in which all heads share one vector as both key and value, over a window of tokens and pooled entries.

No fused kernel of torch takes its heads of 512. But shared keys make all heads of a chunk of queries one tall matrix,
so plain products serve. Only one chunk's scores exist at a time, and backward computes them again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.dense import accumulate_product, product_fp32
from headrace.kernels.pooling import ALIGNMENT

QUERIES = 256


class Chunk(NamedTuple):
    """Queries of one row, and ranges that hold all the tokens and entries that they see."""

    queries: slice
    tokens: slice
    entries: slice


Choice = list[Tensor | None]
"""For each chunk, the entries [queries, top k] to which it is limited, counted from the start of its range."""


@dataclass(frozen=True)
class Reach:
    """What a query may see: its window, which includes itself, and the entries of its document that have ended."""

    positions: Tensor  # [R, S]
    window: int
    rate: int = 0  # 0 where there are no entries
    ends: Tensor | None = None  # see `Spans`

    def chunks(self) -> Iterator[Chunk]:
        length, back = self.positions.shape[1], -(-self.window // ALIGNMENT) * ALIGNMENT
        for row in range(0, self.positions.numel(), length):
            for start in range(row, row + length, QUERIES):
                stop, entries = min(start + QUERIES, row + length), slice(0, 0)
                if step := self.rate * ALIGNMENT:
                    entries = slice(row // step * ALIGNMENT, -(-stop // step) * ALIGNMENT)
                yield Chunk(slice(start, stop), slice(max(start - back, row), stop), entries)

    def _range(self, part: slice) -> Tensor:
        return torch.arange(part.start, part.stop, device=self.positions.device)

    def _distances(self, chunk: Chunk, keys: Tensor) -> tuple[Tensor, Tensor]:
        """From each query back to each key, and to the start of its document."""
        return self._range(chunk.queries)[:, None] - keys, self.positions.flatten()[chunk.queries, None]

    def hidden_tokens(self, chunk: Chunk) -> Tensor:
        distance, most = self._distances(chunk, self._range(chunk.tokens))
        return (distance < 0) | (distance > most.clamp(max=self.window - 1))

    def hidden_entries(self, chunk: Chunk, chosen: Tensor | None = None) -> Tensor:
        assert self.ends is not None
        distance, most = self._distances(chunk, self.ends[chunk.entries])
        hidden = (distance < 0) | (distance > most)
        return hidden if chosen is None else hidden | torch.ones_like(hidden).scatter_(1, chosen.long(), False)


def choose_entries(q: Tensor, head_weights: Tensor, keys: Tensor, reach: Reach, top_k: int) -> Choice:
    """q [T, heads, D] scores keys [C, D] by the sum of its heads' positive products, with `head_weights` [T, heads]."""
    choice: Choice = []
    for chunk in reach.chunks():
        candidates = keys[chunk.entries]
        if len(candidates) <= top_k:
            choice.append(None)
            continue
        scores = product_fp32(q[chunk.queries].flatten(0, 1), candidates.T).relu_().unflatten(0, (-1, q.shape[1]))
        scores = scores.mul_(head_weights[chunk.queries, :, None]).sum(1)
        # Scores of exactly 0 can tie, and `topk` would settle that by where the document lies in its row.
        order = scores.masked_fill_(reach.hidden_entries(chunk), -torch.inf).argsort(descending=True, stable=True)
        choice.append(order[:, :top_k].to(torch.int16 if len(candidates) <= 1 << 15 else torch.int32))
    return choice


def _probabilities(
    q: Tensor, tokens: Tensor, entries: Tensor, sinks: Tensor, reach: Reach, choice: Choice | None, scale: float
) -> Iterator[tuple[Chunk, Tensor, Tensor]]:
    """Each chunk, its keys [K, D], and fp32 probabilities [queries * heads, K]. The last key is 0: the sink."""
    zeros = tokens.new_zeros(ALIGNMENT, tokens.shape[1])
    filler = torch.ones(1, ALIGNMENT, dtype=torch.bool, device=q.device)
    for index, chunk in enumerate(reach.chunks()):
        queries, keys = q[chunk.queries], torch.cat([tokens[chunk.tokens], entries[chunk.entries], zeros])
        hidden = [reach.hidden_tokens(chunk), filler.expand(len(queries), -1)]
        if reach.rate:
            hidden.insert(1, reach.hidden_entries(chunk, choice[index] if choice else None))
        scores = q.new_empty(*queries.shape[:2], len(keys), dtype=torch.float32)
        accumulate_product(queries.flatten(0, 1), keys.T, scores.flatten(0, 1), accumulate=False, scale=scale)
        scores.masked_fill_(torch.cat(hidden, 1)[:, None], -torch.inf)[..., -1].copy_(sinks)
        scores = scores.flatten(0, 1).softmax(1)
        yield chunk, keys, scores


class SharedKeyAttention(torch.autograd.Function):
    """q [T, heads, D] with tokens [T, D], entries [C, D] and the logits `sinks` [heads] give [T, heads, D]."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        tokens: Tensor,
        entries: Tensor,
        sinks: Tensor,
        reach: Reach,
        choice: Choice | None,
        scale: float,
    ) -> Tensor:
        ctx.save_for_backward(q, tokens, entries, sinks)
        ctx.settings, out = (reach, choice, scale), q.new_empty(q.shape)
        for chunk, keys, p in _probabilities(q, tokens, entries, sinks, reach, choice, scale):
            accumulate_product(p.to(q.dtype), keys, out[chunk.queries].flatten(0, 1), accumulate=False)
        return out

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        (q, tokens, entries, sinks), (reach, choice, scale) = ctx.saved_tensors, ctx.settings
        dq = q.new_empty(q.shape)
        dtokens, dentries, dsinks = (torch.zeros_like(x, dtype=torch.float32) for x in (tokens, entries, sinks))
        for chunk, keys, p in _probabilities(q, tokens, entries, sinks, reach, choice, scale):
            dout = dy[0][chunk.queries].flatten(0, 1)
            dscores = product_fp32(dout, keys.T).mul_(p)
            dscores.addcmul_(p, dscores.sum(1, keepdim=True), value=-1)
            dsinks += dscores[:, -1].unflatten(0, (-1, len(sinks))).sum(0)
            dscores = dscores.to(q.dtype)
            accumulate_product(dscores, keys, dq[chunk.queries].flatten(0, 1), accumulate=False, scale=scale)
            dkeys = product_fp32(p.to(q.dtype).T, dout)
            accumulate_product(dscores.T, q[chunk.queries].flatten(0, 1), dkeys, accumulate=True, scale=scale)
            near = chunk.tokens.stop - chunk.tokens.start
            dtokens[chunk.tokens].add_(dkeys[:near])
            dentries[chunk.entries].add_(dkeys[near:-ALIGNMENT])
        return dq, dtokens.to(q.dtype), dentries.to(q.dtype), dsinks, None, None, None
