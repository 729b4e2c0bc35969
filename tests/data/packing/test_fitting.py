"""What happens to examples that are too long or have no target, and what the user is told."""

import pytest

from headrace.data import IGNORE
from tests.data.tiny import PLAIN, chat, documents, marked, tiny_tokenizer


def test_long_token_ids_are_split_into_documents_of_their_own(load):
    rows = load([{"input_ids": [1, 2, 3, 4, 5, 6, 7, 8]}], seq_len=3)
    assert documents(rows) == [([1, 2, 3], [2, 3, IGNORE]), ([4, 5, 6], [5, 6, IGNORE]), ([7, 8], [8, IGNORE])]
    assert rows.report.warnings == []


def test_long_text_is_split_and_a_tail_of_one_token_goes_without_a_warning(load):
    tokenizer = tiny_tokenizer()
    rows = load([{"text": "abcdefg"}], tokenizer, seq_len=4)
    assert marked(rows, tokenizer) == ["<s>«abc»", "d«efg»"]
    assert rows.report.warnings == []


def test_a_piece_without_a_target_is_left_out_and_reported(load):
    rows = load([{"input_ids": [1, 2, 3, 4], "labels": [IGNORE, IGNORE, 3, 4]}], seq_len=2)
    assert documents(rows) == [([3, 4], [4, IGNORE])]
    assert rows.report.warnings[0].startswith("Split 1 example into pieces and left out those without a target")


def test_long_pairs_are_cut_or_left_out_and_each_fate_is_reported(load):
    tokenizer = tiny_tokenizer()
    pairs = [("ab", "cd"), ("a", "bcdefg"), ("abcde", "f"), ("abcd", "efghijk")]
    rows = load([{"prompt": prompt, "response": response} for prompt, response in pairs], tokenizer, seq_len=6)
    assert marked(rows, tokenizer) == ["<s>abcd«e»", "<s>ab«cd</s>»", "<s>a«bcde»"]
    assert rows.report.warnings == [
        "Cut 2 examples short at 6 tokens, since a chat or pair is never split (first: data.jsonl, line 2); "
        "--seq-len 13 would keep everything.",
        "Left out 1 example whose prompt leaves no room for the answer in 6 tokens (first: data.jsonl, line 3); "
        "--seq-len 8 would keep everything.",
    ]


def test_a_long_chat_is_cut_and_never_split(load):
    tokenizer = tiny_tokenizer(PLAIN)
    rows = load([chat("a", "b" * 99)], tokenizer, seq_len=23)
    assert marked(rows, tokenizer) == ["<s><turn>user\na<end>\n<turn>assistant\n«bb»"]


@pytest.mark.parametrize(
    "record", [{"input_ids": []}, {"input_ids": [1]}, {"input_ids": [1, 2], "labels": [1, IGNORE]}, chat("a")]
)
def test_an_example_without_a_target_is_left_out_and_reported(load, record):
    rows = load(
        [{"input_ids": [1, 2], "labels": [1, 2] if "labels" in record else None}, record], tiny_tokenizer(PLAIN)
    )
    assert documents(rows) == [([1, 2], [2, IGNORE])]
    assert rows.report.warnings[0].startswith("Left out 1 example with nothing to predict (first: data.jsonl, line 2)")


def test_data_without_any_target_is_refused_with_the_reason(refusal):
    message = refusal([{"prompt": "abcdef", "response": "g"}], tiny_tokenizer(), seq_len=4)
    assert message.startswith("There is no target in data.jsonl.")
    assert "--seq-len 9" in message
