"""The softmax of `shared_keys.py`, over the keys that a query sees and over its head's sink.

Scores are [queries * heads, keys] in fp32. The keys are tokens, then entries, then padding.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.kernels.dispatch import kernel


class ChunkMask(NamedTuple):
    """What a run of queries sees."""

    positions: Tensor  # [queries]
    ends: Tensor  # [entries], the last token of each
    allowed: Tensor | None  # [queries, entries], where an indexer has chosen among them
    first_query: int
    first_token: int
    near: int  # tokens among the keys
    window: int

    def _within(self, keys: Tensor, reach: Tensor) -> Tensor:
        distance = (self.first_query + torch.arange(len(reach), device=keys.device))[:, None] - keys
        return (distance >= 0) & (distance <= reach[:, None])

    def tokens(self) -> Tensor:
        keys = self.first_token + torch.arange(self.near, device=self.positions.device)
        return self._within(keys, self.positions.clamp(max=self.window - 1))

    def entries(self) -> Tensor:
        seen = self._within(self.ends, self.positions)
        return seen if self.allowed is None else seen & self.allowed


def _softmax(scores: Tensor, sinks: Tensor, sight: ChunkMask, scale: float) -> tuple[Tensor, Tensor]:
    """The keys' shares, and the sinks' [queries * heads, 1]."""
    seen = torch.cat([sight.tokens(), sight.entries()], 1)
    seen = pad(seen, (0, scores.shape[1] - seen.shape[1])).repeat_interleave(len(sinks), 0)
    logits = torch.cat([(scores * scale).where(seen, -torch.inf), sinks.repeat(len(sight.positions))[:, None]], 1)
    shares = logits.softmax(1)
    return shares[:, :-1], shares[:, -1:]


@kernel
def masked_softmax(scores: Tensor, sinks: Tensor, sight: ChunkMask, scale: float, dtype: torch.dtype) -> Tensor:
    return _softmax(scores, sinks, sight, scale)[0].to(dtype).contiguous()


@kernel
def masked_softmax_backward(
    scores: Tensor, dp: Tensor, sinks: Tensor, sight: ChunkMask, scale: float, dtype: torch.dtype, dsinks: Tensor
) -> tuple[Tensor, Tensor]:
    """The probabilities again, and the scaled scores' gradient. Each query's part of the sinks' goes to `dsinks`."""
    p, sunk = _softmax(scores, sinks, sight, scale)
    mean = (p * dp).sum(1, keepdim=True)
    dsinks.copy_((-sunk * mean).view_as(dsinks))
    return p.to(dtype).contiguous(), (p * (dp - mean)).to(dtype)
