"""Writes in-memory data to a file in the cache, whose path depends on its content alone.

From there it is data like any other: run.yaml names it, it is cached, and ranks and resumes compare its sequences.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.base.drafts import scratch_folder
from headrace.config import Options
from headrace.config.checks import check_lists
from headrace.config.in_memory import InMemory
from headrace.data.cache.folder import cache_root
from headrace.data.cache.keys import hash_file, key
from headrace.data.packing.mixture import mixture_of_data, mixture_of_eval_data
from headrace.data.read.files import UNDECODED
from headrace.data.schemas.recognise import is_read
from headrace.errors import UserError, one_line

_ROWS_AT_ONCE = 256
_NO_JSON = (TypeError, ValueError, RecursionError)


def store_records(options: Options) -> Options:
    """Writes each in-memory entry of the data to a file, and returns `options` with those paths."""
    check_lists(options)
    if not any(isinstance(entry, InMemory) for entry in (*options.data, *options.eval_data)):
        return options
    root = cache_root(options.data_cache) / "records"
    changes = dict[str, Any]()
    known: dict[str, Path] = {}  # by content. The same records twice are then the same file twice.
    for option, mixture in (("data", mixture_of_data(options)), ("eval_data", mixture_of_eval_data(options))):
        entries = zip(getattr(options, option), mixture.readings(options), strict=True)
        changes[option] = [
            _store(root, f"{option}-{number}", entry.records, reading, known) if isinstance(entry, InMemory) else entry
            for number, (entry, reading) in enumerate(entries, start=1)
        ]
    return replace(options, **changes)


def _store(root: Path, name: str, records: Any, reading: Options, known: dict[str, Path]) -> Path:
    if not len(records):
        raise UserError(f"The data set {name} is empty. Put records in it, or leave it out.")
    # A transform acts only on the rows that are asked for.
    as_table = not isinstance(records, tuple) and records.format["type"] != "custom"
    try:
        with scratch_folder(root, name) as folder:
            draft = folder / f"{name}.{'arrows' if as_table else 'jsonl'}"
            if as_table:
                _write_table(draft, records)
            else:
                _write_lines(draft, records, reading)
            content = hash_file(draft)
            if content not in known:
                known[content] = _publish(draft, root / key(content, name) / draft.name, content)
        return known[content]
    except OSError as error:
        raise UserError(
            f"Cannot copy the records of {name} to {root}: {error.strerror or one_line(error)}. "
            "Give --data-cache a folder that can be written, and has room for them."
        ) from error


def _publish(draft: Path, path: Path, content: str) -> Path:
    """A sound file is never replaced, since another rank may be reading it. No folder is renamed over a full one."""
    try:
        draft.parent.rename(path.parent)
    except OSError:
        if not path.is_file() or hash_file(path) != content:
            draft.replace(path)
    return path


def _write_table(path: Path, dataset: Any) -> None:
    """Writes the data set as Arrow. Its own files do not reflect `select`, `filter` and `shuffle`."""
    import pyarrow as pa  # It is slow to import.

    shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    columns = [name for name in dataset.column_names if shown is None or name in shown]
    tables = dataset.with_format("arrow")
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, tables[:1].select(columns).schema) as writer:
        for table in tables.iter(_ROWS_AT_ONCE):
            writer.write_table(table.select(columns).combine_chunks())


def _write_lines(path: Path, records: Any, reading: Options) -> None:
    with path.open("w", encoding="ascii") as file:
        for number, record in enumerate(records, start=1):
            place = f"Record {number:,} of {path.stem}"
            if not isinstance(record, Mapping):
                raise UserError(f"{place} is of the type {type(record).__name__}. Give a dict for each record.")
            try:
                line = json.dumps(record, default=_plain)
            except _NO_JSON:
                fields = {str(name): _writable(place, str(name), value, reading) for name, value in record.items()}
                line = json.dumps(fields, default=_plain)
            file.write(line + "\n")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return value.tolist()
    raise TypeError(f"it holds the type {type(value).__name__}")


def _writable(place: str, name: str, value: Any, reading: Options) -> Any:
    """The value as JSON can hold it. An unused field that it cannot, such as a picture, becomes a placeholder."""
    try:
        json.dumps(value, default=_plain)
    except _NO_JSON as error:
        if is_read(reading, name):
            raise UserError(f"{place}: `{name}` is no JSON ({one_line(error)}). Convert it to text.") from error
        return UNDECODED
    return value
