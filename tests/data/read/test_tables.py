"""A table is read as its author sees it, and so is a `.txt` file, whatever it holds."""

import csv
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.config import Options
from headrace.data.read.notes import Notes
from headrace.data.read.sources import find_sources
from headrace.data.schemas.kinds import Text
from headrace.data.schemas.records import read_records
from headrace.errors import UserError


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The texts and pairs in a file, and the notes on it."""
    monkeypatch.chdir(tmp_path)

    def run(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        notes = Notes()
        records = read_records(find_sources([name], notes)[0], Options(**options), 300, notes)
        found = [record.text if isinstance(record, Text) else (record.prompt, record.response) for record in records]
        return found, " ".join(notes.sentences())

    return run


def plain(pairs):
    return "".join("\t".join(pair) + "\n" for pair in [("prompt", "response"), *pairs])


def numbered(answers):
    return [(f"p{index}", answer) for index, answer in enumerate(answers)]


@pytest.mark.parametrize("name", ["a.tsv", "a.csv", "a.txt"])
@pytest.mark.parametrize(
    "answers",
    [
        ['"Twas night', "dark", 'a nail of 2"', '"Go," she said.'],
        ['"Stop" and "go"'],
        ['"Never closed', "next"],
        ['"Hello."', "bye"],
        ['"Hello, you."', "bye, you"],
        ['"Hello, you."', 'say "bye"'],
    ],
)
def test_a_plain_tsv_keeps_its_quotation_marks(read, name, answers):
    pairs, note = read(name, plain(numbered(answers)))
    assert pairs == numbered(answers)
    assert f"Read the quotation marks in 1 tab-separated file as text (first: {name}, line 2)." in note


def test_a_plain_tsv_of_one_column_keeps_its_quotation_marks(read):
    assert read("a.tsv", 'text\n"Go," she said.\nb\n')[0] == ['"Go," she said.', "b"]


def test_a_tsv_that_reads_both_ways_is_refused_and_both_remedies_work(read):
    pairs = numbered(['"Twas night', "dark", 'a nail of 2"'])
    with pytest.raises(UserError, match="line 2: the quoting is unclear"):
        read("a.tsv", plain(pairs))
    assert read("a.tsv", plain(pairs).replace('"Twas night', '"""Twas night"'))[0] == pairs
    quoted = plain(pairs).replace("prompt\tresponse", '"prompt"\t"response"')
    assert read("a.tsv", quoted)[0] == [("p0", "Twas night\np1\tdark\np2\ta nail of 2")]


@pytest.mark.parametrize(
    ("rows", "pairs"),
    [
        ('a\t"b, c"\nd\te\n', [("a", "b, c"), ("d", "e")]),
        ('"a"\t"b"\n', [("a", "b")]),
        ('a\t"if b:\n\tc"\n', [("a", "if b:\n\tc")]),
    ],
    ids=["spreadsheet", "every cell", "indented code"],
)
def test_a_quoted_tsv_loses_its_quoting(read, rows, pairs):
    assert read("a.tsv", plain([]) + rows) == (pairs, "")


@pytest.mark.parametrize("rows", ['a\t"b ""c"""\nd\t"cut sho', 'a\t"b \\"c\\""\n'], ids=["cut", "backslashes"])
def test_a_quoted_tsv_that_does_not_parse_is_not_taken_for_a_plain_one(read, rows):
    with pytest.raises(UserError, match="the quotes of this row do not pair up"):
        read("a.tsv", plain([]) + rows)


def test_whatever_a_csv_writer_writes_is_read_back(read):
    generator, refused = random.Random(0), 0
    for _ in range(400):
        cells = ["".join(generator.choices('a"",;\t\n ', k=generator.randrange(4))) for _ in range(6)]
        pairs = [(f"{first}p", f"{second}r{first}") for first, second in zip(cells[:3], cells[3:], strict=True)]
        out, quoting = io.StringIO(), generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(out, delimiter=generator.choice("\t\t,"), quoting=quoting)
        writer.writerows([("prompt", "response"), *pairs])
        try:
            assert read("a.tsv", out.getvalue()) == (pairs, "")
        except UserError as error:
            assert "the quoting is unclear" in str(error)
            refused += 1
    assert refused <= 1


@pytest.mark.parametrize(
    "second",
    ["PROMPT,Response\nc,d", '\ufeff"Prompt","Response"\nc,d', "response,prompt\nd,c", ",Response,prompt\n0,d,c"],
)
def test_each_of_joined_tables_is_read_by_its_own_header(read, second):
    pairs, note = read("a.csv", f"prompt,response\na,b\n{second}\n")
    assert pairs == [("a", "b"), ("c", "d")]
    assert note == "Skipped 1 repeated header (first: a.csv, line 3)."


@pytest.mark.parametrize("content", ["text\na\nText\nb\n", "id,text\n1,a\nkey,text\n1,b\n"])
def test_joined_tables_of_texts_lose_their_second_header(read, content):
    assert read("a.csv", content) == (["a", "b"], "Skipped 1 repeated header (first: a.csv, line 3).")


@pytest.mark.parametrize(
    "content",
    [
        "prompt,response\na,b\nquestion,answer\nc,d\n",
        "id,prompt,response\n1,a,b\nprompt,response,origin\nc,d,e\n",
        "id,text\n1,a\ntext,origin\nc,d\n",
        "id,text\n1,a\nprompt,response\nc,d\n",
        "Text\nExported in May\nprompt,response\nc,d\n",
        "Text\nExported in May\nid,text\n1,d\n",
    ],
)
def test_a_joined_table_with_other_columns_is_refused(read, content):
    with pytest.raises(UserError, match="line 3: this row is the header of another table"):
        read("a.csv", content)


