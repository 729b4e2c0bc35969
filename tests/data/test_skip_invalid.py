"""--skip-invalid leaves out refused records at every stage, and never a fault of the file or of the options."""

import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.config import Options
from headrace.data.blend import open_data
from headrace.data.chat import renderer
from headrace.data.read import arrow_reader, files, json_reader
from headrace.data.shape import choose_shape
from headrace.data.tokenize import workers
from headrace.errors import UserError
from tests.data.tiny import PLAIN, VOCAB_SIZE, chat, documents, load_rows, tiny_tokenizer

PICKY = "{% if messages[0].content == 'rude' %}{{ raise_exception('Be kind.') }}{% endif %}" + PLAIN
TOKENIZER = tiny_tokenizer(PICKY)
GOOD = [json.dumps(chat("Tree?", answer)) for answer in ("Oak", "Elm", "Ash")]
BAD = {
    "a line that ends within a string": '{"messages": [{"role": "user", "content": "Tr',
    "a line that ends before a value": '{"text": "a", "next":',
    "a line that goes on": '{"text": "a"}, "label": 0}',
    "a line of a log": "[INFO] done",
    "no object": "7",
    "a repeated key": '{"text": "a", "text": "b"}',
    "a long line": json.dumps({"text": "a" * 3000}),
    "no form": '{"body": "a"}',
    "a field that matters": json.dumps(chat("a", "b", images=["c.png"])),
    "an id beyond the vocabulary": '{"input_ids": [1, 999]}',
    "the template's refusal": json.dumps(chat("rude", "b")),
    "a long chat": json.dumps(chat("a" * 600, "b")),
}


def lines(*texts):
    return "".join(text + "\n" for text in texts).encode()


def places(rows):
    return [record["place"] for record in rows.report.skipped]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 64)
    monkeypatch.setattr(json_reader, "MAX_RECORD", 1000)
    monkeypatch.setattr(renderer, "MAX_EXAMPLE", 500)


@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize("fault", BAD)
def test_a_refusal_names_the_option_which_leaves_that_record_out(load, refusal, fault, at):
    content = lines(*GOOD[:at], BAD[fault], *GOOD[at:])
    if (fault, at) == ("a line of a log", 0):  # It could open an array that holds the whole file.
        assert "--skip-invalid" not in refusal(content, TOKENIZER, skip_invalid=True)
        return
    rows = load(content, TOKENIZER, skip_invalid=True)
    assert refusal(content, TOKENIZER).count("--skip-invalid") == 1
    assert places(rows) == [f"data.jsonl, line {at + 1}"]
    assert [
        note
        for note in rows.report.warnings
        if note.startswith(f"Skipped 1 invalid record (data.jsonl, line {at + 1})")
    ]
    assert documents(rows) == documents(load(lines(*GOOD), TOKENIZER))


def test_records_are_counted_by_cause_and_all_are_listed(load):
    roles = [json.dumps(chat(*"ab" * n, {"role": f"r{n}. x", "content": "c"})) for n in range(5)]
    rows = load(lines(BAD["the template's refusal"], *roles, *GOOD), TOKENIZER, skip_invalid=True)
    assert places(rows) == [f"data.jsonl, line {line}" for line in range(1, 7)]
    assert rows.report.notes[0].startswith(
        "Skipped 5 invalid records (data.jsonl, line 2; data.jsonl, line 3; data.jsonl,"
    )
    assert rows.report.notes[0].endswith('...): `messages[0].role` is "r0. x".')
    assert rows.report.notes[1].endswith("refuses these messages (TemplateError: Be kind.).")
    assert "list all 6" in rows.report.notes[2]


def test_workers_and_the_cache_give_the_same_account(load, monkeypatch):
    content = lines(*(line for bad in BAD.values() for line in (*GOOD, bad, bad)))
    alone = load(content, TOKENIZER, skip_invalid=True, data_cache="alone")
    monkeypatch.setattr(workers, "_BATCH_RECORDS", 1)
    monkeypatch.setattr(workers, "_count_workers", lambda: 2)
    together = load(content, TOKENIZER, skip_invalid=True)
    monkeypatch.setattr(workers, "_encode", None)
    cached = load(content, TOKENIZER, skip_invalid=True)
    assert len(alone.report.skipped) == 2 * len(BAD)
    for rows in (together, cached):
        assert (rows.digest, rows.report.warnings, rows.report.skipped) == (
            alone.digest,
            alone.report.warnings,
            alone.report.skipped,
        )


