"""The advantages and losses of GRPO (Shao et al., 2024), as TRL computes them.

The losses are DAPO (Yu et al., 2025), Dr. GRPO (Liu et al., 2025), GSPO (Zheng et al., 2025) and CISPO (MiniMax, 2025).
Each token's term is also weighted by truncated importance sampling, for the gap between the sampler and the trainer.
All vectors here have an entry for each sampled token of the rollouts that are computed.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.model.objectives.policy import ADVANTAGE, MAX_RATIO, MIN_RATIO, OLD_LOGPROB, RATIO_CAP, WEIGHT

CLIP = 0.2  # How far the ratio to the old policy may go from 1.
CISPO_CAP = 5.0  # of that ratio
SAMPLER_CAP = 2.0  # of the trainer's probability over the sampler's
_STD_EPSILON = 1e-4


def group_advantages(rewards: Sequence[float | None], scales: bool) -> list[float]:
    """How far each reward is above its group's mean, with `scales` in standard deviations. None gets 0."""
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    mean = statistics.fmean(scored)
    spread = statistics.stdev(scored) + _STD_EPSILON if scales else 1
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


@dataclass(frozen=True, kw_only=True)
class RlLoss:
    """The loss on one step's rollouts, as a function of their log-probabilities.

    `old` are the trainer's own log-probabilities before the step's first update, or None during that update.
    """

    kind: str
    advantages: Tensor
    rollouts: Tensor  # the number of each token's rollout
    sampled: Tensor  # the sampler's log-probabilities
    all_rollouts: int  # of the step, also those that are not computed
    all_tokens: int
    max_new_tokens: int
    kl_coef: float = 0.0
    reference: Tensor | None = None

    def _rollout_means(self, values: Tensor) -> Tensor:
        """The mean of `values` over each token's rollout."""
        counts = torch.bincount(self.rollouts)
        return (values.new_zeros(len(counts)).index_add(0, self.rollouts, values) / counts.clamp(min=1))[self.rollouts]

    @property
    def _scale(self) -> Tensor | float:
        """The weight of each token's term in the loss."""
        if self.kind == "gspo":
            return 1 / (self.all_rollouts * torch.bincount(self.rollouts)[self.rollouts].double())
        return 1 / (self.all_rollouts * self.max_new_tokens if self.kind == "dr_grpo" else self.all_tokens)

    def _sampler_weights(self, old: Tensor) -> Tensor:
        return (old - self.sampled).exp().clamp(max=SAMPLER_CAP)

    def _ratios(self, logprobs: Tensor, old: Tensor) -> Tensor:
        return (self._rollout_means(logprobs - old) if self.kind == "gspo" else logprobs - old).exp()

    def _kl(self, logprobs: Tensor, old: Tensor) -> Tensor:
        """The k3 estimate of the KL divergence to the reference. The ratio makes its gradient unbiased."""
        assert self.reference is not None
        gap = self.reference - logprobs
        return (gap.exp() - gap - 1) * (logprobs - old).exp()

    def value(self, logprobs: Tensor, old: Tensor | None) -> Tensor:
        old = logprobs.detach() if old is None else old
        ratios = self._ratios(logprobs, old)
        if self.kind == "cispo":
            gains = ratios.detach().clamp(max=CISPO_CAP) * self.advantages * logprobs
        else:
            gains = torch.minimum(ratios * self.advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * self.advantages)
        terms = -gains * self._sampler_weights(old)
        if self.kl_coef:
            terms = terms + self.kl_coef * self._kl(logprobs, old)
        return (terms * self._scale).sum()

    @property
    def needs_logprobs(self) -> bool:
        """True if the head cannot find a token's gradient from that token alone, so a forward pass must come first."""
        return self.kind == "gspo" or bool(self.kl_coef)

    def weight_columns(self, logprobs: Tensor, old: Tensor | None) -> dict[str, Tensor]:
        """The head's columns for any loss: the weights whose cross-entropy has its gradient."""
        with torch.enable_grad():
            leaf = logprobs.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(self.value(leaf, old), leaf)
        return {WEIGHT: -gradient}

    def ratio_columns(self, old: Tensor | None) -> dict[str, Tensor]:
        """The head's columns for a loss that needs no log-probabilities beforehand."""
        advantages = self.advantages * self._scale
        if old is None:  # The ratio to the old policy is 1, so only that to the sampler is left.
            cap = torch.full_like(advantages, SAMPLER_CAP)
            return {ADVANTAGE: advantages, OLD_LOGPROB: self.sampled, RATIO_CAP: cap}
        bounds = {RATIO_CAP: CISPO_CAP} if self.kind == "cispo" else {MIN_RATIO: 1 - CLIP, MAX_RATIO: 1 + CLIP}
        columns = {ADVANTAGE: advantages * self._sampler_weights(old), OLD_LOGPROB: old}
        return columns | {name: torch.full_like(advantages, bound) for name, bound in bounds.items()}

    def sampler_kl(self, logprobs: Tensor) -> float:
        """The k3 estimate of the KL divergence from the sampler to the trainer, before the first update."""
        gap = logprobs - self.sampled
        return (gap.expm1() - gap).mean().item()

    def metrics(self, logprobs: Tensor, old: Tensor | None) -> dict[str, float]:
        """The loss, the share of the tokens that it clips, and the KL divergence to any reference."""
        old = logprobs if old is None else old
        ratios = self._ratios(logprobs, old)
        least, most = (-math.inf, CISPO_CAP) if self.kind == "cispo" else (1 - CLIP, 1 + CLIP)
        clipped = ((ratios < least) & (self.advantages < 0)) | ((ratios > most) & (self.advantages > 0))
        metrics = {"loss": self.value(logprobs, old).item(), "clipped_share": clipped.sum().item() / self.all_tokens}
        return metrics | ({"kl": self._kl(logprobs, old).mean().item()} if self.kl_coef else {})
