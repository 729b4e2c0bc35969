"""Streams the rows of a CSV or TSV file. The header is found by the names in it, and it shows the separator."""

import csv
import re
from collections.abc import Callable, Iterator
from typing import Any

from headrace.data.files import MAX_RECORD, Place, describe, read_lines

_SEPARATORS = ",\t;|"
_ONE_COLUMN = "\x1f"  # With one column, a comma is text whether it is quoted or not.
_HEADER_WITHIN = 50
_QUOTING = 'Put a cell in double quotes if it holds a separator, a line break or a quote, and write its quotes as "".'


def read_table(file: str, has_form: Callable[[list[str]], bool]) -> Iterator[tuple[Place, dict[str, Any]]]:
    """`has_form` tells whether columns of these names make a record. An empty cell is null."""
    if csv.field_size_limit() < 2 * MAX_RECORD:  # The module has this one limit for the whole process.
        csv.field_size_limit(2 * MAX_RECORD)
    lines = _Lines(file)
    found = _find_header(lines, has_form)
    if found is None:
        return
    header, separator = found
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    if repeated := [name for index, name in enumerate(names) if name and name in names[:index]]:
        raise lines.place.error(f"the column {describe(repeated[0])} appears twice. Rename or remove one.")

    rows = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        place = lines.begin_row()
        try:
            cells = next(rows, None)
        except csv.Error as error:
            cause = f"{' '.join(str(error).replace(separator, 'separator').split())}, on line {lines.number}"
            raise place.error(f"the quotes of this row do not pair up ({cause}). {_QUOTING}") from error
        if cells is None:
            return
        if not "".join(cells).strip(" \t\n\ufeff") or _repeats(cells, names):
            continue
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise place.error(f"the header has {len(names)} cells and this row has {len(cells)}. {_QUOTING}")
        yield place, {name: cell or None for name, cell in zip(names, cells, strict=False) if name}


class _Lines(Iterator[str]):
    """Counts lines, and stops a row that grows too long, as one does after a quote that is never closed."""

    def __init__(self, file: str) -> None:
        self._lines = read_lines(file)
        self._size = self.number = 0
        self.place = Place(file, 1)

    def begin_row(self) -> Place:
        self._size, self.place = 0, Place(self.place.file, self.number + 1)
        return self.place

    def __next__(self) -> str:
        line = next(self._lines)
        begins_row = not self._size
        self._size, self.number = self._size + len(line), self.number + 1
        if self._size > MAX_RECORD:
            raise self.place.too_large()
        return line.lstrip("\ufeff") if begins_row else line  # Joined files keep their byte order marks.


def _repeats(cells: list[str], names: list[str]) -> bool:
    """The header comes again in files that were joined end to end."""
    return len(names) > 1 and [cell.strip() for cell in cells[: len(names)]] == names


def _find_header(lines: _Lines, has_form: Callable[[list[str]], bool]) -> tuple[list[str], str] | None:
    """Lines above the header are a title or notes. None for a file with nothing in it."""
    above: list[tuple[Place, list[str]]] = []
    for _ in range(_HEADER_WITHIN):
        place, line = lines.begin_row(), next(lines, None)
        if line is None:
            break
        splits = [(_split(line, separator), separator) for separator in (_ONE_COLUMN, *_SEPARATORS)]
        splits.sort(key=lambda split: -len(split[0]))
        for cells, separator in splits:
            if has_form([_unquoted(cell) for cell in cells]):
                # One known word is weak evidence: below a row as wide, it may be a cell under an unknown header.
                known_by_one_word = any(has_form([_unquoted(cell)]) for cell in cells)
                width = max(2, sum(map(bool, cells)))
                if not (known_by_one_word and any(sum(map(bool, row)) >= width for _, row in above)):
                    return [re.sub(r'^( *)"(.*)"$', r"\1\2", cell) for cell in cells], separator
        if "".join(splits[0][0]).strip():
            above.append((place, splits[0][0]))
    if not above:
        return None
    place, cells = next((row for row in above if sum(map(bool, row[1])) > 1), above[0])
    raise place.error(
        f"no header names the columns to train on: this row has {', '.join(map(describe, cells[:12]))}. Give a header "
        "such as `text` or `prompt,response`, or name its columns with --text-field, or with --prompt-field and "
        "--response-field."
    )


def _unquoted(cell: str) -> str:
    return cell.strip().strip('"')


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=separator), [])
