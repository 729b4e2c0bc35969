"""One data set reads the same from JSON, tables and Parquet. Damaged files give records or a message."""

import csv
import gzip
import io
import json
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.config import Options
from headrace.data.read import files
from headrace.data.read.arrow_reader import read_arrow
from headrace.data.read.files import MAX_DEPTH, MAX_RECORD, UNDECODED
from headrace.data.read.notes import Notes
from headrace.data.read.sources import find_sources
from headrace.data.schemas.records import read_records
from headrace.errors import UserError
from tests.data.tiny import CHANNELS, PLAIN, chat, documents, read, tiny_tokenizer

TOKENIZER = tiny_tokenizer(PLAIN)
PAIRS = [{"prompt": 'a, "b"; c\t|', "response": "é\n\n🌊 "}, {"prompt": "NA", "response": "007"}]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(records, separator=",", header=None):
    out = io.StringIO()
    rows = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in records]
    csv.writer(out, delimiter=separator).writerows([header or records[0], *rows])
    return out.getvalue()


def parquet(records, **options):
    out = io.BytesIO()
    pq.write_table(records if isinstance(records, pa.Table) else pa.Table.from_pylist(records), out, **options)
    return out.getvalue()


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


SAVED = {
    "array.json": json.dumps(PAIRS, indent=2),
    "array.jsonl": json.dumps(PAIRS),
    "lines.json": lines(PAIRS),
    "indented.jsonl": "".join(json.dumps(pair, indent=1) for pair in PAIRS),
    "pandas.jsonl": lines(pair | {"text": float("nan")} for pair in PAIRS),
    "array.json.gz": gzip.compress(json.dumps(PAIRS).encode()),
    "array.json.zst": pa.compress(json.dumps(PAIRS).encode(), "zstd", asbytes=True),
    "lines.jsonl.zst": b"".join(pa.compress(lines([pair]).encode(), "zstd", asbytes=True) for pair in PAIRS),
    "lines.txt": lines(PAIRS),
    "array.txt": json.dumps(PAIRS, indent=2),
    "commas.txt": table(PAIRS),
    "unicode.txt": table(PAIRS, "\t").encode("utf-16"),
    "commas.csv": table(PAIRS),
    "semicolons.csv": table(PAIRS, ";").encode("utf-8-sig"),
    "hint.csv": "sep=|\r\n" + table(PAIRS, "|"),
    "tabs.tsv": table(PAIRS, "\t").encode("utf-16"),
    "commas.tsv.gz": gzip.compress(table(PAIRS).encode()),
    "title.csv": 'Export, "May",\n\n' + table(PAIRS, header=["Prompt ", "RESPONSE"]) + ",\r\n\r\n",
    "index.csv": table([{"": index, **pair} for index, pair in enumerate(PAIRS)]),
    "joined.csv": b"".join(table([pair]).encode("utf-8-sig") for pair in PAIRS),
    "groups.parquet": parquet([pair | {"blob": b"\xff"} for pair in PAIRS], row_group_size=1),
}


@pytest.mark.parametrize("name", SAVED)
def test_one_data_set_gives_the_same_tokens_however_it_was_saved(load, name):
    assert documents(load(as_bytes(SAVED[name]), TOKENIZER, name)) == documents(load(PAIRS, TOKENIZER))


@pytest.mark.parametrize("name", SAVED)
def test_records_and_their_lines_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch, name):
    (tmp_path / name).write_bytes(as_bytes(SAVED[name]))
    whole = read(tmp_path / name)
    for size in range(4, 12):
        monkeypatch.setattr(files, "_BLOCK", size)
        assert read(tmp_path / name) == whole


@pytest.mark.parametrize(("name", "save"), [("data.csv", table), ("data.parquet", parquet)])
def test_chats_with_calls_keep_their_tokens_in_columns(load, name, save):
    tokenizer = tiny_tokenizer(CHANNELS)
    calls = [[{"name": "f", "arguments": arguments}] for arguments in ({"x": 1}, {"y": ["z"]})]
    records = [
        chat({"role": "user", "content": "a", "tool_calls": None}, {"role": "assistant", "tool_calls": call})
        for call in calls
    ]
    assert documents(load(as_bytes(save(records)), tokenizer, name)) == documents(load(records, tokenizer))


