"""Each agent format gives the tokens that the same chat gives in OpenAI's chat format."""

import json

import pytest

from tests.data.tiny import CALLS_BY_ID, CLOSED_THOUGHT, THINKING, chat, documents, marked, tiny_tokenizer

TOKENIZER = tiny_tokenizer(THINKING)
SCHEMA = {"type": "object", "properties": {"pier": {"type": "string"}}, "required": ["pier"]}
TOOL = {"name": "tide", "description": "Reads the tide.", "parameters": SCHEMA}
NORTH, SOUTH = ({"name": "tide", "arguments": {"pier": pier}} for pier in ("north", "south"))


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(content, kind="text", **fields):
    return {"type": kind, "text": content, **fields}


def renamed(fields, old, new):
    return {new if key == old else key: value for key, value in fields.items()}


def valued(kind, value):
    return {"type": kind, "value": value}


SYSTEM, ASKED, ANSWER = said("system", "Be exact."), said("user", "Tides?"), said("assistant", "Low, high.")
CALLS = said("assistant", "Checking.", reasoning_content="Two piers.", tool_calls=[NORTH, SOUTH])
RESULTS = [said("tool", "low"), said("tool", "high")]
OPENAI = chat(SYSTEM, ASKED, CALLS, *RESULTS, ANSWER, tools=[{"type": "function", "function": TOOL}])

BLOCKS = [
    {"type": "thinking", "thinking": "Two piers.", "signature": "c2ln"},
    text("Checking.", citations=None),
    {"type": "tool_use", "id": "n", **renamed(NORTH, "arguments", "input")},
    {"type": "tool_use", "id": "s", **renamed(SOUTH, "arguments", "input")},
]
RESULT_BLOCKS = [
    {"type": "tool_result", "tool_use_id": "s", "content": [text("high")], "is_error": False},
    {"type": "tool_result", "tool_use_id": "n", "content": "low"},
]
ANTHROPIC = {
    "system": [text("Be exact.", cache_control={"type": "ephemeral"})],
    "tools": [renamed(TOOL, "parameters", "input_schema")],
    "messages": [ASKED, said("assistant", BLOCKS), said("user", RESULT_BLOCKS), ANSWER],
}
ITEMS = [
    said("user", [text("Tides?", "input_text")], type="message"),
    {"type": "reasoning", "id": "rs_1", "summary": [text("Two piers.", "summary_text")], "encrypted_content": "Zm9v"},
    said("assistant", [text("Checking.", "output_text", annotations=[])], type="message", status="completed"),
    {"type": "function_call", "id": "fc_1", "call_id": "n", "name": "tide", "arguments": '{"pier": "north"}'},
    {"type": "function_call", "id": "fc_2", "call_id": "s", "name": "tide", "arguments": '{"pier": "south"}'},
    {"type": "function_call_output", "call_id": "s", "output": [text("high", "input_text")]},
    {"type": "function_call_output", "call_id": "n", "output": "low"},
    said("assistant", [text("Low, high.", "output_text")], type="message"),
]
RESPONSES = {"instructions": "Be exact.", "tools": [{"type": "function", **TOOL}]}
PARTS = [
    valued("reasoning", "Two piers."),
    valued("text", "Checking."),
    *(valued("tool_call", json.dumps(call)) for call in (NORTH, SOUTH)),
]
FORMATS = {
    "Anthropic": ANTHROPIC,
    "Anthropic, with blocks in strings": ANTHROPIC
    | chat(ASKED, said("assistant", json.dumps(BLOCKS)), said("user", json.dumps(RESULT_BLOCKS)), ANSWER),
    "Responses": RESPONSES | {"input": ITEMS},
    "Responses, with an output": RESPONSES | {"input": "Tides?", "output": ITEMS[1:]},
    "Responses, as messages": RESPONSES | {"messages": ITEMS},
    "LlamaFactory": chat(SYSTEM, ASKED, said("assistant", PARTS), *RESULTS, ANSWER, tools=json.dumps([TOOL])),
    "ms-swift": chat(
        *(SYSTEM, ASKED, said("assistant", "Checking.", reasoning_content="Two piers.")),
        *(said("tool_call", json.dumps(call)) for call in (NORTH, SOUTH)),
        *(said("tool_response", "low"), said("tool_response", "high"), ANSWER),
        tools=[json.dumps(TOOL)],
    ),
    "Gemma": OPENAI
    | chat(
        SYSTEM,
        ASKED,
        CALLS,
        said("assistant", "Low, high.", tool_responses=[{"name": "tide", "response": x} for x in ("low", "high")]),
    ),
    "MiniMax": OPENAI
    | chat(SYSTEM, ASKED, CALLS, said("tool", [text(x, name="tide") for x in ("low", "high")]), ANSWER),
    "MCP": OPENAI | {"tools": [renamed(TOOL, "parameters", "inputSchema")]},
    "JSON in strings": {
        "messages": [json.dumps(x) for x in (SYSTEM, ASKED, CALLS | {"tool_calls": [json.dumps(NORTH), SOUTH]})]
        + [*RESULTS, ANSWER],
        "tools": [TOOL | {"parameters": json.dumps(SCHEMA)}],
    },
}


@pytest.mark.parametrize("name", FORMATS)
def test_one_chat_with_tools_gives_the_same_tokens_in_every_format(load, name):
    rows = load([FORMATS[name]], TOKENIZER)
    assert marked(rows, TOKENIZER) == marked(load([OPENAI], TOKENIZER), TOKENIZER)
    assert "«<think>Two piers.</think>Checking.<call>tide{'pier': 'north'}</call><call>" in marked(rows, TOKENIZER)[0]