@pytest.mark.parametrize(
    ("content", "records"),
    [
        ("kind,text\ntext,a\n7,text\n", ["a", "text"]),
        ("kind,text\nimage,a b\ntext,c d\ntext,Yes\n", ["a b", "c d", "Yes"]),
        ("prompt,response\na,b\nformat,text\n", [("a", "b"), ("format", "text")]),
        ("id,prompt,response\n1,question,answer\n", [("question", "answer")]),
        ("text\nimages, text, and sound\ntext, mostly\ntext,\n", ["images, text, and sound", "text, mostly", "text,"]),
    ],
)
def test_known_words_in_cells_are_data(read, content, records):
    assert read("a.csv", content) == (records, "")


@pytest.mark.parametrize("title", ["Text", "Messages,", '"conversation"\n', "TEXT;;\n;;"])
@pytest.mark.parametrize(
    ("table", "record"), [("prompt,response,score (1-5)\na,b,1", ("a", "b")), ("id;text\n1;a", "a")]
)
def test_a_known_word_above_a_header_is_a_title(read, title, table, record):
    assert read("a.csv", f"{title}\n{table}\n") == (
        [record],
        "Skipped 1 one-word title that a header follows (first: a.csv, line 1).",
    )


def test_a_known_word_above_a_header_without_a_form_is_no_column(read):
    with pytest.raises(UserError, match="line 2: no header names the columns"):
        read("a.csv", "Text\ninput,target\na,b\n")


def test_a_table_may_have_very_many_columns(read):
    """Comparing each of these names with each other would take over a minute."""
    names = ",".join(f"c{index}" for index in range(100_000))
    assert read("a.csv", f"text,{names}\na{',' * 100_000}\n")[0] == ["a"]
    with pytest.raises(UserError, match='the column "c7" appears twice'):
        read("a.csv", f"text,{names},c7\n")


PAIR = json.dumps({"prompt": "a", "response": "b"})


@pytest.mark.parametrize(
    "content",
    [
        PAIR,
        f"\n{PAIR}\n\n",
        f"[{PAIR}]",
        json.dumps(json.loads(PAIR), indent=1),
        json.dumps({"prompt": "a", "response": "b", "id": "x" * 300_000}),
        "prompt,response\na,b\n",
        "My export\n\nid|Question|Answer\n1|a|b\n",
    ],
    ids=range(7),
)
def test_records_that_were_saved_as_txt_are_read_as_records(read, content):
    pairs, note = read("a.txt", content)
    assert pairs == [("a", "b")]
    assert note.startswith("Read 1 file named .txt as ")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", f"{PAIR}\n{PAIR[:-3]}\n", "line 2: this is not valid JSON"),
        ("a.txt", f"{PAIR[:-3]}\n{PAIR}\n", "line 1: this is not valid JSON"),
        ("a.txt", f"```json\n{PAIR}\n{PAIR}\n```\n", "line 1: this is not valid JSON"),
        ("a.txt", f"Export\n{PAIR}\n{PAIR}\n", "line 1: this is not valid JSON"),
        ("a.txt", f"{json.loads(PAIR)}\n" * 2, "line 1: this is not valid JSON"),
        ("a.txt", "source\ttarget\na b\tc\nd\te\n", "line 1: no header names the columns"),
        ("a.csv.txt", "a b,c\n", "line 1: no header names the columns"),
    ],
)
def test_records_in_a_txt_file_that_cannot_be_read_are_not_taken_for_prose(read, name, content, cause):
    with pytest.raises(UserError, match=f"{cause}.*meant as one document"):
        read(name, content)


@pytest.mark.parametrize(
    "prose",
    [
        "Well, then\nYes, sir\nNo, madam",
        "Images, text, and sound\nRed, green, and blue",
        "Ask a question, answer it, and go on.\nThat is all.",
        "text\nis a word",
        "{Curly} braces open this.\n{So} they do here.",
        "[1] A note.\n[2] Another.",
        f"{PAIR} is how a record looks.\nIt has two fields.",
        f"{PAIR}\n[That] is how a record looks.",
        f"A record looks so:\n{PAIR}\nIt has two fields.",
        "A table looks so:\nprompt,response\na,b\nIt has two columns.",
        "| Question | Answer |\n|---|---|\n| a | b |",
        "HAMLET\tWho is there?\nGUARD\tA friend.\nHAMLET\tGood.",
    ],
)
def test_prose_with_commas_or_braces_stays_one_document(read, prose):
    assert read("a.txt", prose) == ([prose], "")


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.parquet"])
def test_an_empty_cell_for_an_answer_is_left_out_and_counted(read, name):
    parquet = io.BytesIO()
    pq.write_table(pa.table({"prompt": ["p0", "p1", "p2"], "response": ["a", None, "b"]}), parquet)
    pairs, note = read(name, parquet.getvalue() if name == "a.parquet" else plain(numbered(["a", "", "b"])))
    assert pairs == [("p0", "a"), ("p2", "b")]
    assert "Left out 1 " in note


def test_a_parquet_row_with_an_image_is_refused_unless_the_field_is_ignored(read):
    parquet = io.BytesIO()
    pq.write_table(pa.table({"prompt": ["a", "b"], "response": ["c", "d"], "images": [[], [b"\xff"]]}), parquet)
    with pytest.raises(UserError, match=r"row 2: .*`images`"):
        read("a.parquet", parquet.getvalue())
    assert read("a.parquet", parquet.getvalue(), ignore_fields=("images",))[0] == [("a", "c"), ("b", "d")]
