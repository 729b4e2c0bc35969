"""Reads data files, however they were saved, as text or as JSON objects that know their file and line."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.errors import UserError

# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ONE_PER_LINE = "Write one whole JSON object on each line."


@dataclass(frozen=True)
class Place:
    """Where an example comes from. A whole file has no line."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}, line {self.line}"

    def error(self, message: str) -> UserError:
        return UserError(f"{self}: {message}")


def is_text_file(file: str) -> bool:
    return Path(file).suffix.lower() == ".txt"


def check_file(file: str) -> None:
    """Refuses a file that will not be read, so that no time goes into the files before it."""
    path = Path(file)
    try:
        if path.is_dir():
            raise UserError(f"{file} is a folder. Name the .txt or .jsonl files in it, such as {path / '*.jsonl'}.")
        path.open("rb").close()
    except OSError as error:
        raise unreadable(file, error) from error
    if not is_text_file(file) and path.suffix.lower() != ".jsonl":
        raise UserError(
            f"{file} is not a kind of file that headrace reads. Convert it to .txt (one document of plain text) or "
            ".jsonl (on each line an object with `text`, `messages`, `prompt` and `response`, or `input_ids`)."
        )


def read_text(file: str) -> str:
    text = "".join(line for _, line in _lines(file))
    if not text.strip():
        raise _empty(file)
    return text


def read_objects(file: str) -> Iterator[tuple[Place, dict[str, Any]]]:
    empty = True
    for place, line in _lines(file):
        line = line.lstrip("\ufeff")  # Files that were joined end to end keep their byte order marks.
        if line.strip():
            empty = False
            yield place, _parse(place, line.rstrip())
    if empty:
        raise _empty(file)


def describe(value: Any) -> str:
    """A JSON value in a few words, for messages."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return "a list" if value else "an empty list"
    spelling = json.dumps(value)
    return spelling if len(spelling) <= 40 else spelling[:37] + "..."


def _lines(file: str) -> Iterator[tuple[Place, str]]:
    """Lines end at LF, CRLF or CR, each read as LF. Unlike `str.splitlines`, U+2028 ends none."""
    try:
        with open(file, "rb") as raw:
            head = raw.read(4)
        encoding = next((name for mark, name in _ENCODINGS.items() if head.startswith(mark)), "utf-8-sig")
        with open(file, encoding=encoding) as text:
            for number, line in enumerate(text, start=1):
                place = Place(file, number)
                if "\0" in line:
                    raise place.error("there is a NUL byte, as in binary or UTF-16 data. Save the file as UTF-8 text.")
                yield place, line
    except OSError as error:
        raise unreadable(file, error) from error
    except UnicodeDecodeError as error:
        place = Place(file, _undecodable_line(file, encoding))
        raise place.error(f"the bytes are not valid {error.encoding.upper()}. Save the file as UTF-8 text.") from error


def _undecodable_line(file: str, encoding: str) -> int | None:
    # A text file decodes ahead in blocks, so its error does not tell the line.
    try:
        Path(file).read_bytes().decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        return before.replace("\r\n", "\n").replace("\r", "\n").count("\n") + 1
    return None


def _parse(place: Place, line: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields:
                raise place.error(f"the field {describe(key)} appears twice in one object. Remove one.")
            fields[key] = value
        return fields

    try:
        value = json.loads(line, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise place.error(f"this is not valid JSON ({cause} at column {error.colno}). {_ONE_PER_LINE}") from error
    except RecursionError:
        raise place.error("the JSON is nested too deeply to read. Flatten or remove this record.") from None
    except ValueError as error:
        raise place.error("a number has too many digits to read. Put it in quotes, or remove it.") from error
    if not isinstance(value, dict):
        raise place.error(f"the line holds {describe(value)}, not an object. {_ONE_PER_LINE}")
    return value


def unreadable(file: str, error: OSError) -> UserError:
    return UserError(f"Cannot read the data file {file}: {error.strerror}. Check the path and its permissions.")


def _empty(file: str) -> UserError:
    return UserError(f"{file} is empty. Put data in it, or leave it out.")
