"""Recognises what a Python caller gives as data: names of files, lists of records, or data sets of `datasets`."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.errors import UserError


@dataclass(frozen=True, eq=False, repr=False)
class InMemory:
    """One entry of the data. A run first writes it to a file, which from then on stands for it."""

    records: Any  # a tuple of mappings, or a `datasets.Dataset`

    def __repr__(self) -> str:
        return f"<{len(self.records):,} records>"

    def __deepcopy__(self, memo: object) -> "InMemory":
        return self


def _is_dataset(value: Any) -> bool:
    datasets = sys.modules.get("datasets")  # Whoever has one has imported it.
    return isinstance(value, getattr(datasets, "Dataset", ()))


def _is_records(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def as_entries(option: str, value: Any) -> tuple[str | InMemory, ...]:
    """The entries of a data option, whose value may be one entry or a list of them."""
    several = isinstance(value, list | tuple) and not _is_records(value)
    return tuple(_as_entry(option, entry) for entry in (value if several else [value]))


def _as_entry(option: str, value: Any) -> str | InMemory:
    if isinstance(value, InMemory):
        return value
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if _is_records(value):
        return InMemory(tuple(value))
    if _is_dataset(value):
        return InMemory(value)
    kind = type(value).__name__
    remedies = {
        "DatasetDict": 'Choose a split, as in data["train"].',
        "IterableDataset": "A stream may have no end. Give a list of its records, as in list(data.take(10_000)).",
        "DataFrame": 'Give data.to_dict("records").',
    }
    remedy = remedies.get(kind, "Give paths, a `datasets.Dataset`, or a list of records that are each a dict.")
    raise UserError(f"`{option}` cannot take this {kind}. {remedy}")
