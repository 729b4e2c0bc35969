"""Streams the rows of a CSV or TSV file, which may be several that were joined end to end."""

import csv
import itertools
from collections.abc import Iterator

from headrace.data.read.files import MAX_RECORD, Parsed, Place, read_lines
from headrace.data.read.headers import Columns, find_header, is_blank, read_rows
from headrace.data.read.joins import Join
from headrace.data.read.notes import Notes
from headrace.data.read.quoting import find_plain_quote

_QUOTING = 'Put a cell in double quotes if it holds a separator, a line break or a quote, and write its quotes as "".'


def read_table(file: str, columns: Columns, notes: Notes) -> Iterator[Parsed]:
    """An empty cell is null."""
    header = find_header(file, columns)
    if header is None:
        return
    if header.known_title:
        notes.add("Skipped {count} that a header follows (first: {first}).", header.known_title, "one-word title")
    join = Join(header, columns)
    quoting = csv.QUOTE_MINIMAL
    plain = find_plain_quote(header)
    if plain:
        notes.add("Read the quotation marks in {count} as text (first: {first}).", plain, "tab-separated file")
        quoting = csv.QUOTE_NONE
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])

    lines = _Lines(file, after=header.place.line or 0)
    rows = read_rows(lines, header.separator, skipinitialspace=spaced, quoting=quoting, strict=True)
    while True:
        place = lines.begin_row()
        try:
            cells = next(rows, None)
        except csv.Error as error:
            cause = f"{' '.join(str(error).replace(header.separator, 'separator').split())}, on line {lines.number}"
            raise place.error(f"the quotes of this row do not pair up ({cause}). {_QUOTING}") from error
        if cells is None:
            return
        if is_blank(cells):
            continue
        if join.takes_as_header(place, cells):
            notes.add("Skipped {count} (first: {first}).", place, "repeated header")
            continue
        width = len(join.names)
        if len(cells) < width or "".join(cells[width:]).strip():
            yield place, place.error(f"the header has {width} cells and this row has {len(cells)}. {_QUOTING}")
        else:
            yield place, {name: cell or None for name, cell in zip(join.names, cells, strict=False) if name}


class _Lines(Iterator[str]):
    """Counts lines, and stops a row that grows too long, as one does after a quote that is never closed."""

    def __init__(self, file: str, after: int) -> None:
        self._lines = itertools.islice(read_lines(file), after, None)
        self._size = 0
        self.number = after
        self.place = Place(file, after + 1)

    def begin_row(self) -> Place:
        self._size = 0
        self.place = Place(self.place.file, self.number + 1)
        return self.place

    def __next__(self) -> str:
        line = next(self._lines)
        begins_row = not self._size
        self._size = self._size + len(line)
        self.number = self.number + 1
        if self._size > MAX_RECORD:
            raise self.place.too_large()
        return line.lstrip("\ufeff") if begins_row else line  # Joined files keep their byte order marks.
