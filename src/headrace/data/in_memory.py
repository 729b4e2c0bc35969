"""Writes in-memory data to a file in the cache, whose path depends on its content alone.

From there it is data like any other: run.yaml names it, it is cached, and ranks and resumes compare its sequences.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import PIL.Image

from headrace.base.drafts import scratch_folder
from headrace.config import Options
from headrace.config.checks import check_lists
from headrace.config.in_memory import InMemory
from headrace.data.cache.folder import cache_root
from headrace.data.cache.keys import hash_content, hash_file, key
from headrace.data.packing.mixture import mixture_of_data, mixture_of_eval_data
from headrace.data.read.files import UNDECODED, fold
from headrace.data.read.images import ImageError, encode
from headrace.data.read.sources import RECORDS
from headrace.data.schemas.images import IMAGE_FIELDS
from headrace.data.schemas.recognise import is_read
from headrace.errors import UserError, one_line

_ROWS_AT_ONCE = 256
_NO_JSON = (TypeError, ValueError, RecursionError)


def store_records(options: Options) -> Options:
    """Writes each in-memory entry of the data to a file, and returns `options` with those paths."""
    check_lists(options)
    if not any(isinstance(entry, InMemory) for entry in (*options.data, *options.eval_data)):
        return options
    root = cache_root(options.data_cache) / RECORDS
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
                _write_lines(draft, records, reading, root / "images")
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


def _write_lines(path: Path, records: Any, reading: Options, images: Path) -> None:
    with path.open("w", encoding="ascii") as file:
        for number, record in enumerate(records, start=1):
            place = f"Record {number:,} of {path.stem}"
            if not isinstance(record, Mapping):
                raise UserError(f"{place} is of the type {type(record).__name__}. Give a dict for each record.")
            try:
                line = json.dumps(record, default=_plain)
            except _NO_JSON:
                fields = {str(name): _writable(place, str(name), x, reading, images) for name, x in record.items()}
                line = json.dumps(fields, default=_plain)
            file.write(line + "\n")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return value.tolist()
    raise TypeError(f"it holds the type {type(value).__name__}")


def _writable(place: str, name: str, value: Any, reading: Options, images: Path) -> Any:
    """The value as JSON can hold it, with its images as files. An unused field that it cannot becomes a placeholder."""
    is_needed = is_read(reading, name, takes_images=True)

    def convert(item: Any) -> Any:
        is_listed = fold(name) in IMAGE_FIELDS
        if is_needed and (isinstance(item, PIL.Image.Image) or (is_listed and isinstance(item, bytes))):
            return {"path": str(_store_image(item, images))}
        return os.fspath(item) if is_needed and is_listed and isinstance(item, os.PathLike) else _plain(item)

    try:
        return json.loads(json.dumps(value, default=convert))
    except ImageError as error:
        raise UserError(f"{place}: an image in `{name}` {error}") from error
    except _NO_JSON as error:
        if is_needed:
            raise UserError(f"{place}: `{name}` is no JSON ({one_line(error)}). Convert it to text.") from error
        return UNDECODED


def _store_image(image: PIL.Image.Image | bytes, folder: Path) -> Path:
    """Writes an image to a file that is named by its content. A line of JSON could not hold a large one."""
    content = image if isinstance(image, bytes) else encode(image, "PNG")
    path = folder.absolute() / hash_content(content)
    if not path.is_file() or hash_file(path) != path.name:
        with scratch_folder(folder, path.name) as scratch:
            draft = scratch / path.name
            draft.write_bytes(content)
            draft.replace(path)
    return path
