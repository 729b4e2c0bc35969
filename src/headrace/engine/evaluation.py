"""The scores of held-out rows, over all ranks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from headrace.base.public_types import Evaluation, TokenLoss
from headrace.data import Rows
from headrace.engine.forward_step import ForwardStep, passes_over
from headrace.engine.inputs import describe_packing
from headrace.engine.state import TrainState
from headrace.model.objectives.cross_entropy import TokenWise
from headrace.runtime.dist.context import DistContext

_WORST_TOKENS = 10


def _add(sums: np.ndarray, groups: np.ndarray, losses: np.ndarray) -> None:
    sums[0] += np.bincount(groups, minlength=sums.shape[1])
    sums[1] += np.bincount(groups, losses, minlength=sums.shape[1])


class Breakdown:
    def __init__(self, vocab_size: int, source_names: Sequence[str]) -> None:
        self._names = source_names
        self._by_token = np.zeros((2, vocab_size))  # targets, and their loss
        self._by_source = np.zeros((2, len(source_names)))
        self._hits = np.zeros(1)

    def add(self, targets: np.ndarray, sources: np.ndarray, losses: np.ndarray, hits: np.ndarray) -> None:
        """Each has an entry for every position of this rank's rows."""
        scored = targets >= 0
        _add(self._by_token, targets[scored], losses[scored])
        _add(self._by_source, sources[scored], losses[scored])
        self._hits += np.count_nonzero(hits[scored])

    def conclude(self, world: DistContext, loss: float, targets: int) -> Evaluation:
        """All ranks call it, once. `loss` is the mean over all their `targets`."""
        for sums in (self._by_token, self._by_source, self._hits):
            world.all_reduce_sum(torch.from_numpy(sums))
        by_source = zip(self._names, *self._by_source.tolist(), strict=True)
        sources = {name: total / count for name, count, total in by_source if count}
        return Evaluation(loss, targets, self._hits.item() / targets, sources, self._worst_tokens(loss))

    def _worst_tokens(self, mean: float) -> tuple[TokenLoss, ...]:
        """By their summed loss beyond the mean. A plain mean would list rare tokens, and a plain sum common ones."""
        counts, step_sums = self._by_token
        excess = step_sums - counts * mean
        above = np.flatnonzero(excess > 0)
        worst = above[np.argsort(-excess[above], kind="stable")[:_WORST_TOKENS]].tolist()
        return tuple(
            TokenLoss(token, None, int(counts[token]), float(step_sums[token] / counts[token])) for token in worst
        )


def evaluate(
    loaded: TrainState,
    rows: Rows,
    progress: Callable[[int, int], None] = lambda done, total: None,
    passes: int | None = None,
) -> Evaluation:
    objective, breakdown = loaded.objective, Breakdown(loaded.model.spec.vocab_size, rows.source_names)
    scorer = ForwardStep(loaded, describe_packing(rows, loaded.deterministic), objective)
    loss, figures, targets, terms = 0.0, np.zeros(len(objective.metrics)), 0, 0
    for indices in islice(passes_over(len(rows), scorer.inputs.at_once), passes):
        progress(int(indices[0]), len(rows))
        batch, own = rows.take(indices), scorer.inputs.own
        counts, loss_sums = scorer.score(batch)
        loss, targets, terms = loss + loss_sums.loss.item(), targets + counts.targets, terms + counts.terms
        figures += loss_sums.metrics[: len(figures)].numpy()
        scores = scorer.inputs.read_scores()
        if loaded.strategy.mesh.index("cp", loaded.world.rank) == 0:  # The others have the same rows.
            breakdown.add(batch.targets[own], rows.take_sources(indices[own]), *scores)
    result = Evaluation(loss / terms, targets)
    if isinstance(objective, TokenWise):  # Otherwise a token has no loss of its own.
        result = breakdown.conclude(loaded.world, result.loss, targets)
    return replace(result, figures=dict(zip(objective.metrics, (figures / terms).tolist(), strict=True)))
