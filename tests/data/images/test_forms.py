"""The forms in which people have images, and the records that are refused."""

import base64
import datetime
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.config import Options
from headrace.data.environment_prompts import EnvironmentPromptReader
from headrace.data.in_memory import store_records
from headrace.data.prompt_rows import PromptRows
from headrace.data.read.notes import Notes
from headrace.errors import UserError
from tests.data.images.seeing import TEMPLATE, as_url, picture, qwen_like, saved, shown
from tests.data.tiny import PLAIN, VOCAB_SIZE, chat

A = saved(picture(0))
B = saved(picture(1, (24, 16)))
MODEL = qwen_like()
PATHS = ["a.png", "deep/b.png"]
EXPECTED = ["user:[a:4]or[b:6]? assistant:No."]
SLOT = {"type": "image"}
OR, MARK = ({"type": "text", "text": text} for text in ("or", "?"))
ASKED = "<image>or<image>?"


def parts(first, second, **fields):
    return chat({"role": "user", "content": [first, OR, second, MARK]}, "No.", **fields)


def texts(rows):
    return shown(rows, MODEL[0], a=A, b=B)


def prompt_reader(*files):
    options = Options(data=files, data_cache="cache", template_date=datetime.date.min)
    return EnvironmentPromptReader(
        options=options,
        vocab_size=VOCAB_SIZE,
        context=99,
        tokenizer=lambda: MODEL[0],
        template=None,
        images=MODEL[1],
        tools=[],
    )


@pytest.fixture(autouse=True)
def files(see):
    os.mkdir("set/deep")
    Path("set/a.png").write_bytes(A)
    Path("set/deep/b.png").write_bytes(B)
    Path("set/caf\xe9 a.png").write_bytes(A)


FORMS = {
    "TRL": parts(SLOT, SLOT | {"text": None}, images=PATHS),
    "numbered parts": parts(SLOT | {"index": 1}, SLOT | {"index": 0}, images=PATHS[::-1]),
    "parts with paths": parts(SLOT | {"image": "a.png"}, SLOT | {"path": "deep\\b.png"}),
    "other spellings of paths": parts(SLOT | {"url": "file://cafe\u0301%20a.png"}, SLOT, img="deep/b.png"),
    "parts that a field repeats": parts(SLOT | {"url": "a.png"}, {"image": "deep/b.png"}, images=PATHS),
    "OpenAI": parts(
        {"type": "image_url", "image_url": {"url": as_url(A), "detail": "low"}},
        {"type": "input_image", "image_url": as_url(B)},
    ),
    "Anthropic": parts(
        SLOT | {"source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(A).decode()}},
        SLOT,
        image="deep/b.png",
    ),
    "LLaVA": {"image": PATHS, "conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": "No."}]},
    "ms-swift": chat(ASKED, "No.", Images=[{"path": "a.png", "bytes": None}, base64.b64encode(B).decode()]),
    "Alpaca": {"instruction": ASKED, "input": "", "output": "No.", "images": json.dumps(PATHS)},
    "ImageFolder": {"file_names": PATHS, "question": ASKED, "answer": "No."},
    "prompt and completion": {"prompt": parts(SLOT, SLOT)["messages"][:1], "completion": "No.", "images": PATHS},
}


