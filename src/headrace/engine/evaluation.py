"""The evaluation loop: the loss and accuracy of held-out sequences, over all ranks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from headrace.base.public_types import Evaluation, TokenLoss
from headrace.data import Rows, decode_ahead
from headrace.engine.forward_step import ForwardStep, passes_over
from headrace.engine.inputs import describe_packing
from headrace.engine.state import TrainState
from headrace.model.objectives.cross_entropy import TokenWise
from headrace.runtime.distributed.context import DistContext

_WORST_TOKENS = 10


def _add(sums: np.ndarray, groups: np.ndarray, losses: np.ndarray) -> None:
    sums[0] += np.bincount(groups, minlength=sums.shape[1])
    sums[1] += np.bincount(groups, losses, minlength=sums.shape[1])


class _Breakdown:
    """An evaluation's targets and losses, summed by token and by source. Its size does not grow with the data."""

    def __init__(self, vocab_size: int, source_names: Sequence[str]) -> None:
        self._names = source_names
        self._by_token = np.zeros((2, vocab_size))  # targets, and their loss
        self._by_source = np.zeros((2, len(source_names)))
        self._hits = np.zeros(1)

    def add(self, targets: np.ndarray, sources: np.ndarray, losses: np.ndarray, hits: np.ndarray) -> None:
        """Adds one pass. Each array has an entry for every position of this rank's sequences."""
        scored = targets >= 0
        _add(self._by_token, targets[scored], losses[scored])
        _add(self._by_source, sources[scored], losses[scored])
        self._hits += np.count_nonzero(hits[scored])

    def conclude(self, world: DistContext, loss: float, targets: int) -> Evaluation:
        """The evaluation of all ranks, whose `targets` have the mean `loss`. Collective: each calls it once."""
        for sums in (self._by_token, self._by_source, self._hits):
            world.all_reduce_sum(torch.from_numpy(sums))
        by_source = zip(self._names, *self._by_source.tolist(), strict=True)
        sources = {name: total / count for name, count, total in by_source if count}
        return Evaluation(loss, targets, self._hits.item() / targets, sources, self._worst_tokens(loss))

    def _worst_tokens(self, mean: float) -> tuple[TokenLoss, ...]:
        """The tokens with the most loss beyond the mean. A plain mean would list rare ones, and a sum common ones."""
        counts, totals = self._by_token
        excess = totals - counts * mean
        above = np.flatnonzero(excess > 0)
        worst = above[np.argsort(-excess[above], kind="stable")[:_WORST_TOKENS]].tolist()
        return tuple(
            TokenLoss(token, None, int(counts[token]), float(totals[token] / counts[token])) for token in worst
        )


def evaluate(state: TrainState, rows: Rows, progress: Callable[[int, int], None] = lambda *_: None) -> Evaluation:
    """Scores `rows`. Collective: all ranks must call it."""
    objective = state.objective
    breakdown = _Breakdown(state.model.spec.vocab_size, rows.source_names)
    step = ForwardStep(state, describe_packing(rows, state.deterministic), objective)
    loss = 0.0
    metrics = np.zeros(len(objective.metrics))
    targets = 0
    loss_denominator = 0
    for indices in passes_over(len(rows), step.inputs.sequences_per_pass):
        progress(int(indices[0]), len(rows))
        own = indices[step.inputs.local]
        upcoming = own[own >= 0] + len(indices)
        decode_ahead(rows.images_in(np.append(own, upcoming[upcoming < len(rows)])))
        batch = step.inputs.take(rows, indices)
        counts, loss_sums = step.score(batch)
        loss += loss_sums.loss.item()
        targets += counts.targets
        loss_denominator += counts.loss_denominator
        metrics += loss_sums.metrics[: len(metrics)].numpy()
        scores = step.inputs.read_scores()
        if state.strategy.mesh.index("cp", state.world.rank) == 0:  # The others have the same sequences.
            breakdown.add(batch.rows.targets, rows.take_sources(own), *scores)
    result = Evaluation(loss / loss_denominator, targets)
    if isinstance(objective, TokenWise):  # Otherwise a token has no loss of its own.
        result = breakdown.conclude(state.world, result.loss, targets)
    return replace(result, figures=dict(zip(objective.metrics, (metrics / loss_denominator).tolist(), strict=True)))
