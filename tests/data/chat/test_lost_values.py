"""A value that does not reach the tokens is refused by its path, nothing comes twice, and no result is a target."""

import shlex

import pytest

from headrace.data.chat.template import Template
from tests.data.tiny import CLOSED_THOUGHT, PLAIN, THINKING, chat, documents, marked, tiny_tokenizer

TOKENIZER = tiny_tokenizer(CLOSED_THOUGHT)
CALL = {"id": "c", "name": "tide", "arguments": {"piers": [3, 14]}}
SCHEMA = {"type": "object", "properties": {"pier": {"type": "integer", "description": "Which."}}, "required": ["pier"]}
TOOL = {"name": "tide", "description": "Reads the tide.", "input_schema": SCHEMA}


def exchange(question=(), call=(), result=(), answer=(), **fields):
    """A chat with one call. Each argument has more fields for its message or its call."""
    return chat(
        {"role": "user", "content": "Tide?", **dict(question)},
        {"role": "assistant", "content": "", "tool_calls": [CALL | dict(call)]},
        {"role": "tool", "content": "low", "tool_call_id": "c", **dict(result)},
        {"role": "assistant", "content": "It is low.", **dict(answer)},
        **fields,
    )


def with_pier(**keywords):
    pier = SCHEMA["properties"]["pier"] | keywords
    return exchange(tools=[TOOL | {"input_schema": SCHEMA | {"properties": {"pier": pier}}}])


@pytest.mark.parametrize(
    ("record", "path"),
    [
        (exchange(question={"quoted": "Tides table"}), "messages[0].quoted"),
        (exchange(question={"quoted": "Tide"}, system="Be exact."), "messages[0].quoted"),
        (exchange(question={"content": [{"text": "Tide?", "caption": "Pier"}]}), "messages[0].content[0].caption"),
        (exchange(call={"server": "harbour"}), "messages[1].tool_calls[0].server"),
        (exchange(result={"centimetres": 40}), "messages[2].centimetres"),
        (exchange(result={"is_error": True}), "messages[2].is_error"),
        (exchange(answer={"sources_used": [{"title": "Almanac"}]}), "messages[3].sources_used[0].title"),
        (with_pier(minimum=0, enum=[3, 14]), "tools[0].input_schema.properties.pier.minimum"),
        (exchange(tools=[TOOL | {"outputSchema": SCHEMA}]), "tools[0].outputSchema"),
    ],
)
def test_a_lost_value_is_refused_by_its_path_and_ignoring_it_loses_nothing_else(refusal, load, record, path):
    message = refusal([record], TOKENIZER)
    assert f"`{path}`" in message
    names = tuple(shlex.split(message.partition("--ignore-fields")[2]))
    expected = exchange(**{key: [TOOL] if key == "tools" else record[key] for key in record if key != "messages"})
    assert documents(load([record], TOKENIZER, ignore_fields=names)) == documents(load([expected], TOKENIZER))


@pytest.mark.parametrize(
    "record", [exchange(answer={"toolResults": ["low"]}), exchange(result={"content": "", "data": "low"})]
)
def test_what_may_be_a_call_or_a_result_is_refused_without_the_advice_to_drop_it(refusal, record):
    message = refusal([record], TOKENIZER)
    assert "the role `tool`" in message
    assert "--ignore-fields" not in message


def test_a_template_that_writes_the_whole_schema_takes_every_keyword(load):
    tokenizer = tiny_tokenizer(THINKING)
    assert '"minimum": 0' in marked(load([with_pier(minimum=0)], tokenizer), tokenizer)[0]


def test_the_parameters_of_an_input_schema_reach_a_template_that_lists_them(load):
    assert "declare tide Reads the tide. pier:Which.<end>" in marked(load([with_pier()], TOKENIZER), TOKENIZER)[0]


@pytest.mark.parametrize(
    ("template", "schema", "path"),
    [
        (CLOSED_THOUGHT, {"parameters": {"pier": {"type": "integer"}}}, "tools[0].parameters"),
        (CLOSED_THOUGHT, {"parameters": {"properties": {"pier": "Which."}}}, "tools[0].parameters.properties.pier"),
        (CLOSED_THOUGHT, {"args_schema": SCHEMA}, "tools[0].args_schema"),
        (
            CLOSED_THOUGHT.replace(".items() %}", ".items() if name != 'type' %}"),
            {"parameters": {"properties": {"pier": {}, "type": {"type": "string"}}}},
            "tools[0].parameters.properties.type",
        ),
    ],
)
def test_a_lost_parameter_cannot_be_ignored(refusal, template, schema, path):
    message = refusal([exchange(tools=[{"name": "tide", **schema}])], tiny_tokenizer(template))
    assert f"`{path}`" in message
    assert "--ignore-fields" not in message


def test_a_tool_without_parameters_passes(load):
    tool = {"name": "tide", "parameters": {"type": "dict", "properties": {}, "required": [], "title": "Nothing"}}
    assert "declare tide" in marked(load([exchange(tools=[tool])], TOKENIZER), TOKENIZER)[0]


