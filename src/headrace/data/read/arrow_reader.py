"""Streams the rows of a Parquet file, or of an Arrow file that `datasets` wrote."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from headrace.data.read.compression import check_growth
from headrace.data.read.files import MAX_DEPTH, MAX_RECORD, UNDECODED, Parsed, Place, Refusal
from headrace.data.read.json_reader import parse_embedded
from headrace.data.read.sources import DataSource
from headrace.errors import one_line

_ROWS = 64
_ROW_BYTES = 60  # What an example takes in the cache beside its tokens.
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
_STRINGS = (pa.StringArray, pa.LargeStringArray, pa.BinaryArray, pa.LargeBinaryArray)


def read_arrow(
    source: DataSource, is_read: Callable[[str], bool], is_compared: Callable[[list[str], str], bool] | None = None
) -> Iterator[Parsed]:
    """Decodes the columns that `is_read`, and those of text that `is_compared`, given the names of all.

    The others, which may hold images, only tell which of their cells are filled.
    """
    decoded = partial(_decoded, is_read=is_read, is_compared=is_compared)
    number = 0
    try:
        if source.kind == "parquet":
            check_growth(source.path, _unpacked_sizes(source.path, decoded), "write it as JSON Lines")
        for whole in _batches(source):
            names = whole.schema.names
            read = decoded(whole.schema)
            if len(set(read)) < len(read):
                raise Place(source.name).error("two columns have the same name. Rename or remove one.")
            batch = whole.select(read)
            batch.validate(full=True)
            types = {field.name: field.type for field in batch.schema}
            filled = {name: _filled(whole.column(index)) for index, name in enumerate(names) if name not in types}
            for index, row in enumerate(_rows(batch)):
                number += 1
                place = Place(source.name, number, "row")
                try:
                    if row is None:
                        raise place.too_large()
                    fields = {name: _as_json(place, name, value, types[name], 1) for name, value in row.items()}
                except Refusal as refusal:
                    yield place, refusal
                    continue
                if not fields or any(value is not None for value in fields.values()):
                    others = {name: UNDECODED if cells[index] else None for name, cells in filled.items()}
                    yield place, dict.fromkeys(names) | others | fields
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Place(source.name, number + 1 if number else None, "row").error(
            f"this is no whole {source.kind.title()} file ({one_line(error)}). Fetch or write it again."
        ) from error


def _decoded(
    schema: pa.Schema, is_read: Callable[[str], bool], is_compared: Callable[[list[str], str], bool] | None
) -> list[str]:
    texts = {field.name for field in schema if "string" in str(field.type) and "binary" not in str(field.type)}
    names = schema.names
    return [name for name in names if is_read(name) or (name in texts and is_compared and is_compared(names, name))]


def _rows(batch: pa.RecordBatch) -> Iterable[dict[str, Any] | None]:
    """The rows as Python values, with None for each that is too large to convert."""
    if batch.nbytes <= MAX_RECORD:
        return list(batch.to_pylist())
    rows = (batch.slice(index, 1) for index in range(batch.num_rows))
    return (row.to_pylist()[0] if row.nbytes <= MAX_RECORD else None for row in rows)


def _batches(source: DataSource) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(source.path) as file:
        if source.kind == "parquet":
            yield from _parquet_batches(_open_parquet(file))
        else:
            for stored in pa.ipc.open_stream(file):
                for start in range(0, stored.num_rows, _ROWS):
                    yield stored.slice(start, _ROWS)


def _open_parquet(file: pa.OSFile) -> pq.ParquetFile:
    # Without a buffer size, a whole row group is read at once, and that may be the whole file.
    return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)


def _parquet_batches(table: pq.ParquetFile, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yields record batches, with fewer rows where those are large, as they are with audio or video."""
    size = sum(table.metadata.row_group(index).total_byte_size for index in range(table.num_row_groups))
    rows = MAX_RECORD * table.metadata.num_rows // max(size, 1)
    yield from table.iter_batches(min(max(rows, 1), _ROWS), columns=columns, use_threads=False)


def _unpacked_sizes(path: str, decoded: Callable[[pa.Schema], list[str]]) -> Iterator[int]:
    """The footer's sizes would not do: they count a value that many rows share only once."""
    with pa.OSFile(path) as file:
        table = _open_parquet(file)
        yield table.metadata.num_rows * _ROW_BYTES
        for batch in _parquet_batches(table, decoded(table.schema_arrow)):
            yield from map(_size, batch.columns)


def _size(column: pa.Array) -> int:
    """A token id counts as a character does, however wide its type."""
    if pa.types.is_dictionary(column.type):
        return int(column.dictionary_decode().nbytes)
    if isinstance(column, _LISTS) and pa.types.is_integer(column.type.value_type):
        return len(column.flatten())
    return int(column.nbytes)


def _filled(column: pa.Array) -> list[Any]:
    """A value for each cell that is false if the cell is null or empty."""
    if isinstance(column, _LISTS) and not pa.types.is_map(column.type):
        return list(pc.list_value_length(column).to_pylist())
    if isinstance(column, _STRINGS):
        return list(pc.binary_length(column).to_pylist())
    return list(pc.invert(pc.is_null(column, nan_is_null=True)).to_pylist())


def _as_json(place: Place, name: str, value: Any, stored: pa.DataType, depth: int) -> Any:
    """The value as JSON had it. A column's objects all get the same keys, with null where they had none."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if getattr(stored, "extension_name", None) == "arrow.json":
        return parse_embedded(place, name, value)
    if depth == 1 and pa.types.is_float32(stored):
        return float(str(np.float32(value)))  # 0.1, not 0.10000000149.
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
