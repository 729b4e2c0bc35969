"""Direct preference optimisation (DPO; Rafailov et al., 2023).

The two answers of a pair lie in one sequence. So the head can compare them within its use, and the layers
below run once.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from headrace.model.core.batch import Batch, Column, Logits, LossSums, Objective, Sweep

# A sequence's targets are ranked from 1, by pair and then side. A target has its rank, and how many targets come before
# its pair, before its pair's rejected answer, and before the next pair. Other tokens have zeros.
PAIR = "pair"
REFERENCE = "reference"  # the token's loss under the reference model


@dataclass(frozen=True)
class Dpo(Objective):
    beta: float
    metrics = ("reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy")
    sweeps = 2

    @property
    def columns(self) -> Mapping[str, Column]:
        return {PAIR: Column(torch.int64, (4,)), REFERENCE: Column(torch.float32)}

    def _token_weights(self, sweep: Sweep, batch: Batch, loss_sums: LossSums) -> Tensor:
        """Adds the loss, and returns the derivative [T] of each pair's loss by each of its tokens' losses."""
        cp = batch.cp
        shape = batch.lengths.shape
        losses = torch.cat([logits.losses() for logits in sweep()])
        log_ratios = (batch.columns[REFERENCE] - losses).view(shape)
        rank, start, middle, stop = batch.columns[PAIR].view(*shape, 4).unbind(2)
        ranked = log_ratios.new_zeros(shape[0], shape[1] * (cp.size if cp else 1) + 1)
        ranked.scatter_(1, rank, log_ratios.where(rank > 0, 0))
        if cp:
            ranked = cp.all_reduce(ranked)
        # In fp64, so that a pair's sum does not depend on what lies before it.
        prefix_sums = ranked.cumsum(1, dtype=torch.float64) * self.beta
        chosen = prefix_sums.gather(1, middle) - prefix_sums.gather(1, start)
        rejected = prefix_sums.gather(1, stop) - prefix_sums.gather(1, middle)
        margin = chosen - rejected

        is_first = rank == start + 1
        wins = (margin.sign() + 1) / 2  # A tie is half of one.
        loss_sums.loss.sub_(logsigmoid(margin).where(is_first, 0).sum())
        loss_sums.metrics.add_(torch.stack([chosen, rejected, margin, wins]).where(is_first, 0).sum((1, 2)))
        slope = self.beta * (-margin).sigmoid()
        return slope.where(rank <= middle, -slope).float().flatten()

    def score(self, sweep: Sweep, batch: Batch, loss_sums: LossSums) -> None:
        self._token_weights(sweep, batch, loss_sums)

    def differentiate(self, sweep: Sweep, batch: Batch, loss_sums: LossSums) -> Iterator[Logits]:
        weights = self._token_weights(sweep, batch, loss_sums) * batch.target_weight
        for logits in sweep():
            logits.differentiate(weights[logits.tokens])
            yield logits
