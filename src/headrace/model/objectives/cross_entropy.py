"""The cross-entropy, which is the default objective, and the base of all objectives that are sums over tokens."""

from abc import abstractmethod
from collections.abc import Iterator

from torch import Tensor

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


CROSS_ENTROPY = CrossEntropy()
