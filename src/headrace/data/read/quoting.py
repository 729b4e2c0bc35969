"""Tells whether the quotation marks in a tab-separated file quote its cells, or are a part of their text.

Spreadsheets and CSV libraries quote. Most other programs join cells with tabs, and leave their text as it is.
"""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from headrace.data.read.files import Place, read_lines
from headrace.data.read.headers import ONE_COLUMN, Header, read_rows

_ALSO_QUOTED = ",;"  # Some writers also quote every cell that holds one of these.


@dataclass
class _Evidence:
    """The use of quotation marks when each line is taken for a row."""

    first: Place | None = None  # The first cell that opens with a mark.
    unpaired: Place | None = None  # The first such cell that is not simply between two marks.
    indented: bool = False  # A line after that one opens with a tab.
    bare_columns: set[int] = field(default_factory=set)
    bare_marks: set[str] = field(default_factory=set)  # Marks and `_ALSO_QUOTED` in cells that open without one.
    wrapped: set[tuple[int, frozenset[str]]] = field(default_factory=set)  # Columns, and reasons to quote a cell there.

    def no_writer_would_quote(self) -> bool:
        """A writer quotes every cell that has a mark, and others by their column or by what they hold."""
        if '"' in self.bare_marks:
            return True
        return any(column in self.bare_columns and reasons <= self.bare_marks for column, reasons in self.wrapped)


def find_plain_quote(header: Header) -> Place | None:
    """The first cell that opens with a quotation mark, if such marks are text. None for a file that is read as CSV."""
    named_tsv = ".tsv" in Path(header.place.file.lower()).suffixes
    has_tabs = header.separator == "\t" or (header.separator == ONE_COLUMN and named_tsv)
    evidence = _gather(header) if has_tabs and not header.quoted else None
    if evidence is None:
        return None
    if evidence.unpaired is None:
        return evidence.first if evidence.no_writer_would_quote() else None
    if not _reads_as_csv(header):
        return evidence.first
    if len(header.cells) == 1 or evidence.indented:
        return None
    raise evidence.unpaired.error(
        "the quoting is unclear: a cell opens with a quotation mark that closes on a later line, yet each line is a "
        "whole row. If the marks quote one cell of several lines, put the header's names in double quotes too. If they "
        'are text, put this cell in double quotes and write its own as "", or save the file as JSON Lines.'
    )


def _gather(header: Header) -> _Evidence | None:
    """The evidence of all lines, or None as soon as one shows that cells are quoted."""
    evidence = _Evidence()
    for number, line in _lines(header):
        cells = line.rstrip("\n").split(header.separator)
        if not header.fits(cells):
            return None
        evidence.indented |= evidence.unpaired is not None and line.startswith("\t")
        for column, cell in enumerate(cells):
            if not cell.startswith('"'):
                if cell:
                    evidence.bare_columns.add(column)
                    evidence.bare_marks.update(mark for mark in _ALSO_QUOTED + '"' if mark in cell)
                continue
            place = Place(header.place.file, number)
            inner = cell[1:].removesuffix('"')
            evidence.first = evidence.first or place
            if '"' in inner and '"' not in inner.replace('\\"', "").replace('""', ""):
                return None  # Only a writer that quotes escapes the marks in a cell.
            if '"' in inner or cell != f'"{inner}"':
                evidence.unpaired = evidence.unpaired or place
            elif inner and inner == inner.strip():  # Others are quoted to tell them from null, or to keep their spaces.
                evidence.wrapped.add((column, frozenset(mark for mark in _ALSO_QUOTED if mark in inner)))
    return evidence


def _reads_as_csv(header: Header) -> bool:
    try:
        return all(map(header.fits, read_rows((line for _, line in _lines(header)), header.separator, strict=True)))
    except csv.Error:
        return False


def _lines(header: Header) -> Iterator[tuple[int, str]]:
    """The lines below the header, with their numbers."""
    lines = (line.lstrip("\ufeff") for line in read_lines(header.place.file))
    return itertools.islice(enumerate(lines, start=1), header.place.line, None)
