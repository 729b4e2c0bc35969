"""An answer follows the generation prompt that a server sends, whatever the template writes in the history."""

import json

import pytest

from headrace.checkpoint.write.chat_templates import with_template_defaults
from tests.data.real_templates import real_tokenizer
from tests.data.tiny import (
    CALLS_BY_ID,
    CHANNELS,
    CLOSED_THOUGHT,
    PLAIN,
    SWITCHED,
    chat,
    documents,
    marked,
    tiny_tokenizer,
)

REASONED = {"role": "assistant", "content": "Oak.", "reasoning_content": "Acorns."}
# The prompt opens a think block, and the template writes no reasoning, as DeepSeek-R1's.
ALWAYS_THINKS = PLAIN.replace("'<turn>assistant\n'", "'<turn>assistant\n<think>\n'")


@pytest.fixture
def examples(load):
    def run(template, *records, **options):
        tokenizer = tiny_tokenizer(template)
        return sorted(marked(load(records, tokenizer, **options), tokenizer), key=len)

    return run


def test_every_answer_follows_the_empty_thought_that_only_the_prompt_has(examples):
    assert examples(CLOSED_THOUGHT, chat("Tree?", "Oak.", "Bird?", "<Jay>")) == [
        "<turn>user:Tree?<end><turn>model:<idea></idea>«Oak.<end>»",
        "<turn>user:Tree?<end><turn>model:Oak.<end><turn>user:Bird?<end><turn>model:<idea></idea>«<Jay><end>»",
    ]


def test_so_does_a_pair_s_and_a_masked_part_stays_masked(examples):
    parts = [{"text": "Elm. No: ", "train": False}, {"text": "Oak."}]
    records = {"prompt": "Tree?", "response": "Oak."}, chat("Tree?", {"role": "assistant", "content": parts})
    assert [example.partition("model:")[2] for example in examples(CLOSED_THOUGHT, *records)] == [
        "<idea></idea>«Oak.<end>»",
        "<idea></idea>Elm. No: «Oak.<end>»",
    ]


@pytest.mark.parametrize("answer", [REASONED, "<idea>Acorns.</idea>Oak."], ids=["as a field", "in the content"])
def test_reasoning_turns_thinking_on_for_its_chat_alone_and_a_note_says_so(load, answer):
    tokenizer = tiny_tokenizer(CLOSED_THOUGHT)
    rows = load([chat("Tree?", "Elm."), chat("Tree?", answer)], tokenizer)
    assert sorted(marked(rows, tokenizer), key=len) == [
        "<turn>user:Tree?<end><turn>model:<idea></idea>«Elm.<end>»",
        "<turn>think<end><turn>user:Tree?<end><turn>model:«<idea>Acorns.</idea>Oak.<end>»",
    ]
    assert "thinking on in 1 chat" in rows.report.notes[0]


def test_the_switch_is_the_one_that_the_template_reads(examples):
    assert examples(SWITCHED, chat("Tree?", REASONED)) == ["<turn>Tree?<bot><think>«Acorns.</think>Oak.</s>»"]


def test_reasoning_is_refused_where_the_user_turned_thinking_off(refusal):
    tokenizer = tiny_tokenizer(CLOSED_THOUGHT)
    off = {"enable_thinking": False}
    assert "Remove `enable_thinking` from the record's" in refusal([chat("Tree?", REASONED, **off)], tokenizer)
    assert "from --chat-template-kwargs" in refusal([chat("Tree?", REASONED)], tokenizer, chat_template_kwargs=off)


def test_reasoning_is_refused_where_no_setting_opens_the_prompt(refusal):
    tokenizer = tiny_tokenizer(CLOSED_THOUGHT.replace("enable_thinking", "false"))
    assert "cannot follow the generation prompt" in refusal([chat("Tree?", REASONED)], tokenizer)


@pytest.mark.parametrize(
    ("template", "answer", "expected"),
    [
        (ALWAYS_THINKS, "Oak.", "<think>\n«\n</think>\n\nOak.<end>»\n"),
        (ALWAYS_THINKS, REASONED, "<think>\n«Acorns.\n</think>\n\nOak.<end>»\n"),
        (ALWAYS_THINKS, "<think>\nAcorns.</think>Oak.", "<think>\n«Acorns.</think>Oak.<end>»\n"),
        (ALWAYS_THINKS, "Acorns.</think>Oak.", "<think>\n«Acorns.</think>Oak.<end>»\n"),
        (CALLS_BY_ID, "Oak.", "<bot><think>«</think>Oak.<end>»"),
        (CALLS_BY_ID, REASONED, "<bot><think>«Acorns.</think>Oak.<end>»"),
        (CALLS_BY_ID, "<think>Acorns.</think>Oak.", "<bot><think>«Acorns.</think>Oak.<end>»"),
        (
            CALLS_BY_ID,
            {"role": "assistant", "content": "Oak.", "name": "Ann"},
            "assistant<bot><think>«</think>Oak.<end>»",
        ),
    ],
)
def test_an_answer_closes_the_think_block_that_its_prompt_opens(examples, template, answer, expected):
    (example,) = examples(template, chat("Tree?", answer))
    assert example.endswith(expected)


