"""What a file masks is not learnt, and a mask that cannot be honoured is refused."""

import pytest

from tests.data.tiny import PLAIN, chat, marked, tiny_tokenizer

TOKENIZER = tiny_tokenizer(PLAIN.replace("m.content", "m.thinking | default('') + m.content"))
FLAGS = {"prompt_field": "q", "response_field": "r"}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def part(text, **fields):
    return {"type": "text", "text": text, **fields}


def span(first, last, train):
    return {"begin_offset": first, "end_offset": last, "train": train}


def targets(rows):
    return [piece.partition("»")[0] for text in marked(rows, TOKENIZER) for piece in text.split("«")[1:]]


OFF = [
    *({name: 0} for name in ("weight", "loss_mask", "step_loss_mask", "loss_scale", "sample_weight")),
    *({name: False} for name in ("train", "training", "trainable", "loss", "learn", "has_loss")),
    *({name: True} for name in ("masked", "mask", "skip_loss")),
    *({"loss_weight": 0.0}, {"lossWeight": "0"}, {"TRAIN": "False"}, {"train": "no"}),
]


@pytest.mark.parametrize("mask", OFF, ids=str)
def test_a_masked_answer_is_context(load, mask):
    rows = load([chat({"role": "user", "content": "a", **mask}, answer("bad", **mask), "c", "good")], TOKENIZER)
    assert targets(rows) == ["good<end>"]
    assert "bad<end>" in marked(rows, TOKENIZER)[0]
    assert "Not read" not in rows.summary
    assert len(rows.report.notes) == (mask != {"weight": 0})


@pytest.mark.parametrize("mask", OFF, ids=str)
def test_a_masked_record_is_left_out_and_counted(load, mask):
    records = [chat("a", "bad"), {"prompt": "a", "response": "bad"}, {"text": "bad"}, {"input_ids": [1, 2]}]
    rows = load([*(record | mask for record in records), chat("a", "good")], TOKENIZER)
    assert targets(rows) == ["good<end>"]
    assert rows.report.notes == ["Masks in the data leave out 4 records (first: data.jsonl, line 1)."]


def test_field_flags_keep_the_masks_of_a_table(load):
    rows = load(b"q,r,weight\na,bad,0\na,good,1.0\nb,good,\n", TOKENIZER, "data.csv", **FLAGS)
    assert targets(rows) == ["good<end>"] * 2


@pytest.mark.parametrize(
    "record",
    [
        chat("a", "bad", "c", "good", loss_mask=[0, 0, 0, 1], system="s"),
        chat("a", "bad", "c", "good", mask="[true, true, true, false]"),
        chat("a", answer([part("bad", train=False), part("\n")]), "c", "good"),
        chat("a", answer("bad", train_detail=[span(0, 2, False)]), "c", "good"),
        chat("a", answer("bad", weight=0, label=False), "c", answer("good", train=True, masked=False)),
        chat("a", "good", mask="User", weight=1, loss=2.3, train_on_inputs=False),
    ],
)
def test_other_ways_to_mask_a_whole_answer(load, record):
    assert targets(load([record], TOKENIZER)) == ["good<end>"]


@pytest.mark.parametrize(
    "message",
    [
        answer([part("no,", train=False), part("yes", train=True), part("no", weight=0), part("!")]),
        answer([part("n", masked=True), part("o,", loss_weight=0.0), "yes", part("no", loss=False), "!"]),
        answer("no,yesno!", train_detail=[span(0, 2, False), span(3, 5, True), span(8, 20, True)]),
    ],
)
def test_masked_parts_are_context_wherever_their_answer_ends_up(load, message):
    rows = load([chat("a", message, system="s")], TOKENIZER)
    assert marked(rows, TOKENIZER)[0].endswith("assistant\nno,«yes»no«!<end>»\n")
    assert rows.report.notes == [
        "Masks in the data keep parts of 1 answer from being learnt (first: data.jsonl, line 1)."
    ]


@pytest.mark.parametrize(
    ("record", "shown", "name"),
    [
        (chat("a", answer("b", loss_scale=2.0)), "messages[1].loss_scale", "loss_scale"),
        (chat("a", answer("b", weight=-1)), "messages[1].weight", "weight"),
        (chat("a", answer("b", loss_mask=[0, 1])), "messages[1].loss_mask", "loss_mask"),
        (chat("a", answer("b", mask=0)), "messages[1].mask", "mask"),
        (chat("a", answer("b", include_in_loss=False)), "messages[1].include_in_loss", "include_in_loss"),
        (chat("a", answer("b", train=False, weight=1)), "messages[1].weight", "train"),
        (chat("a", answer([part("b", weight=0.5)])), "messages[1].content[0].weight", "weight"),
        (chat("a", answer("b", train_detail=[{"begin_offset": 0}])), "messages[1].train_detail", "train_detail"),
        (chat("a", answer([part("b", type="thinking", train=False), "c"])), "messages[1].content[0].train", "train"),
        (chat({"role": "user", "content": "a", "train": True}, "b"), "messages[0].train", "train"),
        (chat({"role": "user", "content": [part("a", weight=1)]}, "b"), "messages[0].content[0].weight", "weight"),
        (chat("a", "b", loss_mask=[1, 1]), "loss_mask[0]", "loss_mask"),
        (chat("a", "b", loss_mask=[0, 0, 1]), "loss_mask", "loss_mask"),
        (chat("a", "b", weight=0.3), "weight", "weight"),
        (chat("a", "b", mask="Assistant"), "mask", "mask"),
        (chat("a", "b", train_on="last"), "train_on", "train_on"),
        (chat("a", "b", mask_history=True), "mask_history", "mask_history"),
        ({"prompt": "a", "response": "b", "loss_mask": [0, 1]}, "loss_mask", "loss_mask"),
    ],
)
def test_a_mask_that_cannot_be_honoured_is_refused_until_it_is_ignored(load, refusal, record, shown, name):
    message = refusal([record], TOKENIZER)
    assert f"`{shown}`" in message
    assert message.endswith(f"--ignore-fields {name}")
    assert targets(load([record], TOKENIZER, ignore_fields=(name.upper(),)))[0].startswith("b")
