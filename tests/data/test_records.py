"""Each record's form is recognised from its fields, and a bad field is refused by name."""

import pytest

from tests.data.tiny import PLAIN, chat, documents, marked, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"prompt": "a", "response": "b", "id": 7}, {}),
        ({"prompt": "a", "completion": "b", "text": None, "input_ids": None}, {}),
        ({"q": "a", "r": "b", "text": "c"}, {"prompt_field": "q", "response_field": "r"}),
    ],
)
def test_pairs_are_read_under_their_usual_names_or_those_given(load, record, options):
    assert marked(load([record], TOKENIZER, **options), TOKENIZER) == ["<s>a«b</s>»"]


def test_the_text_field_settles_a_record_of_several_forms(load):
    rows = load([{"body": "a", "text": "b", **chat("c", "d")}], TOKENIZER, text_field="body")
    assert marked(rows, TOKENIZER) == ["<s>«a</s>»"]


def test_a_prompt_kept_beside_a_chat_does_not_make_it_ambiguous(load):
    tokenizer = tiny_tokenizer(PLAIN)
    assert documents(load([chat("a", "b", prompt="a")], tokenizer)) == documents(load([chat("a", "b")], tokenizer))


def test_a_named_field_that_is_missing_is_not_replaced_by_a_usual_one(refusal):
    assert '--text-field names `txet`, but the record has the field "text"' in refusal(
        [{"text": "a"}], text_field="txet"
    )


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"question": "a", "answer": "b"}, ['"question", "answer"', "--prompt-field", "--text-field", "`messages`"]),
        ({}, ["no fields"]),
        ({"prompt": "a", "response": None}, ['"response" (null)']),
        (chat("a", "b", text="c"), ["as `text` or as `messages`"]),
        ({"prompt": "a", "response": "b", "completion": "c"}, ["`response` or as", "--response-field"]),
        ({"text": {"en": "a"}}, ["`text` is an object"]),
        ({"prompt": "a", "response": 42}, ["`response` is 42"]),
        ({"text": "a\ud83d"}, ["`text` holds the lone surrogate \\ud83d"]),
        ({"messages": "a"}, ['`messages` is "a"']),
        ({"messages": []}, ["`messages` is an empty list"]),
        ({"messages": ["a"]}, ['`messages[0]` is "a"']),
        (chat({"from": "human", "value": "a"}), ["`messages[0]` lacks `role`", '"from"']),
        (chat("a", {"role": "assistant"}), ["`messages[1]` lacks `content`"]),
        (chat("a", {"role": "bot", "content": "b"}), ['`messages[1].role` is "bot"', "system, user, assistant, tool"]),
        (chat({"role": "user", "content": [{"text": "a"}]}), ["`messages[0].content` is a list"]),
        (chat({"role": "user", "content": "a", "name": ["\udc00"]}), ["`messages[0].name` holds the lone surrogate"]),
        (chat("a", "b", tools="[]"), ['`tools` is "[]"']),
        (chat("a", "b", tools=[{"name": "\udc00"}]), ["`tools` holds the lone surrogate"]),
    ],
)
def test_a_bad_record_is_refused_by_file_line_and_field(refusal, record, words):
    message = refusal([{"input_ids": [1, 2]}, record])
    assert message.startswith("data.jsonl, line 2: ")
    assert [word for word in words if word not in message] == []