def test_metadata_passes(load):
    facts = {"id": "m1", "timestamp": 1.7e9, "language": "English", "toxic": False, "metadata": {"team": "blue"}}
    answer = facts | {"finish_reason": "stop", "model": "big", "refusal": None, "annotations": [], "text": "It is low."}
    record = exchange(facts, {"index": 0}, {"status": "success", "is_error": False}, answer)
    assert documents(load([record], TOKENIZER)) == documents(load([exchange()], TOKENIZER))


def test_a_field_that_the_template_acts_on_without_writing_it_passes(load):
    tokenizer = tiny_tokenizer(PLAIN.replace("m.content", "m.content + ('!' if m.tone == 'loud' else '')"))
    assert (
        "Hi!" in marked(load([chat({"role": "user", "content": "Hi", "tone": "loud"}, "b")], tokenizer), tokenizer)[0]
    )


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("''", "ignores `messages[1].tool_calls[0].arguments.piers`"),
        ("'(' ~ c.function.arguments | list", "ignores `messages[1].tool_calls[0].arguments.piers[0]`"),
        ("c.function.arguments | list ~ c.function.arguments.values() | map('join') | list", "with nothing between"),
    ],
)
def test_arguments_that_are_dropped_or_run_together_are_refused(refusal, written, cause):
    template = CLOSED_THOUGHT.replace("+ c.function.arguments | tojson", f"~ {written}")
    assert cause in refusal([exchange()], tiny_tokenizer(template))


def test_a_text_that_the_template_cuts_short_is_refused(refusal):
    tokenizer = tiny_tokenizer(PLAIN.replace("m.content", "m.content[:40]"))
    assert "drops a part of `messages[0].content`" in refusal([chat("long " * 20, "b")], tokenizer)


@pytest.mark.parametrize("content", ["<result>low</result>", "\n<result>\nlow\n</result>\n"])
def test_a_result_that_is_in_the_template_s_tags_gets_them_once(load, content):
    assert documents(load([exchange(result={"content": content})], TOKENIZER)) == documents(
        load([exchange()], TOKENIZER)
    )


def test_so_it_does_where_calls_are_text(load):
    tokenizer = tiny_tokenizer(
        PLAIN.replace("m.content", "('<out>' ~ m.content ~ '</out>' if m.role == 'tool' else m.content)")
    )
    (example,) = marked(
        load([chat("a", "tide()", {"role": "tool", "content": "<out>low</out>"}, "b")], tokenizer), tokenizer
    )
    assert "tool\n<out>low</out><end>" in example


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (exchange(result={"content": "<result>low</result> at noon"}), "Remove the tags"),
        (exchange(answer={"content": "<idea>So.</idea>Low.", "thinking": "So."}), "its reasoning both"),
        (chat("a", {"role": "assistant", "content": "<call>tide{}", "tool_calls": [CALL]}), "its calls both"),
        (chat("a", "<call>tide{}<result>low</result>It is low."), "learn to invent results"),
        (chat("a", "<tool_response>low</tool_response>It is low."), "learn to invent results"),
    ],
)
def test_what_would_come_twice_or_make_a_result_a_target_is_refused(refusal, record, cause):
    assert cause in refusal([record], TOKENIZER)


def test_a_masked_result_within_an_answer_is_context(load):
    parts = [{"text": "tide()"}, {"text": "<result>low</result>", "train": False}, {"text": "Low."}]
    (example,) = marked(load([chat("a", {"role": "assistant", "content": parts})], TOKENIZER), TOKENIZER)
    assert example.endswith("«tide()»<result>low</result>«Low.<end>»")


@pytest.mark.parametrize("written", ["m.observed or ''", "m.observed | selectattr('kind', 'eq', 'gauge') | list or ''"])
def test_an_unknown_field_that_the_template_writes_within_an_answer_is_refused(refusal, written):
    tokenizer = tiny_tokenizer(PLAIN.replace("m.content", f"({written}) ~ ' ' ~ m.content"))
    answer = {"role": "assistant", "content": "Low.", "observed": [{"kind": "gauge", "reading": "40 cm"}]}
    message = refusal([chat("a", answer)], tokenizer)
    assert "writes `messages[1].observed` within an answer" in message


@pytest.mark.parametrize(("template", "cause"), [(THINKING, "see them twice"), (PLAIN, "ignores `tools`")])
def test_tools_that_the_system_message_describes_come_once_with_the_advice(refusal, load, template, cause):
    tokenizer = tiny_tokenizer(template)
    record = chat("a", "b", system="tide(pier): Reads the tide.", tools=[TOOL])
    message = refusal([record], tokenizer)
    assert cause in message
    assert "--ignore-fields tools" in message
    (example,) = marked(load([record], tokenizer, ignore_fields=("tools",)), tokenizer)
    assert example.count("Reads the tide.") == 1


def test_records_of_one_shape_are_probed_once(load, monkeypatch):
    renderings, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *args, **kw: renderings.append(1) or render(*args, **kw))
    load([exchange({"content": f"Tide {n}?", "id": f"m{n}"}, tools=[TOOL]) for n in range(100)], TOKENIZER)
    assert len(renderings) < 100 * 4 + 50
