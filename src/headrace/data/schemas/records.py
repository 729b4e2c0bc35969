"""Reads any source as a stream of records."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from headrace.config import Options
from headrace.data.read.compression import check_unpacked_size
from headrace.data.read.files import Parsed, Place, Refusal, read_blocks, unreadable
from headrace.data.read.headers import Columns
from headrace.data.read.json_reader import read_json
from headrace.data.read.notes import Notes
from headrace.data.read.sources import MEGATRON, DataSource
from headrace.data.read.table_reader import read_table
from headrace.data.read.text_kind import kind_of_text
from headrace.data.schemas.kinds import Preference, Record, Text
from headrace.data.schemas.neighbours import Neighbours
from headrace.data.schemas.preference import with_empty_sides
from headrace.data.schemas.recognise import has_form, is_compared, is_read, read_record
from headrace.errors import UserError

# A tokenizer needs over a hundred bytes for each character that it is given at once.
_PIECE = 2**20
# Tokenizers begin a token at the space before a word, so a cut there changes none. Not every script has spaces.
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\n", re.DOTALL))

Read = Callable[[Place, dict[str, Any], Notes], Record | None]


def read_records(
    source: DataSource, options: Options, vocab_size: int, notes: Notes, takes_images: bool = False
) -> Iterator[Record]:
    empty = True
    for record in _records(source, options, vocab_size, notes, takes_images):
        empty = False
        if record is not None:
            yield _from_entry(record, source.number) if source.number else record
    if empty:
        raise UserError(f"{source.name} is empty. Put data in it, or leave it out.")


def _from_entry(record: Record, number: int) -> Record:
    """The record, marked as coming from entry `number` of --data."""
    changes: dict[str, Any] = {"place": replace(record.place, source=number)}
    if isinstance(record, Preference):
        changes |= {"chosen": replace(record.chosen, **changes), "rejected": replace(record.rejected, **changes)}
    return replace(record, **changes)


def _records(
    source: DataSource, options: Options, vocab_size: int, notes: Notes, takes_images: bool
) -> Iterator[Record | None]:
    """Yields the source's records, with None for each that is left out."""
    is_needed = partial(is_read, options, takes_images=takes_images)
    folder = source.image_folder if takes_images else None

    def read(place: Place, fields: dict[str, Any], notes: Notes) -> Record | None:
        return read_record(place, fields, options, vocab_size, notes, folder)

    if source.kind == MEGATRON:
        raise UserError(f"{source.name} is a corpus of token ids, and records are needed here. Give a .jsonl file.")
    if source.kind in ("parquet", "arrow"):
        from headrace.data.read.arrow_reader import read_arrow  # pyarrow is slow to import.

        rows = partial(read_arrow, source, is_needed, partial(is_compared, options))
        yield from _of_objects(lambda _: rows(), options, read, notes)
        return
    try:
        check_unpacked_size(source.path)
    except OSError as error:
        raise unreadable(source.name, error) from error
    columns = Columns(partial(has_form, options), is_needed)
    kind = kind_of_text(source.path, columns) if source.kind == "text" else source.kind
    if kind == "text":
        yield from _document(source)
        return

    def objects(notes: Notes) -> Iterator[Parsed]:
        if kind == "json":
            return read_json(source.path)
        rows = read_table(source.path, columns, notes)
        if options.objective != "dpo":
            return rows
        return ((place, with_empty_sides(row) if isinstance(row, dict) else row) for place, row in rows)

    if kind == source.kind:
        yield from _of_objects(objects, options, read, notes)
        return
    held = "JSON" if kind == "json" else "a table"
    notes.add(f"Read {{count}} named .txt as {held}, not as one document (first: {{first}}).", source.name, "file")
    try:
        yield from _of_objects(objects, options, read, notes)
    except UserError as error:
        remedy = 'If the file is meant as one document, give it as {"text": "..."} in a .jsonl file.'
        raise UserError(f"{error} This .txt file holds {held}. {remedy}") from error


def _document(source: DataSource) -> Iterator[Text]:
    for piece in _pieces(Place(source.name), read_blocks(source.path)):
        if not piece.closes:
            yield piece
        elif piece.text.strip() or not piece.opens:  # Editors differ in how many line ends they leave at the end.
            yield replace(piece, text=piece.text.rstrip())


def _survey(objects: Iterable[Parsed], neighbours: Neighbours, read: Read) -> None:
    """Shows `neighbours` the whole file, since a record cannot be skipped once it has been passed on."""
    for place, fields in objects:
        if isinstance(fields, dict) and not neighbours.knows(fields):
            with suppress(Refusal):
                if read(place, fields, Notes()):
                    neighbours.learn(place, fields)


def _of_objects(
    objects: Callable[[Notes], Iterable[Parsed]], options: Options, read: Read, notes: Notes
) -> Iterator[Record | None]:
    neighbours = Neighbours(options)
    if notes.skip_invalid:
        _survey(objects(Notes()), neighbours, read)
    for place, fields in objects(notes):
        try:
            if isinstance(fields, Refusal):
                raise fields
            record = read(place, fields, notes)
        except Refusal as refusal:
            notes.refuse(place, refusal)
            yield None
            continue
        incomplete = neighbours.check(place, fields, record) if record else None
        if incomplete:
            notes.refuse(*incomplete)
            record = None
        if isinstance(record, Text) and len(record.text) > _PIECE:
            yield from _pieces(place, [record.text])
        else:
            yield record


def _pieces(place: Place, blocks: Iterable[str]) -> Iterator[Text]:
    """Cuts a long text into pieces. The cuts depend on the text alone, not on its blocks."""
    rest = ""
    opens = True
    for block in blocks:
        rest += block
        while len(rest) > _PIECE:
            matches = (pattern.match(rest, _PIECE // 2, _PIECE) for pattern in _CUTS)
            cut = next((match.end() for match in matches if match), _PIECE)
            yield Text(place, rest[:cut], opens, closes=False)
            rest = rest[cut:]
            opens = False
    yield Text(place, rest, opens)
