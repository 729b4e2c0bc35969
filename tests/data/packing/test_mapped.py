"""Rows from .bin files, and their split."""

import numpy as np
import pytest

from headrace.config import Options
from headrace.data import IGNORE, steps_per_epoch
from headrace.data.blend import open_data
from headrace.data.shape import choose_shape, count_steps
from headrace.errors import UserError
from tests.data.corpora import numbered, write_corpus
from tests.data.tiny import documents, load_data

NO = IGNORE


@pytest.fixture
def load(tmp_path):
    """Loads a folder with a shard for each list of documents."""

    def run(*shards, **options):
        for number, shard in enumerate(shards):
            write_corpus(tmp_path / f"corpus/{number:02}", shard)
        options = Options(data=[tmp_path / "corpus"], data_cache=tmp_path / "cache", **options)
        return load_data(options, 60_000, pytest.fail)

    return run


def pairs_of(rows):
    """Each input with its target, sorted."""
    return sorted(pair for tokens, targets in documents(rows) for pair in zip(tokens, targets, strict=True))


def pairs_in(texts):
    return sorted(pair for ids in texts for pair in zip(ids, [*ids[1:], NO], strict=True))


def test_a_split_document_restarts_its_positions_and_keeps_the_target_at_the_cut(load, tmp_path):
    rows, _ = load([[1, 2, 3], [4, 5, 6, 7, 8]], [[9, 10, 11, 12, 13]], seq_len=4)
    batch = rows.take(np.array([0, 1, -1, 2, 3]))
    assert batch.tokens.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8], [0] * 4, [9, 10, 11, 12], [13, 0, 0, 0]]
    assert batch.targets.tolist() == [[2, 3, NO, 5], [6, 7, 8, NO], [NO] * 4, [10, 11, 12, 13], [NO] * 4]
    assert batch.positions.tolist() == [[0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3], [0, 0, 1, 2]]
    assert batch.lengths.tolist() == [[3, 3, 3, 1], [4] * 4, [0] * 4, [4] * 4, [1, 0, 0, 0]]
    assert rows.summary == "3 documents in 2 .bin files: 13 tokens and 10 targets in 4 rows of 4, 81.2% full"
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("seq_len", [2, 7, 64, 5000])
def test_every_token_but_a_document_s_first_is_predicted_once_from_its_own_document(load, seq_len):
    texts = numbered(np.random.default_rng(seq_len).choice([0, 1, 2, 7, 30], 90))
    rows, _ = load(texts[:40], [], texts[40:41], texts[41:], seq_len=seq_len)
    assert pairs_of(rows) == pairs_in(filter(None, texts))
    assert all(np.all(np.diff(tokens) == 1) for tokens, _ in documents(rows))
    assert len(rows) == -(-sum(map(len, texts)) // seq_len)


def test_an_epoch_takes_every_row_once_in_an_order_of_its_own(load):
    rows, _ = load(numbered([41] * 10), seq_len=4)
    steps = steps_per_epoch(len(rows), 8)
    first, second, reseeded = (
        np.concatenate([rows.order(8, seed).batch(epoch * steps + step) for step in range(steps)]).tolist()
        for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    )
    assert sorted(first) == sorted(second) == [-1, *range(103)]
    assert first[-1] == -1
    assert len({tuple(first), tuple(second), tuple(reseeded)}) == 3


def test_whole_documents_are_held_out_from_all_over_the_corpus_whatever_the_row_length(load):
    texts = numbered(np.random.default_rng(0).integers(2, 9, 1000))
    shards = texts[:300], texts[300:]
    trained, held = load(*shards, eval_split=0.1, seq_len=16)
    inputs = {token for token, _ in pairs_of(held)}
    assert pairs_of(held) == pairs_in(ids for ids in texts if ids[0] in inputs)
    assert pairs_of(trained) == pairs_in(ids for ids in texts if ids[0] not in inputs)
    by_quarter = np.reshape([ids[0] in inputs for ids in texts], (4, -1)).sum(1)
    assert by_quarter.tolist() == [25] * 4
    assert pairs_of(load(*shards, eval_split=0.1, seq_len=100)[1]) == pairs_of(held)
    assert pairs_of(load(*shards, eval_split=0.1, seq_len=100, seed=1)[1]) != pairs_of(held)
    assert load(*shards, eval_split=1e-9)[1].summary.startswith("1 document in")


def test_a_lone_document_has_its_end_held_out(load):
    sides = load(numbered([20]), eval_split=0.25, seq_len=8)
    assert list(map(pairs_of, sides)) == [pairs_in([ids]) for ids in numbered([15, 5])]


@pytest.mark.parametrize(("budget", "steps"), [(1, 1), (160, 5), (161, 6), (410, 13), ("0.82k", 26), ("1e3", 32)])
def test_a_token_budget_is_rounded_up_to_steps_and_counts_no_padding(load, budget, steps):
    rows, _ = load(numbered([41] * 10), seq_len=4)
    assert count_steps(Options(token_budget=budget, global_batch_size=8), rows) == steps


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data_weights": [2]}, "Mix it with --data-shares"),
        ({"data_samples": [2]}, "--token-budget"),
        ({"data_fields": ["text"]}, "no fields"),
        ({"examples_per_row": 1}, "--examples-per-row"),
        ({"objective": "dpo"}, "--objective dpo needs records"),
        ({"objective": "distill"}, "--objective distill needs records"),
        ({"eval_split": 0.99}, "leaves nothing of .*corpus to train on"),
        ({"token_budget": "1.5"}, "Give a whole number"),
        ({"token_budget": "10GB"}, "Give a whole number"),
        ({"token_budget": 10, "epochs": 1}, "--epochs and --token-budget both"),
    ],
)
def test_what_cannot_apply_is_refused(load, options, cause):
    with pytest.raises(UserError, match=cause):
        load(numbered([5] * 4), **options)


def test_a_corpus_without_a_target_or_beside_its_own_text_is_refused(load, tmp_path):
    with pytest.raises(UserError, match="no target"):
        load([[1], [2]])
    (tmp_path / "corpus/00.jsonl").write_text('{"text": "a"}')
    with pytest.raises(UserError, match=r"holds \.bin files and also .*00\.jsonl"):
        load([[1, 2]])


def test_small_data_gets_a_limit_on_examples_in_a_row_only_where_that_can_apply(tmp_path):
    corpus = write_corpus(tmp_path / "web", numbered([5] * 60))
    records = tmp_path / "ids.jsonl"
    records.write_text('{"input_ids": [1, 2]}\n' * 60)
    for trained, held, per_row in [(corpus, records, None), (records, corpus, 2)]:
        options = Options(data=[trained], eval_data=[held])
        shaped = choose_shape(options, *open_data(options, 400, pytest.fail), context=2048, training=True).options
        assert (shaped.seq_len, shaped.global_batch_size, shaped.examples_per_row) == (64, 1, per_row)
        assert load_data(shaped, 400, pytest.fail)[1].tokens == (300 if held is corpus else 120)  # As a resume does.
