"""Records as API logs and other trainers have them are read or refused, and each refusal's advice works."""

import json
import shlex

import pytest

from tests.data.schemas.test_records import saved
from tests.data.tiny import CLOSED_THOUGHT, THINKING, chat, documents, marked, tiny_tokenizer

TOKENIZER = tiny_tokenizer(THINKING)
CHAT = chat("Tree?", "Oak.")
USER, OAK = CHAT["messages"]
REASONED = chat("Tree?", OAK | {"reasoning": "Acorns."})
SCHEMA = {"type": "object", "properties": {"tree": {"type": "string"}}}
TOOL = {"name": "age", "description": "Counts rings.", "parameters": SCHEMA}
CALL = OAK | {"content": "", "tool_calls": [{"name": "age", "arguments": {"tree": "oak"}}]}
RESULT = {"role": "tool", "content": "90"}
FLAGS = {"prompt_field": "query", "response_field": "reply"}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (chat("Tree?", OAK | {"content": [{"text": "Acorns.", "thought": True}, {"text": "Oak."}]}), REASONED),
        (chat("Tree?", OAK | {"content": "Acorns.", "is_reasoning": True}, OAK), REASONED),
        (chat("Tree?", OAK | {"content": "Acorns.", "channel": "analysis"}, OAK | {"channel": "final"}), REASONED),
        ({"prompt": [USER], "completion": OAK}, CHAT),
        ({"prompt": "Tree?", "completion": REASONED["messages"][1:]}, REASONED),
        ({"input": "Tree?", "output": [OAK], "text": {"format": {}}, "reasoning": {"effort": "low"}}, CHAT),
        (chat("Tree?", CALL, RESULT | {"content": None}, OAK), chat("Tree?", CALL, RESULT | {"content": ""}, OAK)),
    ],
)
def test_another_spelling_gives_the_same_tokens(load, record, expected):
    assert documents(load([record], TOKENIZER)) == documents(load([expected], TOKENIZER))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_the_system_message_history_and_tools_are_read_beside_named_fields(load, name):
    context = {"System": "Be brief.", "history": [["Hi", "Hello."]], "tools": [TOOL]}
    rows = load(saved(name, [{"query": "Tree?", "reply": "Oak.", **context}]), TOKENIZER, name, **FLAGS)
    assert documents(rows) == documents(load([{"prompt": "Tree?", "response": "Oak.", **context}], TOKENIZER))
    assert rows.report.notes[0].startswith("Read the system message, history or tools")


def test_that_history_is_context_in_a_preference(load):
    record = {"query": "Tree?", "reply": "Oak.", "rejected": "Elm.", "history": [["Hi", "Hello."]]}
    texts = marked(load([record], TOKENIZER, objective="dpo", **FLAGS), TOKENIZER)
    assert [text.count("«") for text in texts if "Hello." in text] == [1, 1]


@pytest.mark.parametrize(
    "parts",
    [[{"type": "text", "name": "tree", "value": "oak"}], [{"type": "text", "text": text} for text in ("Oak", "Elm")]],
)
def test_json_that_may_be_the_answer_itself_is_refused_and_trains_as_a_text_part(load, refusal, parts):
    text = json.dumps(parts)
    assert "give the string as a part" in refusal([chat("Tree?", text)], TOKENIZER)
    rows = load([chat("Tree?", OAK | {"content": [{"type": "text", "text": text}]})], TOKENIZER)
    assert f"{text}<end>»" in marked(rows, TOKENIZER)[0]


@pytest.mark.parametrize("answer", ["<think>\n\n</think>\n\n", "<think>Acorns.</think>"])
def test_an_answer_that_is_only_a_think_block_is_empty(load, answer):
    pair = {"prompt": "Tree?", "chosen": "Oak.", "rejected": "Elm."}
    for rows in (
        load([CHAT, {"prompt": "Tree?", "response": answer}], TOKENIZER),
        load([pair, pair | {"rejected": answer}], TOKENIZER, objective="dpo"),
    ):
        assert rows.report.notes == ["Left out 1 record with an empty answer (first: data.jsonl, line 2)."]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat("Tree?", CALL, toolConfig={"tools": [{"toolSpec": TOOL}]}), "`toolConfig` holds the tools"),
        ({"input": [USER], "output": [OAK], "previous_response_id": "r1"}, "points at earlier turns"),
        ({"input": [{"type": "function_call_output", "output": "90"}], "output": [OAK]}, "no question and no call"),
        (chat("Tree?", "<think>Acorns, and"), "is never closed"),
        (chat("Tree?", OAK | {"finish_reason": "length"}), "was cut off"),
        ({"prompt": "Tree?", "response": "Oa", "stop_reason": "max_tokens"}, "was cut off"),
        (chat("Tree?", OAK | {"content": None, "refusal": "I cannot."}), "ignores `messages[1].refusal`"),
        (chat("Tree?", CALL | {"content": "Acorns.", "is_reasoning": True}), "`messages[1].is_reasoning`"),
        (chat("Tree?", choices=[{"message": OAK}]), "Add the answer's message to the chat"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_record_that_would_teach_something_else_is_refused(refusal, record, cause):
    assert cause in refusal([record], TOKENIZER)


def test_a_list_of_the_tools_that_were_used_is_only_metadata(load):
    assert load([chat("Tree?", CALL, used=["age"])], TOKENIZER).summary.endswith("Not read: `used`")


REFERRING = SCHEMA | {"properties": {"tree": {"$ref": "#/$defs/Tree"}}, "$defs": {"Tree": SCHEMA}}


@pytest.mark.parametrize(
    ("record", "names", "advice"),
    [
        (chat("a", "b", tools=[TOOL | {"parameters": REFERRING}]), ["$ref", "$defs"], "each `$ref` written out"),
        (chat("a", CALL | {"tool_calls": [{"name": "age", "args": {"tree": "oak"}}]}), ["args"], "no `arguments`"),
        (chat("a", OAK | {"content": [{"toolUse": {"name": "age", "input": {"a": "b"}}}]}), [], "in `tool_calls`"),
    ],
)
def test_a_call_s_or_a_tool_s_parameters_cannot_be_ignored(refusal, record, names, advice):
    message = refusal([record], tiny_tokenizer(CLOSED_THOUGHT), ignore_fields=names)
    assert advice in message
    assert "--ignore-fields" not in message


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Tree?", "chosen": "Oak.", "rejected": "Elm."},
        {"prompt": "Tree?", "chosen": [OAK], "rejected": [OAK]},
        {"prompt": [USER], "chosen": [OAK], "rejected": [OAK]},
        {"prompt": "Tree?", "chosen": [USER, OAK], "rejected": [USER, OAK]},
        CHAT | {"reasoning_effort": "high"},
        CHAT | {"chat_template_kwargs": {"tone": "dry"}},
        chat(USER | {"content": [{"image": {"format": "png"}}, {"text": "Tree?"}]}, OAK),
    ],
)
def test_the_fields_that_a_refusal_advises_to_ignore_leave_the_chat(load, refusal, record):
    advice = refusal([record], TOKENIZER).partition("--ignore-fields")[2].partition(".")[0]
    assert documents(load([record], TOKENIZER, ignore_fields=shlex.split(advice))) == documents(load([CHAT], TOKENIZER))


def test_a_result_that_the_template_writes_only_after_a_call_asks_for_that_call(refusal):
    template = THINKING.replace("{{- m.content }}", "{{- m.content if m.role != 'tool' or loop.previtem.tool_calls }}")
    assert "Give the call that it answers in" in refusal([chat("a", "age()", RESULT, OAK)], tiny_tokenizer(template))
