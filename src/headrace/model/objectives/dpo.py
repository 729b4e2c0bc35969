"""Direct preference optimisation (Rafailov et al., 2023).

The two answers of a pair lie side by side in one row. So the head can weigh them within its use, and the layers below
run once.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from headrace.model.core.batch import Batch, Column, Logits, LossSums, Objective, Sweep

PAIR = "pair"  # Where in its row a token's pair starts, where the rejected answer does, and where it ends; or zeros.
REFERENCE = "reference"  # the token's loss under the reference model


@dataclass(frozen=True)
class Dpo(Objective):
    beta: float
    metrics = ("reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy")
    sweeps = 2

    @property
    def columns(self) -> Mapping[str, Column]:
        return {PAIR: Column(torch.int64, (3,)), REFERENCE: Column(torch.float32)}

    def _weigh(self, sweep: Sweep, batch: Batch, loss_sums: LossSums) -> Tensor:
        """[T]: the derivative of its pair's loss by each token's loss."""
        cp, shape = batch.cp, batch.lengths.shape
        losses = torch.cat([logits.losses() for logits in sweep()])
        gains, pairs = (batch.columns[REFERENCE] - losses).view(shape), batch.columns[PAIR].view(*shape, 3)
        place = torch.arange(shape[1], device=gains.device)
        if cp:
            gains, place = cp.whole(gains), place + cp.index * shape[1]
        # In fp64, so that a pair's sum does not depend on what lies before it.
        before = pad(gains.cumsum(1, dtype=torch.float64), (1, 0)) * self.beta
        start, middle, stop = pairs.unbind(2)
        chosen = before.gather(1, middle) - before.gather(1, start)
        rejected = before.gather(1, stop) - before.gather(1, middle)
        margin = chosen - rejected

        opens = (place == start) & (stop > 0)
        wins = (margin.sign() + 1) / 2  # A tie is half of one.
        loss_sums.loss.sub_(logsigmoid(margin).where(opens, 0).sum())
        loss_sums.metrics.add_(torch.stack([chosen, rejected, margin, wins]).where(opens, 0).sum((1, 2)))
        pull = self.beta * (-margin).sigmoid()
        return pull.where(place < middle, -pull).float().flatten()

    def score(self, sweep: Sweep, batch: Batch, loss_sums: LossSums) -> None:
        self._weigh(sweep, batch, loss_sums)

    def differentiate(self, sweep: Sweep, batch: Batch, loss_sums: LossSums) -> Iterator[Logits]:
        weights = self._weigh(sweep, batch, loss_sums) * batch.target_weight
        for logits in sweep():
            logits.differentiate(weights[logits.tokens])
            yield logits
