"""Streams the rows of a Parquet file, or of an Arrow file that `datasets` wrote."""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.data.files import MAX_DEPTH, MAX_RECORD, Place
from headrace.data.json_reader import parse_embedded
from headrace.data.sources import DataSource
from headrace.errors import one_line

_ROWS = 64


def read_arrow(source: DataSource, is_read: Callable[[str], bool]) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Columns for which `is_read` is false, which may hold images, are only named."""
    number = 0
    try:
        for names, batch in _batches(source, is_read):
            if len(set(batch.schema.names)) < batch.num_columns:
                raise Place(source.name).error("two columns have the same name. Rename or remove one.")
            batch.validate(full=True)
            if batch.nbytes > MAX_RECORD:
                for index in range(batch.num_rows):
                    if batch.slice(index, 1).nbytes > MAX_RECORD:
                        raise Place(source.name, number + index + 1, "row").too_large()
            types = {field.name: field.type for field in batch.schema}
            for row in batch.to_pylist():
                number += 1
                place = Place(source.name, number, "row")
                fields = {name: _as_json(place, name, value, types[name], 1) for name, value in row.items()}
                if not fields or any(value is not None for value in fields.values()):
                    yield place, dict.fromkeys(names, "") | fields
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Place(source.name, number + 1 if number else None, "row").error(
            f"this is no whole {source.kind.title()} file ({one_line(error)}). Fetch or write it again."
        ) from error


def _batches(source: DataSource, is_read: Callable[[str], bool]) -> Iterator[tuple[list[str], pa.RecordBatch]]:
    with pa.OSFile(source.path) as file:
        if source.kind == "parquet":
            # Without a buffer size, a whole row group is read at once, and that may be the whole file.
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
            names = table.schema_arrow.names
            for batch in table.iter_batches(_ROWS, columns=list(filter(is_read, names)), use_threads=False):
                yield names, batch
        else:
            for stored in pa.ipc.open_stream(file):
                names = stored.schema.names
                for start in range(0, stored.num_rows, _ROWS):
                    yield names, stored.select(list(filter(is_read, names))).slice(start, _ROWS)


def _as_json(place: Place, name: str, value: Any, stored: pa.DataType, depth: int) -> Any:
    """The value as JSON had it. A column's objects all get the same keys, with null where they had none."""
    if value is None:
        return None
    if getattr(stored, "extension_name", None) == "arrow.json":
        return parse_embedded(place, name, value)
    if not pa.types.is_nested(stored):
        return value
    if depth >= MAX_DEPTH:
        raise place.too_deep()
    if pa.types.is_struct(stored):
        fields = [field for field in stored if value[field.name] is not None]
        return {field.name: _as_json(place, name, value[field.name], field.type, depth + 1) for field in fields}
    if pa.types.is_map(stored):
        return {str(key): _as_json(place, name, item, stored.item_type, depth + 1) for key, item in value}
    item_type = getattr(stored, "value_type", None)
    if item_type is None or pa.types.is_integer(item_type):
        return value
    return [_as_json(place, name, item, item_type, depth + 1) for item in value]
