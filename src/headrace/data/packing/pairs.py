"""Packs preference pairs. A pair stays whole in one sequence, since a cut answer is not the one that was judged."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from headrace.base.sharing import Sharing
from headrace.data.packing.best_fit import members_of
from headrace.data.packing.fitting import Fit, check_copies
from headrace.data.packing.forests import group_sizes, pack_whole_groups
from headrace.data.packing.sequences import PackedBatch, PackedSequences
from headrace.data.schemas.kinds import IGNORE
from headrace.data.tokenize.corpus import Corpus
from headrace.data.tokenize.documents import SPAN, Documents


def _whole(corpus: Corpus, examples: np.ndarray) -> Documents:
    spans = np.empty(len(examples), SPAN)
    for name in ("ids", "labels", "length"):
        spans[name] = corpus.entries[name][examples]
    return corpus.documents(spans)


def pair_sizes(corpus: Corpus, sharing: Sharing) -> np.ndarray:
    """For each example, the places that its pair takes in a sequence when the sides share their prompt."""
    useful = np.flatnonzero(corpus.entries["first_target"] > 0)
    records, groups = np.unique(corpus.records[useful], return_counts=True)
    sizes = np.bincount(corpus.records, corpus.entries["length"]).astype(np.int64)
    sizes[records] = group_sizes(_whole(corpus, useful), groups, sharing)
    return np.asarray(sizes[corpus.records])


class PairFit(Fit):
    def pack(self, seed: int, most_per_row: int | None, sharing: Sharing | None) -> PackedSequences:
        assert self.groups is not None
        rows = pack_whole_groups(self.documents, self._seq_len, seed, sharing, self.groups, most_per_row)
        rows.pairs = np.repeat(np.arange(len(self.groups)), self.groups)[rows.origins]
        return rows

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
        self.documents = _whole(corpus, self.examples)


def with_pairs(rows: PackedSequences, indices: np.ndarray, batch: PackedBatch, column: str) -> PackedBatch:
    """Gives each target its rank among its sequence's targets and the bounds of its pair, as `dpo.PAIR` describes."""
    assert rows.rejected is not None and rows.pairs is not None
    pairs: dict[tuple[int, int], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, sequence, places in rows.placed_targets(indices):
        pairs[sequence, rows.pairs[index]][int(rows.rejected[index])].extend(places.tolist())
    values = np.zeros((*batch.tokens.shape, 4), dtype=np.int64)
    ranked = np.zeros(len(indices), np.int64)  # targets so far, by sequence
    for (sequence, _), (chosen, rejected) in pairs.items():
        start = ranked[sequence]
        stop = start + len(chosen) + len(rejected)
        values[sequence, chosen + rejected, 0] = np.arange(start, stop) + 1
        values[sequence, chosen + rejected, 1:] = start, start + len(chosen), stop
        ranked[sequence] = stop
    return replace(batch, columns={**batch.columns, column: values}, terms=len(pairs))


def only_chosen(rows: PackedSequences, indices: np.ndarray, batch: PackedBatch) -> PackedBatch:
    """The batch with the targets of the rejected sides masked out."""
    assert rows.rejected is not None
    targets = batch.targets.copy()
    for index, sequence, places in rows.placed_targets(indices):
        if rows.rejected[index]:
            targets[sequence, places] = IGNORE
    return replace(batch, targets=targets)
