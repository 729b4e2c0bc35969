"""A field that is not read is named, or refused if the record would mean something else without it."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.tiny import PLAIN, chat, documents, tiny_tokenizer

TOKENIZER = tiny_tokenizer(PLAIN)
PAIR, CHAT, TEXT = {"question": "Which tree?", "answer": "Oak"}, chat("Which tree?", "Oak"), {"text": "Which tree?"}
FLAGS = {"prompt_field": "question", "response_field": "answer"}
MEDIA = [{"images": ["tree.png"]}, {"Image": {"path": "tree.png"}}, {"audio_path": "tree.wav"}, {"videos": ["t.mp4"]}]
CHOICES = [{"choices": ["Oak", "Elm"]}, {"options": {"A": 1, "B": 2}}, {"optionA": "Elm"}, {"distractor1": "Elm"}]
PASSAGES = [{"passage": "It has acorns."}, {"documents": [{"text": "Acorns."}]}, {"context": "Acorns."}]
THOUGHTS = [{"reasoning": "Acorns, so."}, {"Complex_CoT": "Acorns, so."}, {"reasoning_content": "Acorns, so."}]
WORSE = [{"rejected_response": "Elm"}, {"rejected": chat("a", "Elm")["messages"]}, {"non_preferred_output": "Elm"}]
VERDICTS = [
    *({"label": value} for value in (0, False, "0", "0.0", "FALSE", -1, "bad", [1, 0])),
    *({"kto_tag": 0}, {"is_correct": False}, {"desirable": "false"}, {"rejected": True}),
]


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        *((record, f) for record in (PAIR, CHAT) for f in MEDIA + CHOICES + PASSAGES + THOUGHTS + WORSE + VERDICTS),
        *((TEXT, f) for f in (MEDIA[0], CHOICES[0], {"response": "Oak"}, {"Output": 4}, {"completion": "tree"})),
        (PAIR, {"A": "Oak", "B": "Elm", "C": "Ash"}),
        (PAIR, {"solution": "Acorns, so oak."}),
        (PAIR, {"chosen": "Elm", "rejected": "Ash"}),
        (PAIR, {"functions": [{"name": "f"}]}),
        (PAIR, {"tool_calls": [{"name": "f"}]}),
        (CHAT, {"history": [["Hello", "Hello"]]}),
        (CHAT, {"system_message": "Be brief."}),
    ],
    ids=lambda fields: str(fields)[:32],
)
def test_a_field_that_changes_the_meaning_is_refused_until_it_is_ignored(load, refusal, record, fields):
    message = refusal([record | fields], TOKENIZER)
    assert f"`{next(iter(fields))}`".lower() in message.lower()
    assert message.lower().endswith(f"--ignore-fields {' '.join(fields)}".lower())
    rows = load([record | fields], TOKENIZER, ignore_fields=tuple(name.swapcase() for name in fields))
    assert all(f"`{name}`" in rows.summary for name in fields)
    assert documents(rows) == documents(load([record], TOKENIZER))


@pytest.mark.parametrize(
    ("message", "name"),
    [
        ({"content": "Oak", "images": ["tree.png"]}, "images"),
        ({"content": "Oak", "thought": "Acorns, so."}, "thought"),
        ({"content": "Oak", "refusal": "I cannot."}, "refusal"),
        ({"content": "Oak", "label": False}, "label"),
        ({"content": [{"type": "text", "text": "Oak", "image": "tree.png"}]}, "image"),
        ({"content": [{"type": "image_url", "image_url": {"url": "tree.png"}}, "Oak"]}, "image_url"),
    ],
)
def test_so_is_one_in_a_message_or_a_part(load, refusal, message, name):
    records = [chat("Which tree?", {"role": "assistant", **message})]
    assert refusal(records, TOKENIZER).endswith(f"--ignore-fields {name}")
    assert documents(load(records, TOKENIZER, ignore_fields=(name,))) == documents(load([CHAT], TOKENIZER))


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        (PAIR, {"id": 0, "source": "quiz", "category": "trees", "score": 0.0}),
        (PAIR, {"label": "botany", "reward": -1, "correctness": 0, "image_id": 7, "document": "trees.pdf"}),
        (PAIR, {"label": 3, "reasoning": "off", "thinking": False, "quality_explanation": "Clear."}),
        (PAIR, {"images": [], "choices": "[]", "passage": "", "rejected": False, "reasoning": " "}),
        (CHAT, {"prompt": "Which tree?", "solution": "By its acorns.", "answer": "oak", "label": {"ability": []}}),
        (CHAT, {"instruction": "Which tree?", "chosen": CHAT["messages"], "score_rejected": 2, "loss": 0.7}),
        (chat("Oak or Elm?", "Oak"), {"choices": ["Oak", "Elm"], "used_in_training": ["small"]}),
        (TEXT, {"label": 0, "prompt": "Ask.", "title": "Trees", "image_url": "https://example.org/a.png"}),
        ({"text": "<turn>Which tree?<turn>Oak<end>\n"}, {"response": "Oak", "masked_text": "Which X?"}),
    ],
)
def test_other_fields_pass_and_the_summary_names_them(load, record, fields):
    rows = load([record | fields | {"videos": None}], TOKENIZER)
    assert rows.summary.partition("Not read: ")[2] == ", ".join(f"`{name}`" for name in sorted(fields))
    assert documents(rows) == documents(load([record], TOKENIZER))


def test_the_unread_fields_of_messages_and_parts_are_named_too(load):
    question = {"role": "user", "name": "Ann", "toxic": False, "content": [{"text": "a", "language": "en"}]}
    summary = load([chat(question, "b")], TOKENIZER).summary
    assert summary.endswith("Not read: `messages[].content[].language`, `messages[].toxic`")


def test_the_list_of_unread_fields_is_short_and_printable(load):
    records = [PAIR | {"\x1b[2J" + "x" * 5000: 1}, *(PAIR | {f"key{number}": 1} for number in range(300))]
    summary = load(records, TOKENIZER).summary
    assert summary.isprintable()
    assert summary.endswith("`…`")
    assert len(summary) < 1500


def test_field_flags_choose_among_texts_but_pass_no_verdict_image_or_choices(load, refusal):
    rows = load([PAIR | PASSAGES[2] | WORSE[0]], TOKENIZER, **FLAGS)
    assert rows.summary.endswith("Not read: `context`, `rejected_response`")
    assert "`choices` holds" in refusal([PAIR | CHOICES[0]], TOKENIZER, **FLAGS)
    assert "`label` is 0" in refusal([PAIR | {"label": 0}], TOKENIZER, **FLAGS)
    assert "`images` holds" in refusal([PAIR | MEDIA[0]], TOKENIZER, **FLAGS)


def test_a_record_of_preferences_alone_is_refused_as_such(refusal):
    assert "preference data" in refusal([{"prompt": "a", "chosen": "b", "rejected": "c"}])


def test_ignoring_a_field_settles_a_record_of_two_forms(load):
    record = chat({"role": "user", "content": [{"type": "text", "text": "Which tree?"}]}, "Oak", text="other")
    rows = load([record], TOKENIZER, ignore_fields=("text",))
    assert documents(rows) == documents(load([CHAT], TOKENIZER))


@pytest.mark.parametrize(("name", "harmless", "harmful"), [("images", [], [b"png"]), ("label", 1, 0)])
def test_the_columns_of_a_parquet_file_are_judged_too(refusal, tmp_path, name, harmless, harmful):
    pq.write_table(pa.Table.from_pylist([PAIR | {name: harmless}, PAIR | {name: harmful}]), tmp_path / "source")
    assert refusal((tmp_path / "source").read_bytes(), TOKENIZER, "a.parquet").startswith(f"a.parquet, row 2: `{name}`")
