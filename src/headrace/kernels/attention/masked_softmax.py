"""The softmax of `mqa`, over the keys that a query sees and over its head's sink.

Scores are [queries * heads, keys] in fp32. The keys are tokens, then compressed KV entries, then padding.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.kernels.selection import kernel


class ChunkMask(NamedTuple):
    """The attention mask of a chunk of queries."""

    positions: Tensor  # [queries]
    block_ends: Tensor  # [entries], the last token of each compressed entry
    selected: Tensor | None  # [queries, entries], where an indexer has chosen among them
    first_query: int
    first_token: int
    num_tokens: int  # tokens among the keys
    window: int

    def _within(self, keys: Tensor, max_distance: Tensor) -> Tensor:
        distance = (self.first_query + torch.arange(len(max_distance), device=keys.device))[:, None] - keys
        return (distance >= 0) & (distance <= max_distance[:, None])

    def tokens(self) -> Tensor:
        keys = self.first_token + torch.arange(self.num_tokens, device=self.positions.device)
        return self._within(keys, self.positions.clamp(max=self.window - 1))

    def compressed(self) -> Tensor:
        visible = self._within(self.block_ends, self.positions)
        return visible if self.selected is None else visible & self.selected


def _softmax(scores: Tensor, sinks: Tensor, mask: ChunkMask, scale: float) -> tuple[Tensor, Tensor]:
    """The probabilities of the keys, and those of the sinks [queries * heads, 1]."""
    visible = torch.cat([mask.tokens(), mask.compressed()], 1)
    visible = pad(visible, (0, scores.shape[1] - visible.shape[1])).repeat_interleave(len(sinks), 0)
    logits = torch.cat([(scores * scale).where(visible, -torch.inf), sinks.repeat(len(mask.positions))[:, None]], 1)
    probs = logits.softmax(1)
    return probs[:, :-1], probs[:, -1:]


@kernel
def masked_softmax(scores: Tensor, sinks: Tensor, mask: ChunkMask, scale: float, dtype: torch.dtype) -> Tensor:
    return _softmax(scores, sinks, mask, scale)[0].to(dtype).contiguous()


@kernel
def masked_softmax_backward(
    scores: Tensor, dp: Tensor, sinks: Tensor, mask: ChunkMask, scale: float, dtype: torch.dtype, dsinks: Tensor
) -> tuple[Tensor, Tensor]:
    """The probabilities again, and the scaled scores' gradient. Each query's part of the sinks' goes to `dsinks`."""
    p, sink_probs = _softmax(scores, sinks, mask, scale)
    mean = (p * dp).sum(1, keepdim=True)
    dsinks.copy_((-sink_probs * mean).view_as(dsinks))
    return p.to(dtype).contiguous(), (p * (dp - mean)).to(dtype)
