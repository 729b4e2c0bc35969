"""Weighted cross-entropy and the clipped policy gradient (PPO; Schulman et al., 2017): for a `Session`, and for RL.

A target's loss is `weight` times its cross-entropy, less PPO's clipped surrogate. Any function of the log-probabilities
is a choice of `weight`. The losses differ only in their columns, so one CUDA graph serves them all.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from headrace.kernels.basic.loss import cross_entropy
from headrace.model.core.batch import Batch, Column, Logits, LossSums
from headrace.model.objectives.cross_entropy import TokenWise

WEIGHT = "weight"
ADVANTAGE = "advantage"
OLD_LOGPROB = "old_logprob"
MIN_RATIO = "least_ratio"
MAX_RATIO = "most_ratio"
RATIO_CAP = "ratio_cap"  # Unlike a ratio that is clipped, one that this truncates keeps its gradient.
TEMPERATURE = "temperature"  # It divides the logits, for every loss and for the scores.
MIN_TEMPERATURE = 1e-6  # of those above 0. Far below it, logits would overflow.
_ABSENT = {
    WEIGHT: 0,
    ADVANTAGE: 0,
    OLD_LOGPROB: 0,
    MIN_RATIO: 0,
    MAX_RATIO: math.inf,
    RATIO_CAP: math.inf,
    TEMPERATURE: 1,
}


def _tempered_losses(logits: Logits, temperatures: Tensor, weight: Tensor | None = None) -> Tensor:
    """The cross-entropies at each token's temperature. With `weight`, the logits become their gradient."""
    return cross_entropy(logits.values, logits.targets, logits.scale, weight, logits.cap, None, 0.0, temperatures)


class Policy(TokenWise):
    """The policy loss, which it reports as a metric. Its scores are the unweighted cross-entropies.

    A `target_weight` of 0 adds no gradient.
    """

    metrics = ("loss",)

    @property
    def columns(self) -> Mapping[str, Column]:
        return {name: Column(torch.float32, absent=value) for name, value in _ABSENT.items()}

    def losses(self, logits: Logits, batch: Batch, loss_sums: LossSums, differentiates: bool) -> Tensor:
        columns = (batch.columns[name][logits.tokens] for name in _ABSENT)
        weight, advantage, old_logprob, min_ratio, max_ratio, cap, temperature = columns
        cross_entropy = _tempered_losses(logits, temperature)
        ratio = (-cross_entropy - old_logprob).exp().minimum(cap).where(advantage != 0, 1)
        unclipped = ratio * advantage
        clipped = ratio.clamp(min_ratio, max_ratio) * advantage
        losses = weight * cross_entropy - unclipped.minimum(clipped)
        loss_sums.metrics[0].add_(losses.where(logits.targets >= 0, 0).sum())
        if differentiates:
            slope = weight + unclipped.where(unclipped <= clipped, 0)
            _tempered_losses(logits, temperature, slope.where(batch.target_weight > 0, 0))
        return cross_entropy


POLICY = Policy()
