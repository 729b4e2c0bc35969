"""Packs preference pairs. A pair stays whole in one sequence, since a cut answer is not the one that was judged."""

from dataclasses import replace

import numpy as np

from headrace.data.packing.best_fit import members_of
from headrace.data.packing.fitting import Fit, check_copies
from headrace.data.packing.sequences import PackedBatch, PackedSequences
from headrace.data.schemas.kinds import IGNORE
from headrace.data.tokenize.documents import SPAN


class PairFit(Fit):
    def _shape(self, copies: np.ndarray) -> None:
        corpus = self._corpus
        entries = self._corpus.entries
        records = corpus.records - 1
        opens = entries["part"] == 0
        useful = self.chosen & (entries["first_target"] > 0)
        answered = [np.bincount(records, useful & side) > 0 for side in (~corpus.rejected, corpus.rejected)]
        whole = (answered[0] & answered[1])[records]
        fits = corpus.needed_lengths <= self._seq_len
        self._warn(
            opens & whole & ~fits,
            "Left out {examples} whose two sides do not fit a row of {seq_len} tokens together (first: {first}); "
            "--seq-len {longest} would keep everything.",
            "pair",
        )
        self._warn(
            opens & self.chosen & ~whole,
            "Left out {examples} with a side that has nothing to predict (first: {first}).",
            "pair",
        )

        kept = np.flatnonzero(useful & whole & fits)
        check_copies(copies[kept])
        _, firsts, sizes = np.unique(records[kept], return_index=True, return_counts=True)
        repeats = copies[kept[firsts]].astype(np.int64)
        self.groups = np.repeat(sizes, repeats)
        self.examples = kept[members_of(np.repeat(firsts, repeats), self.groups)]
        spans = np.empty(len(self.examples), SPAN)
        for name in ("ids", "labels", "length"):
            spans[name] = entries[name][self.examples]
        self.documents = corpus.documents(spans)


def with_pairs(rows: PackedSequences, indices: np.ndarray, batch: PackedBatch, column: str) -> PackedBatch:
    """Gives each token the positions where its pair starts, where the rejected side does, and where it ends."""
    assert rows.rejected is not None
    pairs: list[tuple[int, list[int]]] = []
    for index, sequence, positions in rows.placed(indices):
        if not rows.rejected[index] and (positions.start == 0 or rows.rejected[index - 1]):
            pairs.append((sequence, [positions.start] * 3))
        bounds = pairs[-1][1]
        bounds[1:] = bounds[1] if rows.rejected[index] else positions.stop, positions.stop
    pair_bounds = np.zeros((*batch.tokens.shape, 3), dtype=np.int64)
    for sequence, bounds in pairs:
        pair_bounds[sequence, bounds[0] : bounds[2]] = bounds
    return replace(batch, columns={**batch.columns, column: pair_bounds}, terms=len(pairs))


def only_chosen(rows: PackedSequences, indices: np.ndarray, batch: PackedBatch) -> PackedBatch:
    """The batch with the targets of the rejected sides masked out."""
    assert rows.rejected is not None
    targets = batch.targets.copy()
    for index, sequence, positions in rows.placed(indices):
        if rows.rejected[index]:
            targets[sequence, positions] = IGNORE
    return replace(batch, targets=targets)