def test_a_function_call_message_may_have_a_thought_and_tagged_calls(load):
    value = "<think>\nTwo piers.\n</think>\n" + "\n".join(
        f"<tool_call>{json.dumps(x)}</tool_call>" for x in (NORTH, SOUTH)
    )
    rows = load([chat(ASKED, {"from": "function_call", "value": value})], TOKENIZER)
    assert documents(rows) == documents(load([chat(ASKED, CALLS | {"content": ""})], TOKENIZER))


def test_the_answers_in_the_input_of_a_response_are_context(load):
    (example,) = marked(load([RESPONSES | {"input": ITEMS[:-1], "output": ITEMS[-1:]}], TOKENIZER), TOKENIZER)
    assert example[example.index("«") :] == "«<think></think>Low, high.<end>»\n"


def test_a_masked_call_message_stays_context_beside_an_answer_that_is_learnt(load):
    messages = ASKED, said("assistant", "Checking."), said("tool_call", json.dumps(NORTH), loss=False)
    (example,) = marked(load([chat(*messages)], TOKENIZER), TOKENIZER)
    assert example.count("«") == 1
    assert example.index("»") < example.index("<call>")


@pytest.mark.parametrize("names", [("tool_use", "tool_result"), ("input", "tool_calls", "content")])
def test_ignoring_a_field_drops_no_call_and_no_result(load, names):
    assert documents(load([ANTHROPIC], TOKENIZER, ignore_fields=names)) == documents(load([OPENAI], TOKENIZER))


def test_a_call_of_an_unknown_kind_is_refused_without_the_advice_to_drop_it(refusal):
    item = said("assistant", [{"type": "server_tool_use", "name": "search", "input": {}}])
    message = refusal([chat(ASKED, item)], TOKENIZER)
    assert "`messages[1].content[0]`" in message
    assert "`tool_calls`" in message
    assert "--ignore-fields" not in message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ([2, 35, 7], "[2, 35, 7]"),
        (["ebb", "flood"], '["ebb", "flood"]'),
        ({"cm": [1.5], "text": "low"}, '{"cm": [1.5], "text": "low"}'),
        ([{"type": "pier", "name": "north"}], '[{"type": "pier", "name": "north"}]'),
        ([text("2"), text("35")], "2\n35"),
        (True, "true"),
    ],
)
def test_a_result_keeps_its_structure(load, content, expected):
    (example,) = marked(load([chat(ASKED, CALLS, said("tool", content), ANSWER)], TOKENIZER), TOKENIZER)
    assert f"<turn>tool\n{expected}<end>" in example


@pytest.mark.parametrize("values", [[2, 35], ["ebb", "flood"]])
def test_a_list_of_values_in_another_message_is_refused_until_it_is_json(refusal, load, values):
    assert "`messages[0].content` is a list of values" in refusal([chat(said("user", values), ANSWER)], TOKENIZER)
    assert json.dumps(values) in marked(load([chat(json.dumps(values), ANSWER)], TOKENIZER), TOKENIZER)[0]


@pytest.mark.parametrize("content", ['[{"type": "text", "label": "Name"}]', [text(json.dumps([text("Hello")]))]])
def test_json_that_is_no_list_of_parts_or_lies_within_a_part_is_text(load, content):
    (example,) = marked(load([chat(ASKED, said("assistant", content))], TOKENIZER), TOKENIZER)
    assert '</think>[{"type": "text", ' in example


def test_a_result_within_an_answer_s_message_is_context(load):
    tokenizer = tiny_tokenizer(CLOSED_THOUGHT)
    answer = said("assistant", "Low.", tool_calls=[NORTH], tool_responses=[{"name": "tide", "response": {"cm": 40}}])
    assert sorted(marked(load([chat(ASKED, answer)], tokenizer), tokenizer), key=len) == [
        '<turn>user:Tides?<end><turn>model:<idea></idea>«<call>tide{"pier": "north"}<bot>»',
        '<turn>user:Tides?<end><turn>model:<call>tide{"pier": "north"}<bot><result>{"cm": 40}</result>«Low.<end>»',
    ]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["functions.tide:4", "functions.tide:7"], ["functions.tide:4", "functions.tide:7"]),
        (["call_a", "call_b"], ["functions.tide:0", "functions.tide:1"]),
        ([None, None], ["functions.tide:0", "functions.tide:1"]),
    ],
)
def test_a_template_that_writes_only_a_call_s_id_gets_one_that_holds_the_name(load, ids, expected):
    tokenizer = tiny_tokenizer(CALLS_BY_ID)
    calls = said("assistant", "", tool_calls=[NORTH | {"id": ids[0]}, SOUTH | {"id": ids[1]}])
    results = [result | {"tool_call_id": given} for result, given in zip(RESULTS, ids, strict=True)]
    (example,) = marked(load([chat(ASKED, calls, *results, ANSWER)], tokenizer), tokenizer)
    assert f'«</think><call>{expected[0]} {{"pier": "north"}}<call>{expected[1]} {{"pier": "south"}}<end>»' in example
    assert f"for {expected[0]}: low<end>" in example
    assert f"for {expected[1]}: high<end>" in example


def test_the_sides_of_a_preference_may_be_in_an_agent_format(load):
    tokenizer = tiny_tokenizer(THINKING)
    worse = said("assistant", "No idea.")
    records = [
        {"chosen": messages, "rejected": [*messages[:-1], worse]}
        for messages in (ANTHROPIC["messages"], ITEMS, OPENAI["messages"][1:])
    ]
    first, *others = (documents(load([record], tokenizer, objective="dpo")) for record in records)
    assert others == [first, first]
