"""`--eval-split` holds out whole examples, chosen by the seed."""

import json

import pytest

from headrace.config import Options
from headrace.errors import UserError
from tests.data.tiny import THINKING, VOCAB_SIZE, chat, documents, load_data, marked, tiny_tokenizer


@pytest.fixture
def split(tmp_path):
    """Example n is ten times the id n. Returns the ids on each side."""

    def run(examples, **options):
        file = tmp_path / "data.jsonl"
        file.write_text("".join(json.dumps({"input_ids": [n] * 10}) + "\n" for n in range(examples)))
        sides = load_data(Options(data=[file], **options), VOCAB_SIZE, pytest.fail)
        return [rows and sorted(token for tokens, _ in documents(rows) for token in tokens) for rows in sides]

    return run


def test_every_example_is_whole_on_one_side_whatever_the_row_length(split):
    trained, held = split(40, eval_split=0.25, seq_len=4)
    assert (len(set(held)), set(held) & set(trained)) == (10, set())
    assert sorted(trained + held) == sorted([*range(40)] * 10)
    assert split(40, eval_split=0.25, seq_len=64) == [trained, held]


def test_the_examples_of_one_chat_stay_on_the_side_that_the_chat_has_unsplit(split, tmp_path):
    tokenizer, file = tiny_tokenizer(THINKING), tmp_path / "chats.jsonl"
    records = [chat(f"q{n}.", "<think>r</think>b" if n % 3 else "b", "c", "d") for n in range(12)]
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    sides = load_data(Options(data=[file], eval_split=0.25), VOCAB_SIZE, lambda: tokenizer)
    for rows, numbers in zip(sides, split(12, eval_split=0.25), strict=True):
        found = [int(text.partition("q")[2].partition(".")[0]) for text in marked(rows, tokenizer)]
        assert sorted(found) == sorted(n for n in set(numbers) for _ in range(2 if n % 3 else 1))


def test_the_seed_alone_chooses_them(split, tmp_path):
    held = split(40, eval_split=0.1)[1]
    assert split(40, eval_split=0.1, data_cache=str(tmp_path / "other"))[1] == held
    assert split(40, eval_split=0.1, seed=1)[1] != held


def test_without_a_split_nothing_is_held_out_and_eval_data_is_taken_whole(split, tmp_path):
    split(3, eval_split=0.3)
    everything, held = split(3)
    assert (len(everything), held) == (30, None)
    assert split(3, eval_data=[tmp_path / "data.jsonl"]) == [everything, everything]


@pytest.mark.parametrize(("data", "warnings"), [("corpus", 1), ("corpus/train.jsonl", 0)])
def test_eval_data_that_is_also_trained_on_is_reported(tmp_path, data, warnings):
    (tmp_path / "corpus").mkdir()
    for name in ("train", "other"):
        (tmp_path / f"corpus/{name}.jsonl").write_text('{"input_ids": [1, 2]}')
    options = Options(data=[tmp_path / data], eval_data=[f"{tmp_path}/corpus/../corpus/other.jsonl"])
    _, held = load_data(options, VOCAB_SIZE, pytest.fail)
    assert ["other.jsonl is also in --data" in warning for warning in held.report.warnings] == [True] * warnings


@pytest.mark.parametrize(("fraction", "cause"), [(0.05, "none to evaluate"), (0.95, "none to train on")])
def test_an_empty_side_is_refused(split, fraction, cause):
    with pytest.raises(UserError, match=f"of 5 examples leaves {cause}"):
        split(5, eval_split=fraction)


def test_one_record_is_never_divided(split):
    with pytest.raises(UserError, match=r"only one \(.*data\.jsonl, line 1.*--eval-data"):
        split(1, eval_split=0.5)


@pytest.mark.parametrize("books", [1, 2])
def test_too_few_txt_files_each_have_their_end_held_out(tmp_path, books):
    tokenizer = tiny_tokenizer()
    for number in range(books):
        (tmp_path / f"{number}.txt").write_text("a" * 79 + "z" * 19)  # With BOS and EOS these are 100 tokens.
    sides = load_data(Options(data=[tmp_path / "*.txt"], eval_split=0.2, seq_len=128), VOCAB_SIZE, lambda: tokenizer)
    trained, held = (marked(rows, tokenizer) for rows in sides)
    assert (trained, held) == ([f"<s>«{'a' * 79}»"] * books, [f"z«{'z' * 18}</s>»"] * books)
