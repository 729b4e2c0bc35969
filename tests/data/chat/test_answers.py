"""Each answer is learnt once, as the model must write it, and ends in a token that stops generation."""

import json
import re

import pytest

from headrace.data.chat import examples as splitting
from headrace.data.chat.template import Template
from tests.data.tiny import (
    ALTERNATING,
    CHANNELS,
    OPENERS,
    PLAIN,
    SWITCHED,
    THINKING,
    TRIMMING,
    chat,
    marked,
    tiny_tokenizer,
)

TOOLS = [{"name": "f"}]
EFFORT = "{% if effort is defined %}{{ '<turn>effort ' + effort + '<end>' }}{% endif %}" + PLAIN


def answer(content, thought=None, **fields):
    return {"role": "assistant", "content": content, **({"thinking": thought} if thought else {}), **fields}


def call(*names, content="", thought=None):
    return answer(content, thought, tool_calls=[{"id": f"to-{name}", "name": name} for name in names])


def result(name, content):
    return {"role": "tool", "tool_call_id": f"to-{name}", "content": content}


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture
def learnt(load):
    """The examples with their targets marked, the stop tokens, and the notes."""

    def run(template, *records, **options):
        tokenizer = tiny_tokenizer(template)
        rows = load(records, tokenizer, **options)
        return marked(rows, tokenizer), tokenizer.convert_ids_to_tokens(rows.stop_tokens), rows.report.notes

    return run


def test_an_earlier_answer_ends_in_the_stop_token_and_the_history_keeps_its_own(learnt):
    texts, stops, (note,) = learnt(CHANNELS, chat("a", "b", "c", "d"))
    assert texts == [
        "<turn>user:a<end><turn>assistant«:final b<end>→</s>»<turn>user:c<end><turn>assistant«:final d</s>»"
    ]
    assert stops == ["</s>"]
    assert note.startswith("Ended answers with the stop token in 1 chat")


def test_a_chat_that_ends_with_the_user_adds_no_stop_token(learnt):
    assert learnt(CHANNELS, chat("a", answer("b", "r")), chat("a", "b", "Thanks."))[1] == ["</s>"]


def test_the_token_that_ends_a_call_stops_too(learnt):
    assert learnt(CHANNELS, chat("a", call("f")))[1] == ["</s>", "<bot>"]


def test_where_no_token_closes_a_turn_an_answer_ends_in_the_next_opener(learnt):
    texts, stops, _ = learnt(OPENERS, chat("a", "b"), chat("c", call("f")))
    assert texts == ["<turn>user:a<bot>«<think></think>b<turn>»", "<turn>user:c<bot>«<think></think>(f{})<end>»"]
    assert stops == ["<turn>", "<end>"]


def test_where_no_token_lies_between_turns_an_answer_ends_in_eos(learnt, refusal):
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}"
    texts, stops, _ = learnt(template, chat("a", "b", "c", "d"))
    assert (texts, stops) == (["user: a\nassistant: «b\n→</s>»user: c\nassistant: «d</s>»"], ["</s>"])
    assert "could not learn to stop" in refusal([chat("a", "b")], tiny_tokenizer(template, eos_token=None))


def test_a_token_that_also_closes_the_parts_of_an_answer_is_no_stop_token(learnt):
    template = PLAIN.replace("m.content + '<end>", "m.content + '<bot>text<bot>message<end>")
    (text,), stops, _ = learnt(template, chat("a", "b"))
    assert text.endswith("«b<bot>text<bot>message<end>»\n")
    assert stops == ["<end>"]


def test_a_template_that_ends_a_thought_with_the_stop_token_is_refused(refusal):
    template = CHANNELS.replace("m.thinking + '<end>'", "m.thinking + eos_token")
    assert "would stop early" in refusal([chat("a", answer("b", "r"))], tiny_tokenizer(template))


def test_reasoning_that_the_history_drops_is_learnt_in_an_example_that_ends_with_it(learnt):
    texts, _, (note,) = learnt(CHANNELS, chat("a", answer("b", "r"), "c", answer("d", "s")))
    assert texts == [
        "<turn>user:a<end><turn>assistant:final b<end><turn>user:c<end>"
        "<turn>assistant«:think s<end><turn>assistant:final d</s>»",
        "<turn>user:a<end><turn>assistant«:think r<end><turn>assistant:final b</s>»",
    ]
    assert note.startswith("Split 1 chat into")
    assert note.endswith("(first: data.jsonl, line 1).")