@pytest.mark.parametrize("record", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_example(see, record):
    assert texts(see([record], MODEL)) == EXPECTED


def test_images_without_placeholders_open_the_first_question_and_text_stays_text(see):
    records = [chat("Hm?", "No.", "So?", "Yes.", system="S", images=PATHS), chat("An <image> tag?", "SVG.")]
    rows = see([*records, chat("Hi", "Ho", images=[], image=None)], MODEL)
    assert texts(rows) == [
        "system:S user:[a:4][b:6]Hm? assistant:No. user:So? assistant:Yes.",
        "user:An <image> tag? assistant:SVG.",
        "user:Hi assistant:Ho",
    ]
    assert "Read `<image>` as text in 1 record without images (first: set/data.jsonl, line 2)." in rows.report.notes
    assert "2 images of up to 6 tokens, 10 in all" in rows.summary
    assert (rows.largest_image, rows.image_share) == (6, 10 / rows.tokens)


def test_an_image_folder_s_metadata_names_images_and_other_files_stay_unread(see):
    records = [{"file_name": name, "question": "?", "answer": "No."} for name in ("a.png", "main.py")]
    Path("set/phone.heic").touch()
    Path("set/metadata.csv").write_text("file_name,question,answer\na.png,?,No.\nmain.py,?,No.\n")
    pq.write_table(pa.Table.from_pylist(records), "set/metadata.parquet")
    expected = ["user:? assistant:No.", "user:[a:4]? assistant:No."]
    assert texts(see("set", MODEL)) == sorted(expected * 2)
    assert texts(see(records, MODEL)) == expected
    assert not see(records, MODEL, ignore_fields=("file_name",)).largest_image
    assert texts(see(records[:1], MODEL, prompt_field="question", response_field="file_name")) == [
        "user:? assistant:a.png"
    ]


def test_an_unread_field_that_seems_to_have_a_record_s_only_image_is_counted(see):
    blind = [chat("?", "No.", **field) for field in ({"chart": "a.png"}, {"imageId": "a"}, {"query_image": PATHS})]
    others = [chat("Open a.png", "No.", has_image=False, source="a.txt"), chat("?", "No.", image="a.png", old="b.png")]
    (note,) = see(blind + others, MODEL).report.notes
    assert note.startswith("Read 3 records as text alone") and "(first: `chart` in set/data.jsonl, line 1)" in note
    notes = Notes()
    prompts = prompt_reader("set/data.jsonl").read(notes)
    assert notes.sentences() == [note] and [len(prompt.images) for prompt in prompts] == [0, 0, 0, 0, 1]


def test_images_that_leave_no_room_for_the_answer_name_their_option(see):
    with pytest.raises(UserError, match=r"no room for the answer.* A lower --max-image-tokens"):
        see([FORMS["TRL"]], MODEL, seq_len=8)


def test_parquet_tables_folders_and_data_in_memory_are_read(see):
    Path("set/a.csv").write_text(f'prompt,response,images\n{ASKED},No.,"[""a.png"", ""deep/b.png""]"\n')
    assert texts(see("set", MODEL)) == EXPECTED
    answer = {"role": "assistant", "content": [{"type": "text", "text": "No."}]}
    stored = [{"bytes": A, "path": "gone.png"}, {"bytes": None, "path": "deep/b.png"}]
    pq.write_table(
        pa.Table.from_pylist([{"messages": [*parts(SLOT, SLOT)["messages"][:1], answer], "images": stored}]),
        "set/a.parquet",
    )
    assert texts(see("set/a.parquet", MODEL)) == EXPECTED

    lists = [[parts(SLOT | {"image": picture(0)}, SLOT, image=x)] for x in (B, Path("set/deep/b.png"))]
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_list([chat(ASKED, "No.", images=[picture(0), picture(1, (24, 16))])])
    for records in (*lists, table):
        (file,) = store_records(Options(data=records, data_cache="cache")).data
        assert texts(see(file, MODEL)) == EXPECTED


def test_both_sides_of_a_preference_have_its_images(see):
    question = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": as_url(A)}}, MARK]}]
    sides = {"chosen": "Yes.", "rejected": "No."}
    forms = [
        {"prompt": "<image>?", "image": "a.png", **sides},
        {"prompt": question, **sides},
        {name: [*question, {"role": "assistant", "content": text}] for name, text in sides.items()},
        {name: chat("<image>?", text)["messages"] for name, text in sides.items()} | {"images": ["a.png"]},
        chat("<image>?", "Yes.", rejected_response="No.", images=["a.png"]),
    ]
    expected = ["user:[a:4]? assistant:No."] * 5 + ["user:[a:4]? assistant:Yes."] * 5
    assert texts(see(forms, MODEL, objective="dpo")) == expected
    with pytest.raises(UserError, match="`rejected_images` holds"):
        see([forms[-1] | {"rejected_images": ["deep/b.png"]}], MODEL, objective="dpo")


def test_an_example_that_ends_early_has_only_the_images_before_it(see):
    model = qwen_like(TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ '!' if loop.last and m.role != 'user' }}"))
    record = chat("<image>", "Yes.", "<image>", "No.", images=PATHS)
    assert texts(see([record], model)) == [
        "user:[a:4] assistant:Yes. user:[b:6] assistant:No.!",
        "user:[a:4] assistant:Yes.!",
    ]


def test_token_ids_have_a_placeholder_or_all_tokens_of_each_image(see):
    token = MODEL[1].vision.image_token
    records = [{"input_ids": [5, *[token] * count, 6], "image": "a.png"} for count in (1, 4)]
    for document in see(records, MODEL).documents_in(0):
        assert document.input_ids.tolist() == [5, *[token] * 4, 6]
        assert document.labels.tolist() == [5, *[-100] * 4, 6]
    with pytest.raises(UserError, match=r"line 1: the ids have the image token \d+ 3 times, for 1 image of 4 tokens"):
        see([{"input_ids": [5, *[token] * 3], "image": "a.png"}], MODEL)


