"""Streams the objects of a JSON file: one on each line, several lines each, or in an array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from headrace.data.read.files import MAX_DEPTH, MAX_RECORD, Parsed, Place, Refusal, describe, read_blocks

# Files that were joined end to end keep their byte order marks. Commas between records carry no meaning.
_FILLER = re.compile(r"[\s,\ufeff]*")
# An error this close to the end of the buffer may only be a word, a number or an escape that is cut in two.
_LONGEST_WORD = 16


class Spelled(float):
    """A number that remembers how the file wrote it, such as 4.50."""

    spelling: str


def _spelled(text: str) -> Spelled:
    number = Spelled(text)
    number.spelling = text
    return number


class _RepeatedKey(Exception):
    pass


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise _RepeatedKey(key)
            seen.add(key)
    return fields


# Python writes a missing value as NaN.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats,
    parse_float=_spelled,
    parse_constant=lambda word: None if word == "NaN" else float(word),
)


def read_json(file: str) -> Iterator[Parsed]:
    """Yields the objects. Broken JSON is one record's refusal only in JSON Lines: elsewhere its end is unknown."""
    text = _Buffer(file)
    array: Place | None = None
    broken: Refusal | None = None
    by_line = True
    last_line = 0  # Where the last value ended.
    while character := text.peek():
        place = Place(file, text.line)
        if character == ("]" if array else "["):
            array = None if array else place
            text.advance(text.start + 1)
            continue
        try:
            value = text.value(place)
        except Refusal as refusal:
            opens_file = array == place and not last_line
            if not by_line or opens_file or place.line == last_line or text.opens_block():
                raise
            array = None if array == place else array
            broken = refusal
            yield place, refusal
            text.skip_line()
            continue
        by_line = by_line and text.line == place.line
        if broken and not by_line:
            raise broken
        last_line = text.line
        if not array and text.peek() not in "{[" and text.line == place.line:
            yield place, place.error("this is not valid JSON (the line goes on after its value). Correct or remove it.")
            text.skip_line()
        elif isinstance(value, dict):
            yield place, value
        else:
            cause = f"the record is {describe(value)}, not an object"
            yield place, place.error(f'{cause}. Write it like {{"text": "..."}}.')
    if array:
        raise array.error("the array that opens here is never closed, as in a file that was cut short. Fetch it again.")


def parse_embedded(place: Place, name: str, text: str) -> Any:
    """The value of JSON that is stored as a string, as a table's cell must store a list."""
    try:
        value, end = _decode(place, text.strip(), 0)
        if end < len(text.strip()):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        raise place.error(
            f"`{name}` is {describe(text)}, which is not valid JSON ({error.msg.removesuffix(' at')} at character "
            f"{error.pos + 1}). Write it as JSON, with double quotes."
        ) from error
    return value


def _decode(place: Place, text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except _RepeatedKey as key:
        raise place.error(f"the field {describe(key.args[0])} appears twice in one object. Remove one.") from None
    except RecursionError:
        raise place.too_deep() from None
    except ValueError as error:
        raise place.error("a number has too many digits to read. Put it in quotes, or remove it.") from error
    if end - start > MAX_RECORD:
        raise place.too_large()
    if text.count("{", start, end) + text.count("[", start, end) > MAX_DEPTH:
        _check_depth(place, value)
    return value, end


def _check_depth(place: Place, value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise place.too_deep()


class _Buffer:
    """The part of a file that is being read. What lies before `start` is done with, and `line` is that of `start`."""

    def __init__(self, file: str) -> None:
        self._blocks = read_blocks(file)
        self._text = ""
        self.start = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that matters, or nothing at the end of the file."""
        while True:
            filler = _FILLER.match(self._text, self.start)
            assert filler is not None
            self.advance(filler.end())
            if self.start < len(self._text) or not self._extend():
                return self._text[self.start : self.start + 1]

    def advance(self, to: int) -> None:
        self.line += self._text.count("\n", self.start, to)
        self.start = to

    def opens_block(self) -> bool:
        """True if an indented object starts here."""
        return self._text.startswith("{\n", self.start)

    def skip_line(self) -> None:
        while (end := self._text.find("\n", self.start)) < 0:
            self.start = len(self._text)
            if not self._extend():
                return
        self.start = end

    def value(self, place: Place) -> Any:
        while True:
            try:
                value, end = _decode(place, self._text, self.start)
            except json.JSONDecodeError as error:
                if error.msg.startswith("Unterminated") or error.pos + _LONGEST_WORD >= len(self._text):
                    if len(self._text) - self.start > MAX_RECORD:
                        raise place.too_large() from None
                    if self._extend():
                        continue
                raise place.error(f"this is not valid JSON ({self._cause(error)}). Correct or remove it.") from error
            self.advance(end)
            return value

    def _cause(self, error: json.JSONDecodeError) -> str:
        if self._text[error.pos : error.pos + 1] == "\n":
            cause = "the line ends inside a string"
        else:
            cause = error.msg.removesuffix(" at")
        lines = self._text.count("\n", self.start, error.pos)
        if lines:
            return f"{cause} at line {self.line + lines}, column {error.colno}"
        return f"{cause} at character {error.pos - self.start + 1} of the record"

    def _extend(self) -> bool:
        """At least doubles what is left, so that a long record is parsed only a few times."""
        parts = [self._text[self.start :]]
        wanted = len(parts[0])
        for block in self._blocks:
            parts.append(block)
            wanted -= len(block)
            if wanted < 0:
                break
        if len(parts) > 1:
            self._text = "".join(parts)
            self.start = 0
        return len(parts) > 1