@pytest.mark.parametrize("thought", ["b", "a", "think"])
def test_reasoning_is_kept_though_the_history_has_the_same_words(learnt, thought):
    texts = learnt(THINKING, chat("a", f"<think>{thought}</think>b", "c"))[0]
    assert texts == [f"<turn>user\na<end>\n<turn>assistant\n«<think>{thought}</think>b<end>»\n"]


def test_an_answer_after_calls_sees_their_thoughts_as_its_prompt_has_them(learnt):
    messages = "a", call("f", thought="r"), result("f", "7"), call("g", thought="s"), result("g", "8"), "b"
    assert learnt(CHANNELS, chat(*messages))[0] == [
        "<turn>user:a<end><turn>assistant«:think r<end><turn>assistant>f{}<bot>»<turn>f:7<end>"
        "<turn>assistant«:think s<end><turn>assistant>g{}<bot>»<turn>g:8<end><turn>assistant«:final b</s>»",
    ]


def test_the_text_of_a_call_is_learnt_where_the_history_drops_it(learnt):
    template = CHANNELS.replace("m.thinking", "(m.tool_calls and m.content)")
    texts = learnt(template, chat("a", call("f", content="Wait."), result("f", "7"), "b", "c", "d"))[0]
    assert texts[1].startswith("<turn>user:a<end><turn>assistant«:think Wait.<end><turn>assistant>f{}<bot>»")


@pytest.mark.parametrize("template", [PLAIN, THINKING], ids=["plain", "adds a think block"])
def test_a_chat_that_loses_nothing_stays_whole_and_gets_no_note(learnt, template):
    texts, _, notes = learnt(template, chat("a", "b", "c", answer("<think>r</think>d")))
    assert (len(texts), notes) == (1, [])


@pytest.mark.parametrize(
    ("template", "message", "cause"),
    [
        (THINKING, answer("<think>r</think>LOST<think>s</think>b"), "drops the text 'LOST'"),
        (ALTERNATING, call("f", content="LOST"), "drops the text 'LOST' beside a call"),
        (PLAIN, answer("b", "b"), "drops the reasoning"),
    ],
    ids=["second thought", "beside a call", "reasoning"],
)
def test_an_earlier_answer_that_loses_text_even_as_the_last_is_refused(refusal, template, message, cause):
    rest = [result("f", "7"), "d"] if "tool_calls" in message else ["c", "d"]
    assert cause in refusal([chat("a", message, *rest)], tiny_tokenizer(template))


def test_a_field_of_a_message_that_the_template_ignores_is_refused(refusal, learnt):
    record = chat("a", answer("b", function_calls="f()"))
    assert "ignores `messages[1].function_calls`" in refusal([record], tiny_tokenizer(PLAIN))
    (text,) = learnt(PLAIN.replace("m.content", "m.content + m.get('function_calls', '')"), record)[0]
    assert text.endswith("«bf()<end>»\n")


def test_a_template_that_checks_the_order_of_roles_takes_calls(learnt):
    assert learnt(ALTERNATING, chat("a", call("f"), result("f", "7"), "b"))[0] == [
        '<turn>a<bot>«[{"name": "f", "arguments": {}}]</s>»<turn>7<bot>«b</s>»'
    ]


def test_a_template_that_counts_results_and_whose_prompt_is_no_header_takes_calls(learnt):
    assert learnt(SWITCHED, chat("a", call("f", "g"), result("f", "7"), result("g", "8"), answer("b")))[0] == [
        "<turn>a<bot></think>(f{})(g{})</s>[7][8].<bot><think></think>«b</s>»",
        "<turn>a<bot><think></think>«(f{})(g{})</s>»",
    ]


def test_a_function_that_the_template_writes_in_a_form_of_its_own_is_learnt(learnt):
    template = PLAIN.replace("m.content", "m.content + ('SEARCH' if name == 'search' else name)").replace(
        "in messages %}", "in messages %}{% set name = m.tool_calls[0].function.name if m.tool_calls else '' %}"
    )
    (text,) = learnt(template, chat("a", call("search"), result("search", "7"), "b"))[0]
    assert re.findall("«(.*?)»", text) == ["SEARCH<end>", "b<end>"]


