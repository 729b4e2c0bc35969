"""Finds a table's header by the names in it, which also shows the separator."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from headrace.data.read.files import MAX_RECORD, Place, describe, fold, read_lines
from headrace.errors import UserError

ONE_COLUMN = "\x1f"  # With one column, a comma is text whether it is quoted or not.
SEPARATORS = ",\t;|"
_HEADER_WITHIN = 50
_NAME = re.compile(r"([^\s\d].{0,63})?")  # Prose has a space after each comma.


@dataclass(frozen=True)
class Columns:
    """The meaning of column names under the options."""

    has_form: Callable[[list[str]], bool]  # Columns of these names make a record.
    is_read: Callable[[str], bool]

    def known_by_one_word(self, cells: list[str]) -> bool:
        return any(self.has_form([cell]) for cell in cells)

    def are_named_by(self, cells: list[str]) -> bool:
        """True if `cells` are a header even where a line of prose could stand, with `text` between two commas."""
        names = list(map(unquoted, cells))
        if not self.has_form(names):
            return False
        return not self.known_by_one_word(names) or all(map(_NAME.fullmatch, cells))


@dataclass(frozen=True)
class Header:
    place: Place
    cells: list[str]
    separator: str
    quoted: bool
    known_title: Place | None = None  # A line above it that could be the header of one column.

    def fits(self, cells: list[str]) -> bool:
        """True if a row is blank, or as wide as the header. Spreadsheets pad both with empty cells."""
        return is_blank(cells) or len(without_padding(cells)) <= len(without_padding(self.cells)) <= len(cells)


def find_header(file: str, columns: Columns) -> Header | None:
    """The table's header, below any title or notes. None for a file with nothing in it."""
    above: list[tuple[Place, list[str]]] = []
    lines = _first_lines(file, _HEADER_WITHIN)
    for place, line in lines:
        splits = split_all_ways(line)
        for cells, separator in splits:
            names = list(map(unquoted, cells))
            if not columns.has_form(names):
                continue
            width = sum(map(bool, names))
            # One known word is weak evidence: below a row as wide, it may be a cell under an unknown header.
            if columns.known_by_one_word(names) and any(sum(map(bool, row)) >= max(2, width) for _, row in above):
                continue
            below = _header_below(place, names, lines, columns) if width == 1 else None
            return below or _header(place, line, cells, separator)
        above.append((place, splits[0][0]))
    if not above:
        return None
    raise _no_header(*next((row for row in above if sum(map(bool, row[1])) > 1), above[0]))


def _header_below(
    title: Place, words: list[str], lines: Iterator[tuple[Place, str]], columns: Columns
) -> Header | None:
    """A lone word such as `Text` is a title if a header comes next."""
    place, line = next(lines, (title, ""))
    for cells, separator in split_all_ways(line):
        names = list(map(unquoted, cells))
        if columns.are_named_by(cells) and folded_names(names) != folded_names(words):
            return _header(place, line, cells, separator, title)
        if len(folded_names(names)) > 1 and all(map(str.isidentifier, cells)) and any(map(columns.is_read, names)):
            raise _no_header(place, cells)
    return None


def _header(place: Place, line: str, cells: list[str], separator: str, title: Place | None = None) -> Header:
    cells = [re.sub(r'^( *)"(.*)"$', r"\1\2", cell) for cell in cells]
    quoted = any(cell.lstrip().startswith('"') for cell in line.split(separator))
    return Header(place, cells, separator, quoted, title)


def _no_header(place: Place, cells: list[str]) -> UserError:
    return place.error(
        f"no header names the columns to train on: this row has {', '.join(map(describe, cells[:12]))}. Give a header "
        "such as `text` or `prompt,response`, or name its columns with --text-field, or with --prompt-field and "
        "--response-field."
    )


def _first_lines(file: str, count: int) -> Iterator[tuple[Place, str]]:
    """The lines among the first `count` that hold more than separators."""
    for number, line in zip(range(1, count + 1), read_lines(file), strict=False):
        if len(line) > MAX_RECORD:
            raise Place(file, number).too_large()
        if line.strip(SEPARATORS + ' \n\ufeff"'):
            yield Place(file, number), line.lstrip("\ufeff").rstrip("\n")


def split_all_ways(line: str) -> list[tuple[list[str], str]]:
    """The cells at each separator, with that separator. The most cells come first."""
    splits = [(next(read_rows([line], separator), []), separator) for separator in (ONE_COLUMN, *SEPARATORS)]
    return sorted(splits, key=lambda split: -len(split[0]))


def read_rows(lines: Iterable[str], separator: str, **dialect: Any) -> Iterator[list[str]]:
    if csv.field_size_limit() < 2 * MAX_RECORD:  # The module has this one limit for the whole process.
        csv.field_size_limit(2 * MAX_RECORD)
    return csv.reader(lines, delimiter=separator, **dialect)


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip(" \t\n\ufeff")


def without_padding(cells: list[str]) -> list[str]:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return cells[:width]


def folded_names(cells: Iterable[str]) -> set[str]:
    return {fold(unquoted(cell)) for cell in cells} - {""}


def unquoted(cell: str) -> str:
    return cell.strip().strip('"')
