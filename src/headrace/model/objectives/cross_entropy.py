"""The cross-entropy, which is the default objective, and the base of all objectives that are sums over tokens."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.kernels.basic.loss import cross_entropy
from headrace.model.core.batch import Batch, Logits, LossSums, Objective, Sweep


class TokenWise(Objective):
    """An objective that is a sum over tokens, for which one sweep over the logits is enough."""

    @abstractmethod
    def losses(self, logits: Logits, batch: Batch, loss_sums: LossSums, differentiates: bool) -> Tensor:
        """Each token's loss, [C]. With `differentiates`, it leaves their gradient in `logits`."""

    def _add(self, logits: Logits, batch: Batch, loss_sums: LossSums, differentiates: bool) -> None:
        losses = self.losses(logits, batch, loss_sums, differentiates)
        loss_sums.loss.add_(losses.sum())
        if batch.scores is not None:
            batch.scores.losses[logits.tokens].copy_(losses)

    def score(self, sweep: Sweep, batch: Batch, loss_sums: LossSums) -> None:
        for logits in sweep():
            self._add(logits, batch, loss_sums, differentiates=False)
            if batch.scores is not None:  # The scale and the cap keep the logits' order.
                batch.scores.hits[logits.tokens].copy_(logits.values.argmax(-1) == logits.targets)

    def differentiate(self, sweep: Sweep, batch: Batch, loss_sums: LossSums) -> Iterator[Logits]:
        for logits in sweep():
            self._add(logits, batch, loss_sums, differentiates=True)
            yield logits


class CrossEntropy(TokenWise):
    def losses(self, logits: Logits, batch: Batch, loss_sums: LossSums, differentiates: bool) -> Tensor:
        return logits.differentiate(batch.target_weight) if differentiates else logits.losses()


@dataclass(frozen=True)
class CrossEntropyWithZLoss(TokenWise):
    """The cross-entropy with PaLM's z-loss (Chowdhery et al., 2022): the squared log-sum-exp of a target's logits.

    The z-loss joins the gradient, weighted by `coef`, and is reported apart from the loss.
    """

    coef: float
    metrics = ("z_loss",)

    def losses(self, logits: Logits, batch: Batch, loss_sums: LossSums, differentiates: bool) -> Tensor:
        weight = batch.target_weight if differentiates else None
        z_losses = torch.empty_like(logits.targets, dtype=torch.float32)
        losses = cross_entropy(logits.values, logits.targets, logits.scale, weight, logits.cap, z_losses, self.coef)
        loss_sums.metrics[0].add_(z_losses.sum())
        return losses


CROSS_ENTROPY = CrossEntropy()