def test_both_sides_of_a_preference_get_one_prompt_though_only_one_has_reasoning(examples):
    record = {"prompt": chat("Tree?")["messages"], "chosen": [REASONED], "rejected": "Elm."}
    prompts = [example.partition("«")[0] for example in examples(CLOSED_THOUGHT, record, objective="dpo")]
    assert prompts == ["<turn>think<end><turn>user:Tree?<end><turn>model:"] * 2


@pytest.mark.parametrize(
    ("template", "settings"), [(CLOSED_THOUGHT, {}), (SWITCHED, {}), (CLOSED_THOUGHT, {"enable_thinking": True})]
)
def test_a_note_gives_the_option_that_makes_thinking_the_export_s_default(load, template, settings):
    tokenizer = tiny_tokenizer(template)
    records = [chat("Tree?", REASONED, **settings)]
    rows = load(records, tokenizer)
    assert "The export's default stays off" in rows.report.warnings[-1]
    advice = json.loads(rows.report.warnings[-1].partition("--chat-template-kwargs '")[2].partition("'")[0])
    advised = load(records, tokenizer, chat_template_kwargs=advice)
    assert documents(advised) == documents(rows)
    assert not any("thinking" in warning for warning in advised.report.warnings)
    exported = with_template_defaults({"chat_template.jinja": template.encode()}, advice)["chat_template.jinja"]
    served = tiny_tokenizer(exported.decode())
    prompt = served.apply_chat_template(chat("Tree?")["messages"], add_generation_prompt=True, tokenize=False)
    assert marked(rows, tokenizer)[0].partition("«")[0] == prompt


@pytest.mark.parametrize("template", [CLOSED_THOUGHT, CHANNELS, "gemma4_v10", "gptoss"], ids=lambda x: x[:10])
def test_a_think_block_is_the_reasoning_where_the_template_writes_that_otherwise(load, template):
    tokenizer = tiny_tokenizer(template) if "{" in template else real_tokenizer(template)
    inline = "<think>\nAcorns.\n</think>\n\nOak."
    for record, expected, options in [
        (chat("Tree?", inline, "Sure?", inline), chat("Tree?", REASONED, "Sure?", REASONED), {}),
        ({"prompt": "Tree?", "response": "Acorns.</think>Oak."}, chat("Tree?", REASONED), {}),
        (chat("Tree?", "<think>\n\n</think>\n\nOak."), chat("Tree?", "Oak."), {}),
        (
            {"prompt": "Tree?", "chosen": "Elm.", "rejected": inline},
            {"prompt": "Tree?", "chosen": "Elm.", "rejected": [REASONED]},
            {"objective": "dpo"},
        ),
    ]:
        rows = load([record], tokenizer, **options)
        assert documents(rows) == documents(load([expected], tokenizer, **options))
        assert any(note.startswith("Read <think> blocks as reasoning in 1 chat") for note in rows.report.notes)


@pytest.mark.parametrize(
    "answer",
    [
        "Well. <think>Acorns.</think>Oak.",
        "<think>Acorns.</think>Oak.<think>Or not.</think>",
        "<think>Acorns, and",
        REASONED | {"content": "<think>Acorns.</think>Oak."},
        {"role": "assistant", "content": [{"text": "<think>Acorns.</think>", "train": False}, {"text": "Oak."}]},
    ],
)
def test_any_other_think_block_is_refused_there(refusal, answer):
    assert "would be plain text" in refusal([chat("Tree?", answer)], tiny_tokenizer(CLOSED_THOUGHT))


def test_a_think_block_is_text_in_a_question_and_where_the_template_writes_no_reasoning(examples):
    assert "«<think>Acorns.</think>Oak.<end>»" in examples(PLAIN, chat("Tree?", "<think>Acorns.</think>Oak."))[0]
    assert "user:<think></think>?" in examples(CLOSED_THOUGHT, chat("<think></think>?", "Tags."))[0]
