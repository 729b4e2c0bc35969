"""Detects a repeated header among the rows of a table, where files were concatenated."""

import re
from collections import Counter

from headrace.data.read.files import Place, describe, fold
from headrace.data.read.headers import ONE_COLUMN, SEPARATORS, Columns, Header, folded_names, unquoted, without_padding

_LONGEST_NAME = 256  # Longer cells are not compared with the names of columns.
_ANY_SEPARATOR = re.compile(f"[{SEPARATORS}]")


class Join:
    """Finds repeated headers among the rows. `names` are those of the columns, as the latest header gave them."""

    def __init__(self, header: Header, columns: Columns) -> None:
        self._columns = columns
        self._one_column = header.separator == ONE_COLUMN
        self._has_rows = False
        self._seen: set[tuple[int, str]] = set()  # Known names that were data, as `text` is in a column of kinds.
        self._rename(header.place, header.cells)

    def takes_as_header(self, place: Place, cells: list[str]) -> bool:
        """The header may come again in another order or letter case. One with other columns is refused."""
        if self._one_column and len(cells[0]) <= _LONGEST_NAME:
            cells = _ANY_SEPARATOR.split(cells[0])
        short = {index: unquoted(cell) for index, cell in enumerate(cells) if len(cell) <= _LONGEST_NAME}
        if self._columns.has_form(list(short.values())):
            known = {(index, fold(name)) for index, name in short.items() if self._columns.is_read(name)}
            if self._is_header(place, cells, known):
                return True
            self._seen |= known
        self._has_rows = True
        return False

    def _is_header(self, place: Place, cells: list[str], known: set[tuple[int, str]]) -> bool:
        names = folded_names(cells)
        before = folded_names(self.names)
        if names == before and (len(cells) == 1 or not self._one_column):
            spelling = {fold(name): name for name in self.names}
            if cells != self.names:
                self._rename(place, [spelling.get(fold(unquoted(cell)), "") for cell in cells])
            return True
        if len(cells) < 2 or not self._columns.are_named_by(cells) or any(map(str.isdigit, cells)):
            return False
        familiar = {name for _, name in known if len(name) > 1} | (names & before)  # Letters name choices, too.
        mostly_familiar = len(familiar) > max(1, len(names) // 2)
        has_same_form = self._columns.has_form(sorted(names & before))
        # A form of one word, such as `text`, needs more evidence.
        only_new_words = self._has_rows and all(map(str.isidentifier, cells)) and not known & self._seen
        if not (mostly_familiar or (has_same_form and (len(familiar) > 1 or only_new_words))):
            return False
        read_before = {(index, fold(name)) for index, name in enumerate(self.names) if self._columns.is_read(name)}
        if known == read_before and len(cells) == len(self.names):  # Only columns that are not read have other names.
            self._rename(place, cells)
            return True
        raise place.error(
            f"this row is the header of another table, with the columns {', '.join(map(describe, cells[:12]))}. "
            "Give each table a file of its own. If the row is data, save the file as JSON Lines."
        )

    def _rename(self, place: Place, cells: list[str]) -> None:
        self.names = [cell.strip() for cell in without_padding(cells)]
        repeated = [name for name, count in Counter(self.names).items() if name and count > 1]
        if repeated:
            raise place.error(f"the column {describe(repeated[0])} appears twice. Rename or remove one.")
