import numpy as np
import pytest

from headrace.base.sharing import Sharing
from headrace.data import IGNORE, Example, pack
from headrace.data.packing.best_fit import as_documents
from headrace.data.packing.forests import group_sizes, pack_forests, pack_whole_groups
from headrace.kernels.forest import link_tokens
from tests.forests import random_examples

RULES = [Sharing(), Sharing(multiple=4), Sharing(lookahead=1), Sharing(8, 1, (30, 31)), Sharing(rope_lengths=(30, 99))]


def answered(prompt, answer):
    return Example(np.array([*prompt, *answer], np.int32), np.array([IGNORE] * len(prompt) + list(answer), np.int32))


def forests(examples, seq_len, records=None, sharing=RULES[0], seed=0, **settings):
    records = np.zeros(len(examples), int) if records is None else np.array(records)
    return pack_forests(as_documents(examples, seq_len), seq_len, seed, sharing, records, **settings)


def assert_each_example_is_as_if_alone(rows, examples, sharing):
    """Judges by the batch's own arrays: a token reads its ancestors, as the kernels find them."""
    indices = np.arange(len(rows))
    batch = rows.take(indices)
    offsets, sizes = link_tokens(batch.positions, batch.lengths > 0)
    claims = np.zeros((2, *batch.tokens.shape), int)
    assert sorted(rows.origins) == list(range(len(examples)))
    for index, sequence, places in rows.placed(indices):
        example = examples[rows.origins[index]]
        assert batch.tokens[sequence, places].tolist() == example.input_ids.tolist()
        assert batch.positions[sequence, places].tolist() == list(range(len(example)))
        assert offsets[sequence, places].tolist() == [0, *np.diff(places)]
        seen = np.flatnonzero(np.arange(places[-1] + 1) + sizes[sequence, : places[-1] + 1] > places[-1])
        assert seen.tolist() == places.tolist()
        assert set(map(sharing.rope_class, batch.lengths[sequence, places])) == {sharing.rope_class(len(example))}
        predicts = np.flatnonzero(example.labels[1:] != IGNORE)
        assert batch.targets[sequence, places[predicts]].tolist() == example.labels[predicts + 1].tolist()
        claims[0, sequence, places[predicts]] += 1
        if sharing.lookahead:
            claims[1, sequence, places[predicts[predicts > 0] - 1]] += 1
            assert batch.tokens[sequence, places[:-1] + 1].tolist() == example.input_ids[1:].tolist()
    assert np.array_equal(claims[0], batch.targets != IGNORE)
    assert claims.max() <= 1
    sequences, starts = np.nonzero(offsets > 1)
    aligned = [starts, starts - offsets[sequences, starts] + 1, batch.positions[sequences, starts]]
    assert not (np.array(aligned) % sharing.multiple).any()
    assert batch.input_tokens == sum(map(len, examples))


@pytest.mark.parametrize("sharing", RULES)
def test_every_example_reads_its_own_tokens_and_has_its_own_targets(sharing):
    random = np.random.default_rng(0)
    saved = 0
    for seed in range(40):
        seq_len = int(random.integers(60, 150))
        examples = random_examples(random, 25, 60, 24, vocab=int(random.choice([2, 50])))
        most = random.choice([None, None, 3])
        records = random.integers(0, random.choice([1, 4, 100]), len(examples))
        rows = forests(examples, seq_len, records, sharing, seed, most_per_row=most)
        assert_each_example_is_as_if_alone(rows, examples, sharing)
        assert rows.documents_per_sequence.max() <= (most or len(examples))
        saved += rows.shared.sum()
    assert saved > 1000


@pytest.mark.parametrize("sharing", RULES[:2])
def test_a_group_stays_in_one_row_and_fits_one_of_its_stated_size(sharing):
    random = np.random.default_rng(1)
    for seed in range(30):
        examples = random_examples(random, 24, 60, 24)
        groups = np.array([2, 3, 2, 5, 2, 2, 4, 2, 2])
        documents = as_documents(examples, 60)
        rows = pack_whole_groups(documents, group_sizes(documents, groups, sharing).max(), seed, sharing, groups, None)
        assert_each_example_is_as_if_alone(rows, examples, sharing)
        group_of = np.repeat(np.arange(len(groups)), groups)[rows.origins]
        row_of = np.repeat(np.arange(len(rows)), rows.documents_per_sequence)
        assert len(set(zip(group_of, row_of, strict=True))) == len(groups)


