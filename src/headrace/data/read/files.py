"""Streams a file's text however it was saved, and says where in a file something is."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from headrace.data.read.compression import open_unpacked
from headrace.errors import UserError, one_line

MAX_RECORD = 2**24  # Characters. It bounds what a reader holds.
MAX_DEPTH = 64
_BLOCK = 2**18
UNDECODED = "(not decoded)"  # Stands for what a column holds that is only named.
# Bytes that are no text become a character that no decoder gives, so that their line can be named.
_INVALID = "\udcff"
codecs.register_error("headrace.mark", lambda error: (_INVALID, error.end))  # type: ignore[attr-defined]


class Refusal(UserError):
    """An error in one record, which --skip-invalid leaves out. Its first sentence is the cause."""


@dataclass(frozen=True)
class Place:
    """The location of a record. A whole file has no line, and a file without lines counts rows."""

    file: str
    line: int | None = None
    unit: str = "line"
    source: int = 0  # Which entry of --data or --eval-data led to the file.

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}, {self.unit} {self.line}"

    def error(self, message: str) -> Refusal:
        return Refusal(f"{self}: {message}")

    def fault(self, message: str) -> UserError:
        """An error of the file, the options or the tokenizer that shows at this record. It is never skipped."""
        return UserError(f"{self}: {message}")

    def too_large(self) -> Refusal:
        return self.error(
            f"the record is longer than the limit of {MAX_RECORD:,} characters. "
            "Look for a quote or bracket that is not closed, or split it into several records."
        )

    def too_deep(self) -> Refusal:
        return self.error(f"the record is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten or remove it.")


Parsed = tuple[Place, dict[str, Any] | Refusal]  # A record's fields, or why the reader had to step over it.


def describe(value: Any) -> str:
    """A value in a few words, for messages."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return "a list" if value else "an empty list"
    if not isinstance(value, str | int | float | None):
        return f"of the type {type(value).__name__}"
    spelling = json.dumps(value)
    return spelling if len(spelling) <= 40 else spelling[:37] + "..."


def unreadable(file: str, error: OSError) -> UserError:
    cause = error.strerror or one_line(error)
    return UserError(f"Cannot read the data file {file}: {cause}. Check the path and its permissions.")


def read_blocks(file: str) -> Iterator[str]:
    """The text without its byte order mark, with CRLF and CR as LF."""
    try:
        with open_unpacked(file) as stream:
            text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="headrace.mark")
            encoding = text.encoding.upper().removesuffix("-SIG")
            line = 1
            causes = {_INVALID: f"the bytes are not valid {encoding}", "\0": "there is a NUL byte, as in binary data"}
            block = text.read(_BLOCK).lstrip("\ufeff")  # Saving a file again may have added a second mark.
            while block:
                for character, cause in causes.items():
                    if character in block:
                        line += block.count("\n", 0, block.index(character))
                        raise Place(file, line).fault(f"{cause}. Save the file as UTF-8 text.")
                yield block
                line = line + block.count("\n")
                block = text.read(_BLOCK)
    except OSError as error:
        raise unreadable(file, error) from error


def read_lines(file: str) -> Iterator[str]:
    """Yields each line with its LF. Unlike `str.splitlines`, U+2028 ends none."""
    rest = ""
    number = 1
    for block in read_blocks(file):
        *lines, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in lines)
        number += len(lines)
        if len(rest) > MAX_RECORD:
            raise Place(file, number).too_large()
    if rest:
        yield rest


def fold(name: str) -> str:
    return name.strip().lower()
