"""Packs documents into sequences that are forests of prefix trees, so that a shared prefix is computed once.

The documents of a record become trees first, and best fit then places each tree as one item. Trees that happen to meet
in a sequence also share their *stem*: the tokens that all documents of a tree have, up to its first target.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from headrace.base.sharing import Sharing
from headrace.data.packing.best_fit import best_fit, members_of, pack_documents
from headrace.data.packing.sequences import PackedSequences
from headrace.data.packing.trees import (
    build_trees,
    claimed_tokens,
    cut_tree,
    equal_tokens,
    first_true,
    fork_at,
    sorting_ids,
    tree_size,
)
from headrace.data.schemas.kinds import Example
from headrace.data.tokenize.documents import Documents

_SHORTEST_STEM = 8  # Unrelated records share no fewer tokens. A few would not pay for the kernels that follow forks.
_LEAST_SAVING = 0.01  # of the tokens. One chance match must not move a whole run to the kernels that follow forks.
_FULL = 0.98  # Trees stay whole unless their documents alone fill less than this share of their sequences.
_MATES = 4  # the latest trees of a sequence that a new one is compared with


class _Trees(NamedTuple):
    """The items to place, one after the other."""

    members: np.ndarray  # documents
    shared: np.ndarray  # for each member, with the one before
    firsts: np.ndarray  # each item's first member
    sizes: np.ndarray  # each item's places in a sequence

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.firsts, append=len(self.members))


def pack_forests(
    documents: Documents,
    seq_len: int,
    seed: int,
    sharing: Sharing | None,
    records: np.ndarray,
    most_per_row: int | None = None,
    routing: Sequence[np.ndarray] | None = None,
) -> PackedSequences:
    """Packs `documents`, of which those with equal `records` form trees. Without `sharing`, the sequences are flat.

    Large items leave larger gaps, so trees are taken apart if their documents alone fill clearly fewer sequences.
    If sharing saves next to nothing, the sequences are flat too.
    """
    spans = documents.spans
    if sharing is None or (spans["ids"] == spans["labels"]).all():  # Text is all targets.
        return pack_documents(documents, seq_len, seed, most_per_row)
    trees, largest = _subtrees(documents, records, sharing, seq_len, most_per_row, routing)
    joins_stems = routing is None
    rows = _Forest(documents, trees, sharing, joins_stems).place(seq_len, seed, most_per_row)
    if trees.shared.any() and rows.tokens - rows.shared.sum() < _FULL * len(rows) * seq_len:
        alone = np.arange(len(documents))
        singles = _Trees(alone, np.zeros_like(alone), alone, spans["length"])
        apart = _Forest(documents, singles, sharing, joins_stems).place(seq_len, seed, most_per_row)
        rows = apart if len(apart) < _FULL * len(rows) else rows
    if 0 < rows.shared.sum() < _LEAST_SAVING * rows.tokens:
        rows = pack_documents(documents, seq_len, seed, most_per_row)
    rows.largest_tree = largest
    return rows


def pack_whole_groups(
    documents: Documents, seq_len: int, seed: int, sharing: Sharing | None, groups: np.ndarray, most_per_row: int | None
) -> PackedSequences:
    """Packs runs of documents that stay in one sequence and count as one example. `groups` has their sizes."""
    if sharing is None:
        return pack_documents(documents, seq_len, seed, most_per_row, groups)
    trees = _whole_trees(documents, groups, sharing)
    return _Forest(documents, trees, sharing).place(seq_len, seed, most_per_row, counts_documents=False)


def group_sizes(documents: Documents, groups: np.ndarray, sharing: Sharing) -> np.ndarray:
    """The places that each run of documents takes in `pack_whole_groups`."""
    return _whole_trees(documents, groups, sharing).sizes


def _whole_trees(documents: Documents, groups: np.ndarray, sharing: Sharing) -> _Trees:
    firsts = np.cumsum(groups) - groups
    members = np.arange(len(documents))
    trees = _Trees(members, np.zeros_like(members), firsts, np.add.reduceat(documents.spans["length"], firsts))
    for item, (first, count) in enumerate(zip(firsts.tolist(), groups.tolist(), strict=True)):
        own = slice(first, first + count)
        group = list(documents.select(members[own]))
        order, shared = build_trees(group, sharing)
        size = tree_size([len(group[index]) for index in order], shared, sharing.multiple)
        if size < trees.sizes[item]:  # Padding may cost more than sharing saves.
            trees.members[own] = first + np.array(order)
            trees.shared[own] = shared
            trees.sizes[item] = size
    return trees


def _records_of_several(records: np.ndarray) -> Iterator[np.ndarray]:
    """The documents of each record that has more than one."""
    by_record = np.argsort(records, kind="stable")
    _, firsts, counts = np.unique(records[by_record], return_index=True, return_counts=True)
    for first, count in zip(firsts[counts > 1].tolist(), counts[counts > 1].tolist(), strict=True):
        yield by_record[first : first + count]


def _subtrees(
    documents: Documents,
    records: np.ndarray,
    sharing: Sharing,
    seq_len: int,
    most: int | None,
    routing: Sequence[np.ndarray] | None,
) -> tuple[_Trees, int]:
    """The records' trees, cut to fit, and the size of the largest before. One that saves nothing is taken apart."""
    largest = 0
    leaders = np.arange(len(documents))  # of each document, the earliest document of its tree
    ranks = np.zeros_like(leaders)  # in its tree
    shared = np.zeros_like(leaders)
    sizes = documents.spans["length"].copy()  # by leader
    for record in _records_of_several(records):
        own_routing = None if routing is None else [routing[index] for index in record]
        order, counts = build_trees(list(documents.select(record)), sharing, own_routing)
        members = record[order]
        lengths = documents.spans["length"][members].tolist()
        if any(counts):
            largest = max(largest, tree_size(lengths, counts, sharing.multiple))
        for piece in _pieces(lengths, counts, sharing.multiple, seq_len, most):
            own = members[piece]
            own_shared = [0, *counts[piece][1:]]
            size = tree_size(lengths[piece], own_shared, sharing.multiple)
            if size < sum(lengths[piece]):
                leaders[own] = own.min()
                ranks[own] = np.arange(len(own))
                shared[own] = own_shared
                sizes[own.min()] = size
    members = np.lexsort((ranks, leaders))
    firsts = np.flatnonzero(ranks[members] == 0)
    return _Trees(members, shared[members], firsts, sizes[leaders[members[firsts]]]), largest