def test_a_column_of_json_is_read_as_its_values(tmp_path):
    (tmp_path / "a.parquet").write_bytes(parquet(pa.table({"text": pa.array(['"a\\n"'], pa.json_())})))
    assert [record.text for record in read(tmp_path / "a.parquet")] == ["a\n"]


def test_a_parquet_column_that_is_not_decoded_tells_filled_cells_from_empty_ones(tmp_path):
    others = {
        "images": [[{"bytes": b"\xff"}], [], None],
        "image": [{"bytes": b"\xff"}, None, None],
        "source": ["web", "", None],
        "score": [0.0, float("nan"), None],
        "kind": pa.array(["a", None, None]).dictionary_encode(),
        "tags": pa.array([[("a", 1)], None, None], pa.map_(pa.string(), pa.int8())),
    }
    (tmp_path / "a.parquet").write_bytes(parquet(pa.table({"text": ["a"] * 3, "answer": ["b", "", None], **others})))
    (source,) = find_sources([str(tmp_path / "a.parquet")], Notes())
    assert [fields for _, fields in read_arrow(source, lambda name: name not in others)] == [
        {"text": "a", "answer": answer} | dict.fromkeys(others, other)
        for answer, other in [("b", UNDECODED), ("", None), (None, None)]
    ]


def test_flags_name_columns_and_a_single_column_keeps_its_commas(tmp_path):
    (tmp_path / "a.csv").write_text('Notes\nBody\na, b\n"c\nd"\n')
    found = [(record.place.line, record.text) for record in read(tmp_path / "a.csv", text_field="body")]
    assert found == [(3, "a, b"), (4, "c\nd")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'prompt,response\n"a\nb",c\nd,e,f\n', "line 4: the header has 2 cells and this row has 3"),
        ("a.csv", "prompt,response,\na,b, c\n", "line 2: the header has 2 cells and this row has 3"),
        ("a.csv", "prompt,response\na\nb,c\n", "line 2: the header has 2 cells and this row has 1"),
        ("a.csv", 'prompt,response\na,"b\nc,d\n', "line 2: the quotes of this row do not pair up"),
        ("a.csv", "prompt,response,prompt\na,b,c\n", 'line 1: the column "prompt" appears twice'),
        (
            "a.csv",
            "kind;body\nimage;a\ntext;b\ncode;c\n",
            'line 1: no header names the columns to train on: this row has "kind", "body"',
        ),
        ("a.csv", "messages\n[{'role': 'user'}]\n", "line 2: `messages` is"),
        (
            "a.json",
            '[\n{"text": "a"},\n{"text":\n"b" "c"}]',
            "line 3: this is not valid JSON (Expecting ',' delimiter at line 4, column 5)",
        ),
        (
            "a.parquet",
            parquet([{"text": "a", "id": 1}, {"text": None, "input_ids": None}, {"text": "b"}])[:-9],
            "no whole Parquet file",
        ),
        ("a.parquet", parquet([PAIRS[0], {"response": "a"}]), "row 2: the record has"),
        ("a.parquet", parquet([{"text": b"a"}]), "row 1: `text` is of the type bytes"),
        ("a.parquet", parquet([{"body": "a"}]), 'row 1: the record has the field "body"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_what_is_ambiguous_is_refused_with_its_place_and_cause(refusal, name, content, message):
    found = refusal(as_bytes(content), TOKENIZER, name)
    assert found.startswith(name)
    assert message in found


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.json", '[\n{"text": "', "a"), ("a.csv", "text\n", "a"), ("a.csv", 'text\n"', "a" * 63 + "\n")],
)
def test_an_endless_record_is_refused_once_it_passes_the_limit(tmp_path, name, start, filler):
    # A reader that went on would come to the NUL byte, and name that.
    (tmp_path / name).write_text(start + filler * ((2 * MAX_RECORD + 2**21) // len(filler)) + "\0")
    with pytest.raises(UserError, match="line 2: the record is longer than the limit of 16,777,216"):
        read(tmp_path / name)


def test_a_parquet_row_past_the_limit_is_refused(refusal):
    content = parquet([{"text": "a"}, {"text": "a" * (MAX_RECORD + 1)}])
    assert "row 2: the record is longer than the limit" in refusal(content, TOKENIZER, "a.parquet")


def test_the_limit_on_depth_is_exact(tmp_path):
    def nested(depth):
        (tmp_path / "a.json").write_text('{"text": "[[", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")
        return read(tmp_path / "a.json")

    assert len(nested(MAX_DEPTH)) == 1
    with pytest.raises(UserError, match="nested too deeply: the limit is 64"):
        nested(MAX_DEPTH + 1)


@pytest.mark.parametrize(
    ("name", "save"), [("a.json", json.dumps), ("a.tsv", table), ("a.csv", table), ("a.txt", table)]
)
def test_a_file_is_never_held_whole(tmp_path, name, save):
    size = (tmp_path / name).write_text(save([{"text": "word " * 2000}] * 2000))
    tracemalloc.start()
    try:
        characters = sum(
            len(r.text) for r in read_records(find_sources([str(tmp_path / name)], Notes())[0], Options(), 300, Notes())
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert characters >= 20_000_000
    assert peak < size / 3


def damaged(content, generator):
    content = bytearray(content)
    for _ in range(generator.randint(1, 3)):
        at = generator.randrange(len(content) + 1)
        inserts = [
            b"",
            generator.randbytes(1),
            *(bytes([byte]) for byte in b'",;\t\n\r\\[]{}\0'),
            content[at // 2 : at],
        ]
        content[at : at + generator.choice([0, 1, 1, 7, len(content)])] = generator.choice(inserts)
    return bytes(content)


def records_or_message(path):
    try:
        return read(path)
    except UserError as error:
        assert str(error).startswith(str(path))
        assert "\n" not in str(error)
        return []


@pytest.mark.parametrize("name", SAVED)
def test_a_damaged_file_gives_records_or_a_message(tmp_path, name):
    generator, refused = random.Random(name), 0
    for _ in range(150):
        (tmp_path / name).write_bytes(damaged(as_bytes(SAVED[name]), generator))
        refused += not records_or_message(tmp_path / name)
    assert refused


def test_any_value_in_any_field_gives_records_or_a_message(tmp_path):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    answer = {"role": "assistant", "content": [{"type": "text", "text": "b"}], "tool_calls": [call], "weight": 1}
    samples = [
        chat("a", answer | {"thinking": "r"}, tools=[{"name": "f"}], system="s"),
        {"conversations": [{"from": "function_call", "value": '{"name": "f"}'}]},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "text": "ac"},
        {"prompt": [answer], "completion": [answer]},
        {"input_ids": [1], "labels": [1], "attention_mask": [1]},
    ]

    def swapped(value):
        yield from (None, True, 0, 1.5, "", "a", "[]", "7", "\ud800", [], [[]], [None], {}, {"a": {}})
        if isinstance(value, dict):
            yield from (value | {key: other} for key in value for other in swapped(value[key]))
        if isinstance(value, list):
            yield from ([*value[:i], other, *value[i + 1 :]] for i in range(len(value)) for other in swapped(value[i]))

    outcomes = set()
    for record in (record for sample in samples for record in swapped(sample)):
        (tmp_path / "a.jsonl").write_text(json.dumps(record))
        outcomes.add(len(records_or_message(tmp_path / "a.jsonl")))
    assert outcomes == {0, 1}


@pytest.mark.parametrize("name", ["array.json", "array.json.gz", "array.json.zst", "groups.parquet"])
def test_a_file_that_marks_its_end_is_refused_wherever_it_is_cut(tmp_path, name):
    content = as_bytes(SAVED[name])
    for end in range(0, len(content), 1 + len(content) // 200):
        (tmp_path / name).write_bytes(content[:end])
        assert not records_or_message(tmp_path / name)
