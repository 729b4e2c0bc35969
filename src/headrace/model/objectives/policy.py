"""Every loss of a `Session`. They differ only in their columns, so one graph serves them all.

A target's loss is `weight` times its cross-entropy, less the clipped policy gradient's surrogate (Schulman et al.,
2017). Any function of the log-probabilities is a choice of `weight`.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from headrace.model.core.batch import Batch, Column, Logits, LossSums
from headrace.model.objectives.cross_entropy import TokenWise

WEIGHT, ADVANTAGE, OLD_LOGPROB = "weight", "advantage", "old_logprob"
MIN_RATIO, MAX_RATIO = "least_ratio", "most_ratio"
_ABSENT = {WEIGHT: 0, ADVANTAGE: 0, OLD_LOGPROB: 0, MIN_RATIO: 0, MAX_RATIO: math.inf}


class Policy(TokenWise):
    """Its scores are the plain cross-entropies, and its figure is the loss. A `target_weight` of 0 adds no gradient."""

    metrics = ("loss",)

    @property
    def columns(self) -> Mapping[str, Column]:
        return {name: Column(torch.float32, absent=value) for name, value in _ABSENT.items()}

    def losses(self, logits: Logits, batch: Batch, loss_sums: LossSums, differentiates: bool) -> Tensor:
        weight, advantage, old_logprob, least, most = (batch.columns[name][logits.tokens] for name in _ABSENT)
        plain = logits.losses()
        ratio = (-plain - old_logprob).exp().where(advantage != 0, 1)
        free, clipped = ratio * advantage, ratio.clamp(least, most) * advantage
        loss_sums.metrics[0].add_((weight * plain - free.minimum(clipped)).where(logits.targets >= 0, 0).sum())
        if differentiates:
            slope = weight + free.where(free <= clipped, 0)
            logits.differentiate(slope.where(batch.target_weight > 0, 0))
        return plain


POLICY = Policy()
