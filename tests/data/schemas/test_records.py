"""Each record's form is recognised from its fields, and a bad field is refused by name."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.tiny import CHANNELS, PLAIN, chat, documents, marked, tiny_tokenizer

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
        ({"ask": "a", "reply": "b"}, ['"ask", "reply"', "--prompt-field", "--text-field", "`messages`"]),
        ({}, ["no fields"]),
        ({"prompt": None, "response": "b"}, ['"prompt" (null)']),
        (chat("a", "b", text="c"), ["as `text` or as `messages`"]),
        ({"prompt": "a", "response": "b", "completion": "c"}, ["`response` or as", "--response-field"]),
        ({"text": {"en": "a"}}, ["`text` is an object"]),
        ({"prompt": "a", "response": True}, ["`response` is true"]),
        ({"text": "a\ud83d"}, ["`text` holds the lone surrogate \\ud83d"]),
        ({"messages": "a"}, ['`messages` is "a"']),
        ({"messages": []}, ["`messages` is an empty list"]),
        ({"messages": ["a"]}, ['`messages[0]` is "a"']),
        (chat({"who": "human", "value": "a"}), ["`messages[0]` lacks `role`", '"who"']),
        ({"conversations": [{"from": "Bob", "value": "a"}]}, ['`conversations[0].from` is "Bob"']),
        (chat({"role": "user", "from": "gpt", "value": "a"}), ["both `role` and `from`"]),
        ({"text": "a", "Text": "b"}, ["`text` appears twice"]),
        ({"input": "a", "output": "b"}, ["no form"]),
        ({"instruction": "a", "output": "b", "text": "c"}, ["as `text` or as `instruction`"]),
        ({"question": "a", "answer": "b", "context": "c"}, ["`context` may or may not belong", "--prompt-field"]),
        ({"instruction": "a", "question": "c", "output": "b"}, ["`question` may or may not belong"]),
        ({"prompt": "c", "question": "a", "answer": "b"}, ["`prompt` may or may not belong"]),
        ({"prompt": chat("a")["messages"], "completion": "b", "context": "c"}, ["`context` has no place"]),
        ({"prompt": str(chat("a")["messages"]), "completion": "b"}, ["`prompt` is", "not valid JSON"]),
        (chat("a", "b", "c", response="d"), ["`messages` ends without an answer, and `response`"]),
        (chat("a", "b", "c", chosen={"role": "assistant", "content": "d"}), ["and `chosen`"]),
        ({"prompt": "a", "completion": "b", "label": False}, ["`label` is false"]),
        (chat("a", "b", kto_tag="False"), ['`kto_tag` is "False"']),
        (chat("a", "b", functions=[{"name": "f"}]), ["`functions` is not read", "`tools`"]),
        ({"instruction": "a", "output": "b", "history": ["c"]}, ["`history` is a list"]),
        (chat({"role": "system", "content": "a"}, system="b"), ["`system` differs"]),
        (chat("a", {"role": "assistant", "content": "b", "weight": 0.5}), ["`messages[1].weight` is 0.5"]),
        (chat("a", {"role": "assistant", "tool_calls": [{}]}), ["`messages[1].tool_calls[0]` names no function"]),
        (chat("a", {"role": "assistant", "tool_calls": [{"name": "f", "args": {}}]}), ['"args" but no `arguments`']),
        (chat("a", {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{x"}]}), ["not valid JSON"]),
        (chat({"role": "user", "content": {"text": "a"}}), ["`messages[0].content` is an object"]),
        (chat(*"ab" * 1001), ["2,002 messages, and the limit is 2,000"]),
        (chat("a", {"role": "assistant"}), ["`messages[1]` lacks `content`"]),
        (chat("a", {"role": "bot", "content": "b"}), ['`messages[1].role` is "bot"', "system, user, assistant, tool"]),
        (chat({"role": "user", "content": [{"type": "image_url"}]}), ["`messages[0].content[0]`", '"image_url"']),
        (chat({"role": "user", "content": "a", "name": ["\udc00"]}), ["`messages[0].name` holds the lone surrogate"]),
        (chat("a", "b", chat_template_kwargs=["x"]), ["`chat_template_kwargs` is a list"]),
        (chat("a", "b", template_kwargs={"enable_thinking": True}, enable_thinking=False), ["a second value"]),
        (chat({"role": "user", "content": "a", "thinking": "t"}), ["`messages[0]` has `thinking`, but is no answer"]),
        (chat("a", {"role": "assistant", "tool_calls": [{"name": "f", "train": False}]}), ["masks a single call"]),
        (chat("a", "b", tools=["f"]), ["`tools` is a list"]),
        (chat("a", "b", tools=[{"name": "\udc00"}]), ["`tools` holds the lone surrogate"]),
    ],
)
def test_a_bad_record_is_refused_by_file_line_and_field(refusal, record, words):
    message = refusal([{"input_ids": [1, 2]}, record])
    assert message.startswith("data.jsonl, line 2: ")
    assert [word for word in words if word not in message] == []


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def said(who, value):
    return {"from": who, "value": value}


TURNS = [turn("system", "S"), turn("user", "a"), turn("assistant", "b"), turn("user", "c\n\nd"), turn("assistant", "e")]
SHARED = [said("human", "a"), said("gpt", "b"), said("human", "c\n\nd"), said("gpt", "e")]
ONE_CHAT = [
    ("chats", {"Messages": [{"ROLE": m["role"].title(), "Content ": m["content"]} for m in TURNS]}),
    (
        "chats",
        chat(turn("developer", [{"type": "text", "text": "S"}]), *TURNS[1:3], turn("user", ["c\n", "\nd"]), TURNS[4]),
    ),
    ("chats", {"messages": json.dumps(TURNS), "tools": ""}),
    ("ShareGPT chats", {"conversations": [said("system", "S"), *SHARED]}),
    ("ShareGPT chats", {"conversations": SHARED, "system": "S"}),
    ("Alpaca pairs", {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"}),
]


@pytest.mark.parametrize(("form", "record"), ONE_CHAT)
def test_one_chat_gives_the_same_tokens_in_every_form_and_the_form_is_named(load, form, record):
    tokenizer = tiny_tokenizer(PLAIN)
    rows = load([record], tokenizer)
    assert f"({form})" in rows.summary
    assert documents(rows) == documents(load([chat(*TURNS)], tokenizer))


@pytest.mark.parametrize(
    "record",
    [
        {"question": "a", "answer": "b"},
        {"Prompt": "a", "COMPLETION": "b"},
        {"instruction": "a", "input": "", "output": "b", "text": "### Instruction: a ### Response: b"},
        {"instruction": "a", "context": None, "response": "b"},
        {"instruction": "a", "output": "b", "prompt": "### Instruction: a ### Response:"},
        {"prompt": "a", "completion": "b", "label": True},
        chat("a", turn("assistant", "b", train=True, masked=False), answer="42"),
    ],
)
def test_a_pair_is_a_chat_of_one_turn(load, record):
    tokenizer = tiny_tokenizer(PLAIN)
    assert documents(load([record], tokenizer)) == documents(load([chat("a", "b")], tokenizer))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": TURNS[:4], "completion": TURNS[4:]},
        chat(*TURNS[:2], turn("assistant", "b", weight=0), TURNS[3], turn("assistant", "e", weight=1)),
    ],
)
def test_an_answer_that_is_only_context_is_no_target(load, record):
    tokenizer = tiny_tokenizer(PLAIN)
    (text,) = marked(load([record], tokenizer), tokenizer)
    assert "assistant\nb<end>" in text
    assert text[text.index("«") :] == "«e<end>»\n"


def test_lists_of_messages_in_a_table_s_cells_are_no_text(load):
    tokenizer, table = tiny_tokenizer(PLAIN), io.StringIO()
    record = {"prompt": TURNS[:4], "completion": TURNS[4:]}
    csv.writer(table).writerows([record, map(json.dumps, record.values())])
    assert documents(load(table.getvalue().encode(), tokenizer, "data.csv")) == documents(load([record], tokenizer))


@pytest.mark.parametrize(("prompt", "response"), [('[{"name": "a"}]', "b"), ("a", json.dumps(TURNS))])
def test_other_json_in_a_pair_is_text(load, prompt, response):
    tokenizer = tiny_tokenizer(PLAIN)
    pair = load([{"prompt": prompt, "response": response}], tokenizer)
    assert documents(pair) == documents(load([chat(prompt, response)], tokenizer))


def test_calls_and_tools_give_the_same_tokens_in_every_spelling(load):
    tokenizer, call, tool = tiny_tokenizer("{{ tools | tojson }}" + CHANNELS), {"name": "f"}, {"name": "f"}
    call["arguments"] = {"x": "é"}
    packed = {"type": "function", "function": {"name": "f", "arguments": '{"x":"\\u00e9"}'}}
    records = [
        chat("a", turn("assistant", None, tool_calls=[packed]), turn("tool", "7"), "b"),
        chat("a", turn("assistant", None, function_call=call), turn("function", "7"), "b"),
        {"conversations": [SHARED[0], said("function_call", json.dumps(call)), said("observation", "7"), SHARED[1]]},
    ]
    tools = [[{"type": "function", "function": tool}], [tool], json.dumps([tool])]
    rows = load([record | {"tools": spelling} for record, spelling in zip(records, tools, strict=True)], tokenizer)
    first, *others = documents(rows)
    assert others == [first, first]
    assert 'f{"x": "é"}' in tokenizer.decode(first[0])


@pytest.mark.parametrize("key", ["value", "content", "Text"])
def test_a_part_may_keep_its_text_under_another_name(load, key):
    tokenizer = tiny_tokenizer(CHANNELS)
    parts = [{"type": "reasoning", key: "t"}, {"type": "text", key: "b"}]
    rows = load([chat(turn("user", [{"type": "text", key: "a"}]), turn("assistant", parts))], tokenizer)
    assert documents(rows) == documents(load([chat("a", turn("assistant", "b", thinking="t"))], tokenizer))


@pytest.mark.parametrize("number", ["4", "0", "-2.50", "1e3", "12345678901234567890"])
def test_a_number_as_an_answer_is_trained_as_the_file_spells_it(load, number):
    tokenizer = tiny_tokenizer(PLAIN)
    records = [{"prompt": "a", "response": "?"}, chat("a", "?"), {"prompt": chat("a")["messages"], "completion": "?"}]
    content = json.dumps(records).replace('"?"', number).encode()
    assert documents(load(content, tokenizer)) == documents(load([chat("a", number)] * 3, tokenizer))


def saved(name, records):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), sink := io.BytesIO())
        return sink.getvalue()
    if name.endswith(".csv"):
        rows = [[json.dumps(cell) if isinstance(cell, list) else cell for cell in r.values()] for r in records]
        csv.writer(table := io.StringIO()).writerows([records[0], *rows])
        return table.getvalue().encode()
    return records


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "options"),
    [
        (lambda answer: {"prompt": "a", "response": answer}, {}),
        (lambda answer: {"instruction": "a", "input": "", "output": answer}, {}),
        (lambda answer: {"q": "a", "r": answer}, {"prompt_field": "q", "response_field": "r"}),
        (lambda answer: {"prompt": chat("a")["messages"], "completion": answer}, {}),
        (lambda answer: chat("a", turn("assistant", answer)), {}),
    ],
)
def test_an_empty_answer_is_left_out_and_counted(load, name, record, options):
    tokenizer = tiny_tokenizer(PLAIN)
    rows = load(saved(name, [record(answer) for answer in ("b", "", None, " \n")]), tokenizer, name, **options)
    assert documents(rows) == documents(load([chat("a", "b")], tokenizer))
    assert [note.partition(" (")[0] for note in rows.report.notes] == ["Left out 3 records with an empty answer"]


@pytest.mark.parametrize("record", [chat("a", "", "c", "d"), {"history": [["a", ""]], "prompt": "c", "response": "d"}])
def test_an_empty_answer_in_a_longer_chat_is_context(load, record):
    tokenizer = tiny_tokenizer(PLAIN)
    rows = load([record], tokenizer)
    assert documents(rows) == documents(load([chat("a", turn("assistant", "", weight=0), "c", "d")], tokenizer))
    assert "1 empty answer" in rows.report.notes[0]


@pytest.mark.parametrize("record", [chat("a", "b"), {"prompt": "a", "response": "b"}])
@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"reasoning_effort": "high", "enable_thinking": False, "other": None}},
        {"Chat_Template_Kwargs": '{"reasoning_effort": "high", "enable_thinking": false}'},
        {"reasoning_effort": "high", "enable_thinking": "False", "chat_template_kwargs": ""},
    ],
)
def test_a_record_s_settings_reach_the_template(load, record, fields):
    tokenizer = tiny_tokenizer("{{ reasoning_effort }},{{ enable_thinking is false }},{{ other is defined }}" + PLAIN)
    rows = load([record | fields], tokenizer)
    assert marked(rows, tokenizer)[0].startswith("high,True,False<s>")
    assert rows.report.notes == ["The chat template gets settings from 1 record (first: data.jsonl, line 1)."]
