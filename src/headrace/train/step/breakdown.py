"""Sums an evaluation's targets by token and by source. Its size does not grow with the data."""

from collections.abc import Sequence

import numpy as np
import torch

from headrace.hooks import Evaluation, TokenLoss
from headrace.runtime.world import World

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

    def conclude(self, world: World, loss: float, targets: int) -> Evaluation:
        """All ranks call it, once. `loss` is the mean over all their `targets`."""
        for sums in (self._by_token, self._by_source, self._hits):
            world.total(torch.from_numpy(sums))
        by_source = zip(self._names, *self._by_source.tolist(), strict=True)
        sources = {name: total / count for name, count, total in by_source if count}
        return Evaluation(loss, targets, self._hits.item() / targets, sources, self._worst_tokens(loss))

    def _worst_tokens(self, mean: float) -> tuple[TokenLoss, ...]:
        """By their summed loss beyond the mean. A plain mean would list rare tokens, and a plain sum common ones."""
        counts, totals = self._by_token
        excess = totals - counts * mean
        above = np.flatnonzero(excess > 0)
        worst = above[np.argsort(-excess[above], kind="stable")[:_WORST_TOKENS]].tolist()
        return tuple(
            TokenLoss(token, None, int(counts[token]), float(totals[token] / counts[token])) for token in worst
        )
