"""Packing keeps every example whole, and sequences come back with their documents' targets and positions."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.data import IGNORE, Example, pack
from tests.data.tiny import documents

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def example(ids, labels=None):
    return Example(np.array(ids, dtype=np.int32), np.array(ids if labels is None else labels, dtype=np.int32))


def numbered(lengths):
    return [example([number] * length) for number, length in enumerate(lengths, start=1)]


def test_a_row_has_shifted_targets_and_restarts_positions_at_each_document_and_the_padding():
    twin = example([5, 6, 7], [5, IGNORE, 7])
    batch = pack([twin, twin], seq_len=8, seed=0).take(np.array([0, -1]))
    assert batch.tokens.tolist() == [[5, 6, 7, 5, 6, 7, 0, 0], [0] * 8]
    assert batch.targets.tolist() == [[IGNORE, 7, IGNORE, IGNORE, 7, IGNORE, IGNORE, IGNORE], [IGNORE] * 8]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1, 2, 0, 1], list(range(8))]
    assert batch.lengths.tolist() == [[3, 3, 3, 3, 3, 3, 0, 0], [0] * 8]
    assert {array.dtype for array in dataclasses.astuple(batch)[:4]} == {np.dtype(np.int32)}
    assert twin.labels.tolist() == [5, IGNORE, 7]


@quick
@given(st.lists(st.integers(1, 12), min_size=1, max_size=40), st.integers(0, 2**63 - 1))
def test_every_example_is_packed_once_whole_and_no_target_crosses_a_boundary(lengths, seed):
    rows = pack(numbered(lengths), 12, seed)
    assert documents(rows) == [([n] * size, [n] * (size - 1) + [IGNORE]) for n, size in enumerate(lengths, start=1)]
    tokens = rows.take(np.arange(len(rows))).tokens
    assert rows.documents_per_sequence.tolist() == [len(set(row) - {0}) for row in tokens.tolist()]
    assert rows.longest_document == max(lengths)


@quick
@given(st.lists(st.integers(1, 12), min_size=1, max_size=40), st.integers(0, 9))
def test_each_example_goes_to_the_fullest_row_with_room(lengths, seed):
    # One sequence that is long enough for everything shows the shuffled order.
    shuffled = dict.fromkeys(pack(numbered(lengths), sum(lengths), seed).take([0]).tokens[0].tolist())
    used = []
    for length in (lengths[number - 1] for number in shuffled):
        fullest = max((size for size in used if size + length <= 12), default=None)
        if fullest is None:
            used.append(length)
        else:
            used[used.index(fullest)] += length
    rows = pack(numbered(lengths), 12, seed)
    assert sorted((rows.take(np.arange(len(rows))).lengths > 0).sum(axis=1)) == sorted(used)


@pytest.mark.parametrize("examples", [[], [example([])], [example([1] * 5)], [example([1, 2], [1])]])
def test_examples_that_cannot_be_packed_are_refused(examples):
    with pytest.raises(ValueError, match=r"[Ee]xample"):
        pack(examples, 4, 0)


@pytest.mark.parametrize("index", [-2, 1])
def test_an_index_that_is_no_row_is_refused(index):
    with pytest.raises(IndexError):
        pack([example([1, 2])], 4, 0).take(np.array([index]))
