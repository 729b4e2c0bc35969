"""A tool's result follows the call that it answers."""

import json
import random

import pytest

from tests.data.tiny import CHANNELS, PLAIN, chat, marked, read, tiny_tokenizer


def calls(*names, ids=None):
    """Each call has its function's name in capitals as its id, unless `ids` are given."""
    ids = ids or [name.upper() for name in names]
    made = [{"id": given, "name": name, "arguments": {}} for name, given in zip(names, ids, strict=True)]
    return {"role": "assistant", "content": None, "tool_calls": made}


def result(content, given=None, **fields):
    return {"role": "tool", "content": content, "tool_call_id": given, **fields}


def user(content):
    return {"role": "user", "content": content}


DONE = {"role": "assistant", "content": "done"}


@pytest.fixture
def outline(tmp_path):
    def run(*messages):
        (tmp_path / "chat.jsonl").write_text(json.dumps(chat("go", *messages, DONE)))
        (record,) = read(tmp_path / "chat.jsonl")
        called = [[call["function"]["name"] for call in m.get("tool_calls", ())] for m in record.messages]
        steps = ["+".join(names) or m["content"] for names, m in zip(called, record.messages, strict=True)]
        return " ".join(steps[1:-1])

    return run


def test_results_that_come_in_another_order_are_moved_and_counted(load):
    tokenizer = tiny_tokenizer(PLAIN.replace("m.content", "m.content + m.tool_calls | default('') | string"))
    rows = load([chat("go", calls("f", "f", ids=[1, 2]), result("second", "2"), result("first", "1"), DONE)], tokenizer)
    assert "tool\nfirst<end>\n<turn>tool\nsecond<end>" in marked(rows, tokenizer)[0]
    assert rows.report.notes == ["Tool results are moved to follow their calls in 1 chat (first: data.jsonl, line 1)."]


def test_calls_in_messages_of_their_own_each_get_their_result(load):
    tokenizer = tiny_tokenizer(CHANNELS)
    rows = load([chat("go", calls("f"), calls("g"), result("1", "F"), result("2", "G"), DONE)], tokenizer)
    assert any("<turn>f:1<end>" in text and "<turn>g:2<end>" in text for text in marked(rows, tokenizer))


def test_any_order_of_results_reads_as_the_order_of_the_calls(outline):
    generator = random.Random(0)
    for _ in range(50):
        turns = [[f"f{turn}{n}" for n in range(generator.randint(1, 3))] for turn in range(generator.randint(1, 3))]
        messages = [calls(*names) for names in turns]
        for name in (name for names in turns for name in names):
            messages.insert(generator.randint(0, len(messages)), result(f"={name}", name.upper()))
        assert outline(*messages) == " ".join(" =".join(["+".join(names), *names]) for names in turns)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([calls("f", "g"), result("2", name="g"), result("1", name="f")], "f+g 1 2"),
        ([calls("f", "g"), result("2", call_id="G"), result("1")], "f+g 1 2"),
        ([calls("f", "g"), result("2", id="G"), result("1", id="F")], "f+g 1 2"),
        ([calls("f"), calls("g"), result("1"), result("2")], "f 1 g 2"),
        ([calls("f", "g"), result("both")], "f+g both"),
        ([calls("f", "g"), result("1a", "F"), result("2", "G"), result("1b", "F")], "f+g 1a 1b 2"),
        ([calls("f", ids=[0]), result("1", 0), calls("g", ids=[0]), result("2", 0)], "f 1 g 2"),
        ([calls("f", ids=[0]), calls("g", ids=[0]), result("1", 0), result("2", 0)], "f 1 g 2"),
        ([calls("f", "g", ids="xx"), result("1", "x"), result("2", "x")], "f+g 1 2"),
        ([calls("f", "g", ids=[None, None]), result("1", "x"), result("2", "y")], "f+g 1 2"),
        ([calls("f"), result("1", "other")], "f 1"),
        ([calls("f"), user("well?"), result("1", "F")], "f well? 1"),
    ],
)
def test_results_with_missing_or_repeated_ids_keep_to_their_calls(outline, messages, expected):
    assert outline(*messages) == expected


def test_a_result_gets_the_name_of_its_call(load):
    tokenizer = tiny_tokenizer(CHANNELS.replace("state.called if m.role", "m.name if m.role"))
    rows = load([chat("go", calls("f"), result("1", "F"), DONE)], tokenizer)
    assert "<turn>f:1<end>" in marked(rows, tokenizer)[-1]
    assert any("get the name of their call's function in 1 chat" in note for note in rows.report.notes)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([calls("f", "g"), result("2", "H"), result("1", "F")], '`tool_call_id` "H", which none of the calls'),
        ([calls("f", "g"), result("2", "G")], 'the call "F" has no result'),
        ([calls("f", "g"), result("1", "F", name="g"), result("2", "G")], 'but that call is to "f"'),
        ([calls("f"), user("and?"), calls("g"), user("well?"), result("1", "F")], "comes after other messages"),
        ([calls("f"), user("and?"), calls("g"), result("1", "F")], "comes after other messages"),
    ],
)
def test_a_result_that_would_seem_to_answer_another_call_is_refused(refusal, messages, cause):
    assert cause in refusal([chat("go", *messages, DONE)])
