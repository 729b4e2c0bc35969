"""--data-shares, and the order in which sources take turns."""

import json

import numpy as np
import pytest

from headrace.config import Options
from headrace.data import IGNORE
from headrace.data.packing.order import BlendOrder, Source, shuffled
from headrace.data.shape import count_steps
from headrace.errors import UserError
from tests.data.corpora import write_corpus
from tests.data.tiny import VOCAB_SIZE, documents, load_data, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
BOOK = TOKENIZER.convert_tokens_to_ids("b")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Each source has an id of its own. A record fills only 5/8 of a row of 32, and the others fill theirs."""
    monkeypatch.chdir(tmp_path)
    write_corpus("web", [[1] * length for length in np.random.default_rng(0).integers(2, 90, 200)])
    write_corpus("code", [[2] * 11] * 7)
    (tmp_path / "ids.jsonl").write_text((json.dumps({"input_ids": [3] * 20}) + "\n") * 30)
    (tmp_path / "book.txt").write_text("b" * 1000)
    return lambda *data, **options: load_data(Options(data=data, seq_len=32, **options), VOCAB_SIZE, lambda: TOKENIZER)


def drawn(rows, steps, batch_size=8):
    """How often each id is an input in these steps."""
    order = rows.order(batch_size, seed=0)
    batch = rows.take(np.concatenate([order.batch(step) for step in steps]))
    return np.bincount(batch.tokens[batch.lengths > 0], minlength=VOCAB_SIZE)


@pytest.mark.parametrize("steps", [range(50), range(1234, 1284), range(10**9, 10**9 + 50)])
def test_shares_of_tokens_hold_over_any_stretch_of_steps_for_every_kind_of_source(load, steps):
    rows, _ = load("web", "ids.jsonl", "code.bin", "book.txt", data_shares=[15, 40, 25, 20])
    counts = drawn(rows, steps)
    assert counts[[1, 3, 2, BOOK]] / counts.sum() == pytest.approx([0.15, 0.4, 0.25, 0.2], abs=0.005)


def test_a_token_budget_counts_the_tokens_that_the_shares_draw(load):
    rows, _ = load("book.txt", "ids.jsonl", data_shares=[0.3, 0.7])
    steps = count_steps(Options(token_budget=10_000, global_batch_size=8), rows)
    assert drawn(rows, range(steps - 1)).sum() < 10_000 <= drawn(rows, range(steps)).sum()


def test_without_shares_an_epoch_has_all_of_every_source_and_knows_whose_each_token_is(load):
    rows, held = load("ids.jsonl", "code", "book.txt", eval_data=["ids.jsonl", "code", "book.txt"])
    assert drawn(rows, range(-(-len(rows) // 8)))[[3, 2, BOOK]].tolist() == [600, 77, 1000]
    indices = np.array([-1, *range(len(held))])[::-1]
    batch, sources = held.take(indices), held.take_sources(indices)
    tokens = np.where(batch.targets == IGNORE, -1, batch.tokens)
    names = [{held.source_names[number] for number in sources[tokens == token]} for token in (3, 2, BOOK)]
    assert names == [{"ids.jsonl"}, {"code"}, {"book.txt"}]


def test_each_source_is_split_by_itself_and_holds_out_something(load):
    _, held = load("code", "ids.jsonl", "book.txt", data_shares=[1, 1, 1], eval_split=0.01)
    assert [tokens for tokens, _ in documents(held)] == [[2] * 11, [3] * 20, [BOOK] * 9 + [TOKENIZER.eos_token_id]]


def test_the_digest_follows_the_shares_but_not_their_scale(load):
    same, scaled, other = (load("web", "code", data_shares=x)[0].digest for x in ([0.7, 0.3], [70, 30], [0.6, 0.4]))
    assert same == scaled != other


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (["web", "code"], {"data_shares": [1]}, "one value for each entry"),
        (["web", "code"], {"data_shares": [1, 0]}, "--data-shares cannot be 0"),
        (["book.txt"], {"data_shares": [1], "data_weights": [1]}, "both say how to mix"),
        (["web.bin", "web.idx"], {"data_shares": [1, 1]}, "belong to another entry"),
        (["web", "web.bin"], {"eval_split": 0.1}, "more than once"),
        (["book.txt", "ids.jsonl"], {"data_weights": [0.3, 0.7]}, "takes none of the 1 example.*--data-shares"),
    ],
)
def test_a_wrong_mix_is_refused(load, data, options, cause):
    with pytest.raises(UserError, match=cause):
        load(*data, **options)


def test_the_order_is_one_stream_for_any_batch_size_and_a_source_repeats_no_row_within_a_pass():
    random = np.random.default_rng(0)
    for _ in range(10):
        sizes = random.integers(1, 40, random.integers(1, 12))
        rates = random.choice([1, 1, 3, 0.01, random.random()], len(sizes))
        sources = [Source(str(n), size, rates[n], is_mapped=n % 2) for n, size in enumerate(sizes.tolist())]
        stream = BlendOrder(sources, 300, seed=1).batch(0)
        by_threes = BlendOrder(sources, 3, seed=1)
        assert all(by_threes.batch(step).tolist() == stream[3 * step :][:3].tolist() for step in range(0, 100, 7))
        for first, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True):
            own = stream[(first <= stream) & (stream < first + size)]
            assert all(len(set(rows)) == len(rows) for rows in np.split(own, range(size, len(own), size)))
        owners = np.searchsorted(np.cumsum(sizes), stream, side="right")
        for step in (0, 1, 2, 5, 41, 100):
            counts = np.bincount(owners[: 3 * step], minlength=len(sizes))
            assert list(by_threes.taken(step).values()) == counts.tolist()


def test_a_source_that_is_given_twice_has_two_orders(load):
    write_corpus("copy", [[2] * 11] * 700)
    write_corpus("again", [[2] * 11] * 700)
    rows, _ = load("copy", "again", data_shares=[1, 1])
    order = rows.order(20, seed=0)
    assert len(set(order.batch(0) % (len(rows) // 2))) > 15
    assert list(order.taken(1).values()) == [10, 10]


def test_a_shuffle_is_a_permutation_that_mixes_well():
    for size in (1, 2, 3, 4, 5, 16, 17, 255, 4097):
        assert np.sort(shuffled(np.arange(size), size, 7, 0)).tolist() == list(range(size))
    values = shuffled(np.arange(10_000), 5 * 10**10, 2**63 - 1, 0)
    assert np.bincount(values // 10**10) == pytest.approx([2000] * 5, abs=150)
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.04