REFUSED = {
    "too few": (chat(ASKED, "No.", images=["a.png"]), "have 2 placeholders for an image, and `images` has 1."),
    "too many": (chat("<image>", "No.", image=PATHS), "have 1 placeholder for an image, and `image` has 2."),
    "an empty list": (chat("<image>", "No.", images=[]), "and `images` has 0."),
    "no list": (parts(SLOT, SLOT), "the record has no `images`"),
    "missing": (chat("?", "No.", images=["a.png", "c.png"]), "image 2 (set/c.png) cannot be read: No such file"),
    "a folder": (chat("?", "No.", image="deep"), "is no regular file"),
    "no image": (chat("?", "No.", image="data.jsonl"), "is damaged, or is in none of the formats"),
    "cut short": (chat("?", "No.", image=as_url(A[:-40])), "image 1 is damaged ("),
    "bad base64": (chat("?", "No.", image="data:image/png;base64,?"), "`image` is not valid base64"),
    "a URL": (chat("?", "No.", images=["https://images.invalid/a.png"]), "headrace fetches none. Download it"),
    "a part's URL": (parts({"type": "image_url", "image_url": {"url": "s3://b/a"}}, OR), "content[0]` is the URL"),
    "a null": (chat(ASKED, "No.", images=["a.png", None]), "`images[1]` is null"),
    "no path": (chat("?", "No.", image="a\0.png"), "which is no path"),
    "in an answer": (chat("?", {"role": "assistant", "content": [{"image": "a.png"}]}), "an answer has an image"),
    "a spelled token": (chat("<|image_pad|>?", "No.", image="a.png"), "has 1 image, and its text in the chat"),
    "a part's size": (parts(SLOT | {"image": "a.png", "max_pixels": 9}, OR), "max_pixels` is not read"),
    "plain text": ({"text": "A tree.", "image": "a.png"}, "`image` holds images, and plain text has no place"),
    "a caption": ({"file_name": "a.png", "text": "A tree."}, "`file_name` holds images, and plain text has no place"),
    "a phone's photo": (chat("?", "No.", file_name="a.HEIC"), "image 1 (set/a.HEIC) cannot be read"),
    "video": (chat("<video>", "No.", videos=["a.mp4"]), "`videos` holds"),
    "sound": (parts({"type": "audio", "audio": "a.wav"}, OR), 'a part of the type "audio"'),
}


@pytest.mark.parametrize(("record", "words"), REFUSED.values(), ids=REFUSED)
def test_a_record_is_refused_by_its_place_or_skipped(see, record, words):
    with pytest.raises(UserError) as caught:
        see([FORMS["TRL"], record], MODEL)
    assert str(caught.value).startswith("set/data.jsonl, line 2: ") and words in str(caught.value)
    assert texts(see([FORMS["TRL"], record], MODEL, skip_invalid=True)) == EXPECTED


def test_a_template_or_a_model_without_images_refuses_them_unless_they_are_ignored(see):
    with pytest.raises(UserError, match="has 2 images, and its text in the chat template has 0 image tokens"):
        see([FORMS["TRL"]], qwen_like(PLAIN.replace("m.content", "m.content | string")))
    with pytest.raises(UserError, match="needs a chat template"):
        see([FORMS["Alpaca"]], qwen_like(None))
    with pytest.raises(UserError, match="`image` holds images"):
        see([FORMS["LLaVA"]], (MODEL[0], None))
    records = [FORMS[name] for name in ("TRL", "OpenAI", "LLaVA")]
    ignored = ("images", "image", "image_url", "input_image")
    seeing, blind = (see(records, (MODEL[0], reader), ignore_fields=ignored) for reader in (MODEL[1], None))
    assert seeing.digest == blind.digest and not seeing.largest_image


def test_prompts_have_the_tokens_and_images_that_training_has(see):
    embedded = [{"prompt": ASKED, "images": [{"bytes": A}, {"bytes": B}], "truth": 1}]
    pq.write_table(pa.Table.from_pylist(embedded), "set/a.parquet")
    (trained,) = see([FORMS["TRL"]], MODEL).documents_in(0)
    reader = prompt_reader("set/data.jsonl", "set/a.parquet")
    prompts = reader.read(Notes())
    for prompt in prompts:
        assert prompt.ids == trained.input_ids[trained.labels == -100].tolist()
        assert [(x.digest, y.tolist()) for x, y in prompt.images] == [(x.digest, y.tolist()) for x, y in trained.images]
    assert prompts[0].given == [{"role": "user", "content": [SLOT, OR, SLOT, MARK]}] and prompts[1].given == ASKED
    assert prompts[1].columns == embedded[0] | {"images": [{"bytes": as_url(A)}, {"bytes": as_url(B)}]}
    longer = PromptRows([reader.extended(prompt, "!") for prompt in prompts], reader)
    assert texts(longer) == ["user:[a:4]or[b:6]?! assistant:"] * 2 and longer.largest_image == 6

    Path("set/a.png").write_bytes(saved(picture(2)))
    assert PromptRows(reader.read(Notes()), reader).digest != PromptRows(prompts, reader).digest