def _pieces(lengths: list[int], shared: list[int], multiple: int, seq_len: int, most: int | None) -> Iterator[slice]:
    roots = [index for index, count in enumerate(shared) if not count]
    for root, end in pairwise([*roots, len(shared)]):
        firsts = cut_tree(lengths[root:end], shared[root:end], multiple, seq_len, most)
        for first, stop in pairwise([*firsts, end - root]):
            yield slice(root + first, root + stop)


class _Forest:
    """Places trees by best fit, and joins the stems of those that meet in a sequence.

    A tree's sequence is chosen by its size alone, so trees with one stem are no likelier to be tried together.
    """

    def __init__(self, documents: Documents, trees: _Trees, sharing: Sharing, joins_stems: bool = True) -> None:
        self._documents = documents
        self._trees = trees
        self._sharing = sharing
        self._shortest = max(_SHORTEST_STEM, sharing.multiple)
        self._joined = np.zeros(len(trees.firsts), bool)
        self._aligned = np.add.reduceat(trees.shared, trees.firsts) > 0  # Their sizes include their padding.
        self._stems = np.zeros(len(trees.firsts), np.int64)
        self._keys = np.zeros(len(trees.firsts), np.int64)  # Stems with other keys have too little in common.
        if joins_stems:
            self._find_stems()
        self._mates: dict[tuple[int, int], list[int]] = defaultdict(list)  # by sequence and key
        self._latest: int | None = None  # the tree with a stem that was placed last

    def _find_stems(self) -> None:
        trees = self._trees
        spans = self._documents.spans[trees.members[trees.firsts]]
        counts = trees.counts
        for item in np.flatnonzero(spans["ids"] != spans["labels"]).tolist():
            own = slice(trees.firsts[item], trees.firsts[item] + counts[item])
            documents = list(self._documents.select(trees.members[own]))
            unclaimed = [first_true(claimed_tokens(x, self._sharing)[:-1]) for x in documents]
            self._stems[item] = min(unclaimed + trees.shared[own][1:].tolist())
            self._keys[item] = hash(tuple(sorting_ids(documents[0])[: self._shortest].tolist()))
        self._stems[self._stems < self._shortest] = 0
        keys, counts = np.unique(self._keys[self._stems > 0], return_counts=True)
        self._stems[~np.isin(self._keys, keys[counts > 1])] = 0

    def _leader(self, item: int) -> Example:
        return self._documents.load(self._trees.members[self._trees.firsts[item]])

    def _common(self, first: int, second: int) -> int:
        """The tokens that the stems of two trees can share."""
        document = self._leader(first)
        count = min(equal_tokens(document, self._leader(second), self._sharing), *self._stems[[first, second]])
        return fork_at(int(count), document, self._sharing)

    def _padding(self, item: int) -> int:
        return 0 if self._aligned[item] else int(-self._trees.sizes[item] % self._sharing.multiple)

    def _best_mate(self, item: int, row: int) -> tuple[int, int | None]:
        """The most places that the tree saves by joining another in the sequence, and that other."""
        mates = self._mates.get((row, self._keys[item]), [])[-_MATES:] if self._stems[item] else []
        savings = [(self._common(item, mate) - self._padding(item) - self._padding(mate), mate) for mate in mates]
        return max((x for x in savings if x[0] > 0), default=(0, None))

    def likely_saving(self, item: int) -> int:
        """What it has in common with the tree before it in the shuffle, which stands for any other."""
        if not self._stems[item] or self._latest is None or self._keys[self._latest] != self._keys[item]:
            return 0
        return self._common(item, self._latest)

    def saving(self, item: int, row: int) -> int:
        return self._best_mate(item, row)[0]

    def add(self, item: int, row: int) -> int:
        saving, mate = self._best_mate(item, row)
        if mate is not None:
            self._joined[[item, mate]] = True
            self._aligned[[item, mate]] = True
        if self._stems[item]:
            self._mates[row, self._keys[item]].append(item)
            self._latest = item
        return saving

    def _stem_key(self, item: int) -> tuple[int, bytes]:
        ids = sorting_ids(self._leader(item))
        return self._sharing.rope_class(len(ids)), ids[: self._stems[item] + self._sharing.lookahead].tobytes()

    def _arrange(self, items: np.ndarray, shared: np.ndarray) -> None:
        """Orders the trees of a sequence, and writes what the first document of each shares to `shared`."""
        joined = sorted(items[self._joined[items]].tolist(), key=self._stem_key)
        for before, item in pairwise(joined):
            shared[self._trees.firsts[item]] = self._common(before, item)
        others = items[~self._joined[items]]
        if self._sharing.multiple > 1:  # Padding was counted only for the aligned ones, so none may follow another.
            others = others[np.argsort(~self._aligned[others], kind="stable")]
        items[:] = [*joined, *others]

    def place(
        self, seq_len: int, seed: int, most_per_row: int | None, counts_documents: bool = True
    ) -> PackedSequences:
        trees = self._trees
        examples = trees.counts if counts_documents else None
        savings = self if self._stems.any() else None
        order, held = best_fit(trees.sizes, seq_len, seed, most_per_row, examples, savings)
        row_firsts = np.cumsum(held) - held
        shared = trees.shared.copy()
        for row in np.flatnonzero(np.logical_or.reduceat(self._aligned[order], row_firsts)).tolist():
            self._arrange(order[row_firsts[row] : row_firsts[row] + held[row]], shared)
        counts = trees.counts[order]
        slots = members_of(trees.firsts[order], counts)
        members = trees.members[slots]
        rows = PackedSequences(
            self._documents.select(members), np.add.reduceat(counts, row_firsts), seq_len, shared[slots], self._sharing
        )
        rows.origins = members
        return rows
