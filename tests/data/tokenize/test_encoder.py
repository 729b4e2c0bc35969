"""Text and pairs: which special tokens are added, and which tokens are targets."""

import pytest

from tests.data.tiny import PLAIN, chat, documents, marked, tiny_tokenizer


@pytest.mark.parametrize(
    ("adds", "text", "expected"),
    [
        ("<s> $A", "ab", "<s>«ab</s>»"),
        ("$A", "ab", "a«b</s>»"),
        ("<s> $A </s>", "ab", "<s>«ab</s>»"),
        ("<s> $A </s>", "<s>ab</s>", "<s>«ab</s>»"),
    ],
)
def test_text_gets_the_tokenizers_own_bos_and_exactly_one_eos(load, adds, text, expected):
    tokenizer = tiny_tokenizer(adds=adds)
    assert marked(load([{"text": text}], tokenizer), tokenizer) == [expected]


def test_a_pair_is_a_chat_where_there_is_a_template(load):
    tokenizer = tiny_tokenizer(PLAIN)
    rows = load([{"prompt": "a", "response": "b"}], tokenizer)
    assert documents(rows) == documents(load([chat("a", "b")], tokenizer))
    assert "pairs in the chat template" in rows.summary


@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A </s>"])
def test_without_a_template_a_pair_is_joined_and_only_response_and_eos_are_targets(load, adds):
    tokenizer = tiny_tokenizer(adds=adds)
    rows = load([{"prompt": "so? ", "response": "yes"}], tokenizer)
    assert marked(rows, tokenizer) == ["<s>so? «yes</s>»"]
    assert "pairs without a chat template" in rows.summary


@pytest.mark.parametrize("record", [{"text": "a"}, {"prompt": "a", "response": "b"}, chat("a", "b")])
def test_a_tokenizer_too_large_for_the_model_is_refused(refusal, record):
    message = refusal([record], tiny_tokenizer(PLAIN), vocab_size=258)
    assert message.startswith("data.jsonl, line 1: the tokenizer gives id 2")
    assert "0 to 257" in message


def test_text_needs_an_eos_token(refusal):
    assert "no EOS token" in refusal([{"text": "a"}], tiny_tokenizer(eos_token=None))
