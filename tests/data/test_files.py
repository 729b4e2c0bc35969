"""Files give the same tokens however they were saved, and a bad one is refused by name and line."""

import codecs

import pytest

from headrace.config import Options
from headrace.data import load_rows
from headrace.errors import UserError
from tests.data.tiny import documents, marked, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
GOOD = b'{"text": "a"}\n'
SAVED = {
    "utf-8 with bom": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("name", ["data.jsonl", "DATA.TXT"])
def test_encoding_and_line_ends_do_not_change_the_tokens(load, save, name):
    text = '{"text": "é 🌊"}\n{"text": "b"}\n'
    assert documents(load(save(text), TOKENIZER, name)) == documents(load(text.encode(), TOKENIZER, name))


def test_blank_lines_and_the_marks_of_joined_files_are_passed_over(load):
    rows = load(b"\n" + GOOD + b" \t\n\n" + codecs.BOM_UTF8 + GOOD.strip(), TOKENIZER)
    assert marked(rows, TOKENIZER) == ["<s>«a</s>»"] * 2


def test_a_unicode_line_separator_in_a_string_is_no_line_break(load):
    ((tokens, _),) = documents(load('{"text": "a\u2028b\x85c"}\n'.encode(), TOKENIZER))
    assert TOKENIZER.decode(tokens) == "<s>a\u2028b\x85c</s>"


def test_a_text_file_is_one_document(load):
    assert marked(load(b"a\n\nb\n", TOKENIZER, "data.txt"), TOKENIZER) == ["<s>«a\n\nb\n</s>»"]


BAD_LINES = {
    "broken": (b'{"text": "a}', "not valid JSON (Unterminated string starting at column 10)"),
    "list": (b'[{"text": "a"}]', "holds a list, not an object"),
    "repeated key": (b'{"text": "a", "text": "b"}', '"text" appears twice'),
    "latin-1": (b'{"text": "caf\xe9"}', "not valid UTF-8"),
    "utf-16 without bom": ('{"text": "a"}'.encode("utf-16-le"), "NUL byte"),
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


@pytest.mark.parametrize("name", ["data.parquet", "data.csv", "data.json", "data.jsonl.gz", "data"])
def test_other_kinds_of_file_are_refused_with_those_that_are_read(refusal, name):
    message = refusal(GOOD, name=name)
    assert all(word in message for word in (name, ".txt", ".jsonl", "`messages`"))


@pytest.mark.parametrize(("name", "cause"), [("missing.jsonl", "No such file"), (".", "is a folder")])
def test_a_wrong_path_is_refused_before_any_file_is_read(tmp_path, name, cause):
    (tmp_path / "first.jsonl").write_bytes(GOOD)
    with pytest.raises(UserError, match=cause):
        load_rows([str(tmp_path / "first.jsonl"), str(tmp_path / name)], Options(), 300, pytest.fail)