def test_answers_follow_an_open_think_block_though_the_history_closes_it(learnt):
    record = chat("a", call("f"), result("f", "7"), "b", "c", "d", chat_template_kwargs={"thinking": True})
    assert learnt(SWITCHED, record)[0] == [
        "<turn>a<bot></think>(f{})</s>[7].<bot></think>b</s><turn>c<bot><think>«</think>d</s>»",
        "<turn>a<bot><think>«</think>(f{})</s>»[7].<bot><think>«</think>b</s>»",
    ]


def test_a_dropped_system_message_is_refused_though_a_question_has_its_words(refusal):
    template = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    record = chat({"role": "system", "content": "Be brief."}, user("Be brief. Why?"), answer("b"))
    assert "ignores the system message" in refusal([record], tiny_tokenizer(template))


def test_reasoning_that_the_template_never_writes_can_be_ignored(refusal, learnt):
    record = chat("a", answer("b", "r"))
    assert "--ignore-fields" in refusal([record], tiny_tokenizer(PLAIN))
    assert learnt(PLAIN, record, ignore_fields=("thinking",))[0] == learnt(PLAIN, chat("a", "b"))[0]


def test_an_answer_sees_the_tools_though_they_move_to_a_later_question(learnt):
    texts = learnt(ALTERNATING, chat("a", "b", "c", "d", tools=TOOLS))[0]
    assert [text.index('"f"') < text.index("«") for text in texts] == [True, True]


@pytest.mark.parametrize("ending", [[], [user("Thanks.")]], ids=["ends with an answer", "ends with the user"])
def test_a_system_message_that_only_prompts_have_is_seen_by_each_answer(learnt, ending):
    template = (
        "{% for m in messages[1:] %}{{ '<turn>' + (messages[0].content if loop.last else '') + m.content + '<bot>' "
        "if m.role == 'user' else m.content + eos_token }}{% endfor %}"
    ).replace("messages[1:]", "messages if m.role != 'system'")
    record = chat({"role": "system", "content": "S"}, user("a"), answer("b"), user("c"), answer("d"), *ending)
    assert learnt(template, record)[0] == ["<turn>Sa<bot>«b</s>»", "<turn>a<bot>b</s><turn>Sc<bot>«d</s>»"]


def test_a_greeting_is_learnt_though_the_template_refuses_a_chat_without_a_question(learnt):
    template = "{{ raise_exception('no question') if 'user' not in messages | map(attribute='role') }}" + PLAIN
    (text,) = learnt(template, chat(answer("hi"), user("a"), answer("b")))[0]
    assert re.findall("«(.*?)»", text) == ["hi<end>", "b<end>"]


def test_calls_in_messages_of_their_own_give_each_result_its_own_name(learnt):
    (text,) = learnt(CHANNELS, chat("a", call("f"), call("g"), result("f", "7"), result("g", "8"), answer("b")))[0]
    assert re.findall(r"<turn>(\w):(\d)", text) == [("f", "7"), ("g", "8")]


def test_a_template_that_writes_each_call_but_names_results_by_the_last_is_refused(refusal, learnt):
    template = (
        "{% set state = namespace() %}{% for m in messages %}{% for c in m.tool_calls %}"
        "{% set state.name = c.function.name %}{{ state.name }}(){% endfor %}"
        "{{ state.name + ':' if m.role == 'tool' }}{{ m.content }}<end>{% endfor %}"
    )
    record = chat("a", call("f", "g"), result("f", "7"), result("g", "8"), answer("b"))
    assert "a result with another call's name" in refusal([record], tiny_tokenizer(template))
    assert "f:7<end>g:8" in learnt(template.replace("state.name + ':'", "m.name + ':'"), record)[0][0]


