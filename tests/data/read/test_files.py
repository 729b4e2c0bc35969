"""Files give the same tokens however they were saved, and a bad one is refused by name and line."""

import codecs
import datetime
import gzip
import json

import pytest

from headrace.data.schemas import records
from headrace.data.tokenize.encoder import Encoder
from tests.data.tiny import documents, marked, read, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
GOOD = b'{"text": "a"}\n'
SAVED = {
    "utf-8 with bom": lambda text: text.encode("utf-8-sig"),
    "two boms": lambda text: codecs.BOM_UTF8 + text.encode("utf-8-sig"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without bom": lambda text: text.encode("utf-16-le"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("name", ["data.jsonl", "DATA.TXT"])
def test_encoding_and_line_ends_do_not_change_the_tokens(load, save, name):
    text = '{"text": "é 🌊"}\n{"text": "b"}\n' if name == "data.jsonl" else "é 🌊\nb\n"
    assert documents(load(save(text), TOKENIZER, name)) == documents(load(text.encode(), TOKENIZER, name))


def test_blank_lines_and_the_marks_of_joined_files_are_passed_over(load):
    rows = load(b"\n" + GOOD + b" \t\n\n" + codecs.BOM_UTF8 + GOOD.strip(), TOKENIZER)
    assert marked(rows, TOKENIZER) == ["<s>«a</s>»"] * 2


def test_a_unicode_line_separator_in_a_string_is_no_line_break(load):
    ((tokens, _),) = documents(load('{"text": "a\u2028b\x85c"}\n'.encode(), TOKENIZER))
    assert TOKENIZER.decode(tokens) == "<s>a\u2028b\x85c</s>"


def test_a_text_file_is_one_document(load):
    assert marked(load(b"a\n\nb\n", TOKENIZER, "data.txt"), TOKENIZER) == ["<s>«a\n\nb</s>»"]


BAD_LINES = {
    "broken": (b'{"text": "a}', "not valid JSON (the line ends inside a string at character 13"),
    "list": (b'[["a"]]', "is a list, not an object"),
    "unclosed array": (b'[{"text": "a"},', "never closed"),
    "repeated key": (b'{"text": "a", "text": "b"}', '"text" appears twice'),
    "latin-1": (b'{"text": "caf\xe9"}', "not valid UTF-8"),
    "utf-16 within utf-8": ('{"text": "a"}'.encode("utf-16-le"), "NUL byte"),
    "nested": (b'{"text": ' + b"[" * 200_000, "nested too deeply"),
    "long number": (b'{"input_ids": [' + b"9" * 5000 + b"]}", "too many digits"),
}


@pytest.mark.parametrize(("line", "cause"), BAD_LINES.values(), ids=BAD_LINES)
def test_a_bad_line_is_refused_by_its_number(refusal, line, cause):
    message = refusal(GOOD + b"\r\n" + line + b"\n" + GOOD, TOKENIZER)
    assert message.startswith("data.jsonl, line 3: ")
    assert cause in message


@pytest.mark.parametrize("content", [codecs.BOM_UTF8 + b"a\n\xff", "a\nb".encode("utf-16")[:-1]])
def test_undecodable_text_after_a_bom_is_refused_by_its_line(refusal, content):
    assert refusal(content, TOKENIZER, "data.txt").startswith("data.txt, line 2: the bytes are not valid UTF-")


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
@pytest.mark.parametrize("content", [b"", codecs.BOM_UTF8 + b" \n\n"])
def test_an_empty_file_is_refused(refusal, name, content):
    assert refusal(content, name=name).startswith(f"{name} is empty")


@pytest.mark.parametrize("end", [b"", b"\n", b"\r\n \r\n\r\n"])
def test_blank_lines_at_the_end_of_a_text_file_do_not_count(load, end):
    assert marked(load(b"a" + end, TOKENIZER, "data.txt"), TOKENIZER) == ["<s>«a</s>»"]


@pytest.mark.parametrize("name", ["data.txt", "data.jsonl"])
def test_a_long_text_is_tokenised_in_pieces_as_if_it_were_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "_PIECE", 16)
    text = "say yes you " * 9 + "水" * 40
    (tmp_path / name).write_text(text if name == "data.txt" else json.dumps({"text": text}), "utf-8")
    pieces = read(tmp_path / name)
    encoded = Encoder(TOKENIZER, 300, datetime.date.min).texts(pieces)
    assert max(len(piece.text) for piece in pieces) <= 16
    assert [token for piece in encoded for token in piece.example.input_ids] == TOKENIZER.encode(text + "</s>")


def test_damaged_gzip_is_refused(refusal):
    assert "the gzip data is damaged" in refusal(gzip.compress(GOOD)[:-4], TOKENIZER, "data.jsonl.gz")


def test_control_characters_in_a_name_or_a_key_are_spelled_out(refusal):
    message = refusal([{"\x1b[2J": 1}], TOKENIZER, "é\x1b]0;x\x07\n\u202e.jsonl", text_field="\x9b")
    assert message.isprintable()
    assert message.startswith(r"é\x1b]0;x\x07\n\u202e.jsonl, line 1: --text-field names `\x9b`")