def test_rows_of_tables_and_of_parquet_are_left_out(load, tmp_path, monkeypatch):
    rows = load(b"prompt,response\na,b\nc,d,e\nf,g\n", TOKENIZER, "a.csv", skip_invalid=True)
    assert (places(rows), len(rows.documents)) == (["a.csv, line 3"], 2)
    monkeypatch.setattr(arrow_reader, "MAX_RECORD", 100)
    pq.write_table(pa.table({"text": ["a", "b" * 200, "c"]}), tmp_path / "source")
    rows = load((tmp_path / "source").read_bytes(), TOKENIZER, "a.parquet", skip_invalid=True)
    assert (places(rows), len(rows.documents)) == (["a.parquet, row 2"], 2)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (lines(*GOOD) + b"\xff\n", {}, "not valid UTF-8"),
        (lines("[", *GOOD), {}, "never closed"),
        (lines(f"[{GOOD[0]}, {{oops}}, {GOOD[1]}]"), {}, "not valid JSON"),
        (lines(GOOD[0], "{", '"parts": [oops,', '{"text": "a"}', "]}"), {}, "not valid JSON"),
        (lines('{"parts": [oops,', '{"text": "a"}', "]}", '{"text":', '"b"}'), {}, "line 3: this is not valid JSON"),
        (b'text,id\na,1\n"b,2\nc,3\n', {"name": "a.csv"}, "do not pair up"),
        (lines('{"text": "a"}', GOOD[0]), {"chat_template_kwargs": {"effort": "low"}}, "does not read `effort`"),
        (lines('{"text": "a"}', GOOD[0]), {"tokenizer": tiny_tokenizer()}, "needs a chat template"),
        (lines('{"text": "a"}', GOOD[0]), {"tokenizer": tiny_tokenizer("{% if")}, "no valid Jinja"),
        (lines('{"input_ids": [1, 2]}', '{"text": "a"}'), {"vocab_size": 200}, "the tokenizer gives id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_of_the_file_or_the_options_is_not_skipped(refusal, content, options, message):
    error = refusal(content, **{"tokenizer": TOKENIZER, **options}, skip_invalid=True)
    assert message in error
    assert "--skip-invalid" not in error


def test_data_or_a_file_of_which_nothing_is_left_is_an_error(refusal, tmp_path):
    assert "no target in data.jsonl. Skipped 1" in refusal(lines(BAD["no form"]), TOKENIZER, skip_invalid=True)
    (tmp_path / "good.jsonl").write_bytes(lines(*GOOD))
    (tmp_path / "bad.jsonl").write_bytes(lines(BAD["no form"], BAD["the template's refusal"]))
    options = Options(skip_invalid=True)
    assert len(load_rows(["good.jsonl", "data.jsonl"], options, VOCAB_SIZE, lambda: TOKENIZER).report.skipped) == 1
    with pytest.raises(UserError, match=r"^bad\.jsonl, line 1: .*nothing of this file"):
        load_rows(["good.jsonl", "bad.jsonl"], options, VOCAB_SIZE, lambda: TOKENIZER)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_record_beyond_the_context_is_left_out_also_once_the_row_length_is_known(tmp_path, objective):
    def rows_for(options):
        data, _ = open_data(options, VOCAB_SIZE, lambda: TOKENIZER)
        return data.pack(choose_shape(options, data, None, context=64, training=True).options)

    worse = {"rejected": "No"} if objective == "dpo" else {}
    records = [{"prompt": "Tree?", "response": "a" * size, **worse} for size in (30, 45, 3)]
    (tmp_path / "a.jsonl").write_bytes(lines(*map(json.dumps, records)))
    options = Options(data=str(tmp_path / "a.jsonl"), objective=objective, examples_per_row=1)
    with pytest.raises(UserError, match=r"line 2.*--skip-invalid"):
        rows_for(options)
    rows = rows_for(replace(options, skip_invalid=True))
    resumed = rows_for(replace(options, skip_invalid=True, seq_len=rows.seq_len))
    assert (len(rows), places(rows)) == (2, [f"{tmp_path / 'a.jsonl'}, line 2"])
    assert (resumed.digest, resumed.report.skipped) == (rows.digest, rows.report.skipped)