@pytest.mark.parametrize("takes_results", [True, False])
def test_the_refusal_of_a_template_without_calls_shows_a_form_that_works(refusal, load, takes_results):
    template = "{{ 'Call with <|tool_call|>.' if tools }}" + PLAIN
    if not takes_results:
        template += "{{ raise_exception('no such role') if 'tool' in messages | map(attribute='role') }}"
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(["<|tool_call|>"], special_tokens=True)
    message = refusal([chat("a", call("f"), result("f", "7"), "b")], tokenizer)
    shown, role = re.search(r"as in (\{.*\}), and give each result the role `(\w+)`", message).groups()
    rows = load([chat("a", json.loads(shown), {"role": role, "content": "7"}, "b")], tokenizer)
    assert '«<|tool_call|>[{"name": "f", "arguments": {}}]<end>»' in marked(rows, tokenizer)[0]
    assert tokenizer.convert_tokens_to_ids("<|tool_call|>") in rows.take([0]).targets


def test_settings_reach_the_template_and_those_of_the_record_win(learnt):
    records = chat("a", "b"), chat("c", "d", chat_template_kwargs={"effort": "high"})
    texts = learnt(EFFORT, *records, chat_template_kwargs={"effort": "low"})[0]
    assert [text.partition("<end>")[0] for text in texts] == ["<turn>effort high", "<turn>effort low"]


@pytest.mark.parametrize("name", ["tokenize", "chat_template", "add_generation_prompt", "messages", "eos_token"])
def test_a_reserved_name_is_no_setting(refusal, name):
    assert "reserved" in refusal([chat("a", "b", chat_template_kwargs={name: "x"})], tiny_tokenizer(EFFORT))


def test_a_setting_that_the_template_does_not_read_is_refused_unless_it_is_a_record_s_switch(refusal, load):
    tokenizer = tiny_tokenizer(EFFORT)
    assert "does not read `efort`" in refusal([chat("a", "b")], tokenizer, chat_template_kwargs={"efort": True})
    assert "--ignore-fields" in refusal([chat("a", "b", chat_template_kwargs={"rules": "Be brief."})], tokenizer)
    rows = load([chat("a", "b", chat_template_kwargs={"enable_thinking": False})], tokenizer)
    assert "does not read in 1 chat" in rows.report.warnings[-1]


def parts(*texts):
    """An answer whose parts in capitals are masked."""
    return answer([{"type": "text", "text": text, "train": not text.isupper()} for text in texts])


@pytest.mark.parametrize(
    ("template", "texts", "expected"),
    [
        (PLAIN, ("NO", " so"), "NO« so<end>»"),
        (PLAIN, ("so", "NO", "so"), "«so»NO«so<end>»"),
        (PLAIN, ("NO ", "yes"), "NO« yes<end>»"),
        (TRIMMING, (" NO ", "so "), "NO «so<end>»"),
        (THINKING, ("<think>r", "NO", "</think>b"), "«<think>r»NO«</think>b<end>»"),
        (THINKING.replace("</think>' }}", "</think>\n' }}"), ("<think>r</think>", "NO", "b"), "NO«b<end>»"),
    ],
)
def test_a_masked_part_is_context(learnt, template, texts, expected):
    assert any(expected in text for text in learnt(template, chat("a", parts(*texts), "c", "d"))[0])


def test_a_mask_on_text_that_the_template_rewrites_is_refused(refusal):
    template = PLAIN.replace("m.content", "m.content | replace('NO', 'N O')")
    assert "mask cannot be kept" in refusal([chat("a", parts("NO", " so"))], tiny_tokenizer(template))


@pytest.mark.parametrize("template", [PLAIN, None], ids=["in a template", "without"])
def test_an_answer_of_megabytes_is_refused_before_it_is_tokenised(refusal, monkeypatch, template):
    tokenizer = tiny_tokenizer(template)
    monkeypatch.setattr("headrace.data.tokenize.encoder.Encoder._tokenize", pytest.fail)
    assert "limit of 4,194,304 bytes" in refusal([{"prompt": "a", "response": "水" * 1_500_000}], tokenizer)


def test_splitting_renders_a_few_times_for_each_answer_and_has_a_limit(learnt, refusal, monkeypatch):
    renderings, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *args, **kw: renderings.append(1) or render(*args, **kw))
    turns = ["a", answer("b", "r")] * 30
    assert len(learnt(THINKING, chat(*turns))[0]) == 30
    assert len(renderings) < 8 * 30
    monkeypatch.setattr(splitting, "MAX_SPLIT", 10_000)
    assert "Divide the chat" in refusal([chat(*turns, "c")], tiny_tokenizer(THINKING))
