"""A teacher's likeliest tokens, and a student's forward KL from them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.model.objectives.objective import Column, Logits, TokenWise
from headrace.model.stage import Batch, Tally

TOP_IDS = "top_ids"
TOP_LOGPROBS = "top_logprobs"  # renormalised over those ids
_RANKED_TOGETHER = 256  # tokens. Ranking copies logits that have padding behind them.


@dataclass(frozen=True)
class _OverTheTop(TokenWise):
    top_k: int

    @property
    def columns(self) -> Mapping[str, Column]:
        return {TOP_IDS: Column(torch.int32, (self.top_k,)), TOP_LOGPROBS: Column(torch.float32, (self.top_k,))}


@dataclass(frozen=True)
class Teaching(_OverTheTop):
    """Fills the columns, and has no gradient."""

    words: int  # Only ids below this are ranked: a student's table may have less padding.

    def losses(self, logits: Logits, batch: Batch, tally: Tally, differentiates: bool) -> Tensor:
        assert not differentiates
        ids, logprobs = (batch.columns[name][logits.tokens] for name in (TOP_IDS, TOP_LOGPROBS))
        for start in range(0, len(ids), _RANKED_TOGETHER):
            piece = slice(start, start + _RANKED_TOGETHER)
            top = logits.values[piece, : self.words].topk(self.top_k)
            ids[piece] = top.indices
            logprobs[piece] = logits.scaled(top.values).log_softmax(-1)
        return logits.losses()


@dataclass(frozen=True)
class Distillation(_OverTheTop):
    """Its gradient is the student's probabilities less the teacher's.

    That is the cross-entropy's gradient, but for the target and the teacher's tokens. So only those are written anew.
    """

    figures = ("cross_entropy",)

    def losses(self, logits: Logits, batch: Batch, tally: Tally, differentiates: bool) -> Tensor:
        top_ids, teacher = (batch.columns[name][logits.tokens] for name in (TOP_IDS, TOP_LOGPROBS))
        targets = logits.targets[:, None]
        ids = torch.cat([targets.clamp(min=0), top_ids], dim=1).long()
        scaled = logits.scaled(logits.values.gather(1, ids))
        plain = logits.differentiate(batch.target_weight) if differentiates else logits.losses()
        tally.figures[0].add_(plain.sum())

        student = scaled - scaled[:, :1] - plain[:, None]  # log-probabilities, by way of the target's
        shares = teacher.exp()
        if differentiates:
            of_target = shares.where(top_ids == targets, 0).sum(1, keepdim=True)  # Then it is written twice, alike.
            excess = student.exp() - torch.cat([of_target, shares], dim=1)
            gradient = excess * logits.slope(scaled) * batch.target_weight
            logits.values.scatter_(1, ids, gradient.where(targets >= 0, 0).to(logits.values.dtype))
        return (shares * (teacher - student[:, 1:])).where(targets >= 0, 0).sum(1)
