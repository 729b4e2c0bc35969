"""Records as prompts: each form gives the tokens that a server would make of it."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.config import Options
from headrace.data.prompts import PromptReader
from headrace.data.read.notes import Notes
from headrace.errors import UserError
from tests.data.real_templates import real_templates, real_tokenizer
from tests.data.tiny import CHANNELS, INST, PLAIN, THINKING, VOCAB_SIZE, chat, tiny_tokenizer

ASKED = "<s><turn>user\nHay?<end>\n<turn>assistant\n"
BRIEFED = ASKED.replace("<s>", "<s><turn>system\nBe brief.<end>\n")
SECOND = ASKED.replace("<s>", "<s><turn>user\nGrass?<end>\n<turn>assistant\nGreen.<end>\n")
QUESTION = chat("Hay?")["messages"]
NEED_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}  # These templates drop a `content` that is a string.


def read(file, tokenizer, raw=False, system=None, **options):
    options = Options(data=(str(file),), template_date=datetime.date.today(), **options)
    settings = {"vocab_size": max(VOCAB_SIZE, len(tokenizer)), "context": 2000, "template": None}
    reader = PromptReader(options=options, tokenizer=lambda: tokenizer, raw=raw, system=system, **settings)
    return reader.read(Notes(options.skip_invalid))


def write(folder, *records):
    (file := folder / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


@pytest.mark.parametrize(
    ("record", "settings", "text"),
    [
        ({"prompt": "Hay?", "answer": "Dry.", "context": 3}, {}, ASKED),
        ({"Prompt": QUESTION, "completion": "Dry."}, {}, ASKED),
        ({"prompt": ASKED}, {}, ASKED),
        ({"prompt": "Hay?", "chosen": "Dry.", "rejected": "Wet."}, {}, ASKED),
        ({"question": "Hay?", "answer": "Dry."}, {}, ASKED),
        ({"instruction": "Hay", "input": "?", "output": "Dry."}, {}, ASKED.replace("Hay?", "Hay\n\n?")),
        ({"instructions": "Be brief.", "input": QUESTION}, {}, BRIEFED),
        ({"conversations": [{"from": "human", "value": "Hay?"}, {"from": "gpt", "value": "Dry."}]}, {}, ASKED),
        (chat("Grass?", "Green.", "Hay?"), {}, SECOND),
        (chat("Grass?", "Green.", "Hay?", "Dry."), {}, SECOND),
        ({"prompt": "Hay?", "history": [["Grass?", "Green."]]}, {}, SECOND),
        ({"prompt": "Hay?", "system": "Be brief."}, {"system": "Be long."}, BRIEFED),
        ({"prompt": "Hay?"}, {"system": "Be brief."}, BRIEFED),
        ({"task": "Hay?", "prompt": "No"}, {"prompt_field": "task", "response_field": "sum"}, ASKED),
        ({"prompt": "Hay?", "image": "a.png"}, {"ignore_fields": ("image",)}, ASKED),
        ({"prompt": "Hay"}, {"raw": True}, "<s>Hay"),
        ({"text": "Hay"}, {}, "<s>Hay"),
    ],
)
def test_each_form_gives_its_prompt_and_keeps_its_fields(tmp_path, record, settings, text):
    tokenizer = tiny_tokenizer(PLAIN)
    (prompt,) = read(write(tmp_path, record), tokenizer, **settings)
    assert prompt.ids == tokenizer(text, add_special_tokens=False)["input_ids"]
    assert prompt.fields == record


def test_ids_are_used_as_given_up_to_the_last_answer(tmp_path):
    tuned = {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, 6, -100, 8, 9]}
    file = write(tmp_path, {"prompt_ids": [5, 6], "prompt": "Hay?"}, {"input_ids": [5, 6, 7]}, tuned)
    assert [prompt.ids for prompt in read(file, ())] == [[5, 6], [5, 6, 7], [5, 6, 7]]


def test_tables_and_a_model_without_a_template_are_read(tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt\n1,Hay?\n")
    pq.write_table(pa.table({"id": ["1"], "prompt": ["Hay?"]}), tmp_path / "b.parquet")
    prompts = read(tmp_path, tiny_tokenizer())
    expected = tiny_tokenizer()("Hay?")["input_ids"], {"id": "1", "prompt": "Hay?"}
    assert [(prompt.ids, prompt.fields) for prompt in prompts] == [expected] * 2


def assert_as_served(folder, tokenizer):
    chats = [QUESTION, chat("Grass?", "Green.", "Hay?")["messages"]]
    prompts = read(write(folder, *({"prompt": messages} for messages in chats)), tokenizer)
    served = [tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"] for messages in chats]
    assert [tokenizer.decode(prompt.ids) for prompt in prompts] == tokenizer.decode(served)


@pytest.mark.parametrize("template", [THINKING, INST, CHANNELS], ids=["thinking", "inst", "channels"])
def test_a_prompt_ends_with_the_generation_prompt(tmp_path, template):
    assert_as_served(tmp_path, tiny_tokenizer(template))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(real_templates().keys() - NEED_PARTS))
def test_a_prompt_ends_with_the_generation_prompt_of_published_templates(tmp_path, name):
    assert_as_served(tmp_path, real_tokenizer(name))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": " "}, "`prompt` is empty"),
        ({"prompt": []}, "`prompt` is empty"),
        ({"prompt_ids": []}, "the prompt has no tokens"),
        ({"prompt_ids": [5] * 2000}, "2,000 tokens, which leaves no room"),
        ({"prompt_ids": [VOCAB_SIZE]}, "`prompt_ids` holds 300"),
        ({"task": "Hay?"}, "and no prompt"),
        ({"prompt": chat("Hay?", "Dry.")["messages"]}, "no question to answer"),
        ({"prompt": "Hay?", "audio": "a.wav"}, "would not see"),
    ],
)
def test_a_bad_prompt_is_refused_by_its_place_or_skipped(tmp_path, record, message):
    file = write(tmp_path, {"prompt": "Hay?"}, record)
    with pytest.raises(UserError, match=f"prompts.jsonl, line 2: .*{message}"):
        read(file, tiny_tokenizer(PLAIN))
    assert len(read(file, tiny_tokenizer(PLAIN), skip_invalid=True)) == 1