def test_answers_fork_one_token_before_they_start_and_twins_fork_too():
    batch = forests([answered([1, 2, 3], x) for x in ([4, 5], [4, 5], [6])], 12).take([0])
    assert batch.tokens[0].tolist() == [1, 2, 3, 4, 5, 3, 4, 5, 3, 6, 0, 0]
    assert batch.positions[0].tolist() == [0, 1, 2, 3, 4, 2, 3, 4, 2, 3, 0, 1]
    assert (batch.input_tokens, batch.computed_tokens) == (14, 10)


def test_an_answer_that_is_another_s_context_is_computed_once():
    batch = forests([answered([1, 2, 3, 4], [5]), answered([1], [2, 3])], 5).take([0])
    assert (batch.tokens.tolist(), batch.targets.tolist()) == ([[1, 2, 3, 4, 5]], [[2, 3, IGNORE, 5, IGNORE]])


def test_sharing_ends_where_the_replayed_routing_differs():
    examples = [answered(range(20), [x]) for x in (1, 2)]
    routing = np.zeros((2, 21, 3, 2))
    routing[1, 12, 2, 1] = 1
    assert forests(examples, 64, routing=routing).shared.tolist() == [0, 12]


def test_a_tree_that_is_too_large_is_cut_between_its_groups():
    prompts = [[7, 7, *[x] * 30] for x in range(4)]
    rows = forests([answered(prompt, [x] * 4) for prompt in prompts for x in range(4)], 140)
    assert rows.documents_per_sequence.tolist() == [8, 8]
    assert rows.largest_tree == 2 + 4 * (29 + 4 * 5)


def test_data_that_shares_nothing_has_the_flat_rows():
    random = np.random.default_rng(2)
    examples = [answered(random.permutation(99)[:n] + 100 * n, [1, 2]) for n in range(9, 60)]
    rows = forests(examples, 128, np.arange(len(examples)) // 2, seed=5)
    assert (rows.digest, rows.branch_multiple) == (pack(examples, 128, seed=5).digest, 0)


def test_data_whose_examples_begin_alike_only_by_chance_has_the_flat_rows():
    examples = [answered([*[x % 97] * 8, *[x] * 20], [1] * (x % 7 + 1)) for x in range(1000)]
    rows = forests(examples, 128, np.arange(1000))
    assert (rows.digest, rows.branch_multiple) == (pack(examples, 128, seed=0).digest, 0)


def test_chats_with_one_system_prompt_fill_the_room_that_it_saves():
    random = np.random.default_rng(3)
    examples = [answered([*range(300), x], [1] * random.integers(5, 40)) for x in range(300, 700)]
    rows = forests(examples, 512, np.arange(400))
    assert rows.shared.sum() == 300 * (400 - len(rows))
    assert rows.sequence_lengths.mean() > 0.95 * 512


def test_records_are_not_sorted_into_rows_by_their_prefix():
    examples = [answered([*[x % 4] * 20, *[x] * 30], [1] * (x % 37 + 1)) for x in range(2000)]
    rows = forests(examples, 512, np.arange(2000))
    by_row = np.split(rows.origins % 4, rows.documents_per_sequence.cumsum()[:-1])
    alike = [
        np.mean(kinds[:, None] == kinds, where=~np.eye(len(kinds), dtype=bool)) for kinds in by_row if kinds[1:].size
    ]
    assert rows.shared.any()
    assert np.mean(alike) == pytest.approx(1 / 4, abs=0.03)


def test_trees_that_would_fill_more_rows_than_their_examples_are_taken_apart():
    examples = [answered([record, record, *[turn] * 20], [1] * 10) for record in range(30) for turn in (50, 51)]
    assert len(forests(examples, 100, np.arange(60) // 2)) == 20
