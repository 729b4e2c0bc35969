"""All examples of the data, tokenised and whole, in the order of their files, as the cache holds them."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace.data.archive import Archive, ArchiveWriter
from headrace.data.cache import Progress
from headrace.data.encoding import Encoded
from headrace.data.files import Place
from headrace.data.rows import IGNORE, SPAN, Documents

# `first_target` is 0 for an example without one, and `line` for one that is a whole file.
_ENTRY = np.dtype([*SPAN.descr, ("first_target", "<i4"), ("kind", "<i4"), ("line", "<i8")])


class Kind(NamedTuple):
    """What many examples have in common. `origin` holds the fields of their `Place` other than the line."""

    form: str
    splittable: bool
    terminated: bool
    stop_token: int | None
    origin: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Chunk:
    """A batch of examples in the stored form. Offsets and kinds count from the start of the chunk."""

    values: np.ndarray
    entries: np.ndarray
    kinds: list[Kind]

    @classmethod
    def of(cls, batch: Sequence[Encoded]) -> "Chunk":
        kinds: dict[Kind, int] = {}
        arrays, entries, size = [], [], 0
        for encoded in batch:
            ids, labels = encoded.example.input_ids, encoded.example.labels
            start, first_target = size, int(len(ids) > 1)
            arrays.append(ids)
            if labels is not ids:  # Text is its own labels, and takes half the room.
                arrays.append(labels)
                size += len(ids)
                first_target = int((labels[1:] != IGNORE).argmax()) + 1 if encoded.example.has_target else 0
            origin = tuple(item for item in vars(encoded.place).items() if item[0] != "line")
            kind = Kind(encoded.form, encoded.splittable, encoded.terminated, encoded.stop_token, origin)
            number = kinds.setdefault(kind, len(kinds))
            entries.append((start, size, len(ids), first_target, number, encoded.place.line or 0))
            size += len(ids)
        return cls(np.concatenate(arrays, dtype=np.int32), np.array(entries, _ENTRY), list(kinds))


def write_corpus(writer: ArchiveWriter, chunks: Iterable[Chunk], progress: Progress) -> None:
    kinds: dict[Kind, int] = {}
    parts, size, done = [np.empty(0, _ENTRY)], 0, 0
    writer.append("values", np.empty(0, np.int32))
    for chunk in chunks:
        writer.append("values", chunk.values)
        entries = chunk.entries.copy()
        entries["ids"] += size
        entries["labels"] += size
        entries["kind"] = np.array([kinds.setdefault(kind, len(kinds)) for kind in chunk.kinds])[entries["kind"]]
        parts.append(entries)
        size, done = size + len(chunk.values), done + len(entries)
        progress(done)
    for entries in parts:
        writer.append("entries", entries)
    writer.finish({"kinds": list(kinds)})


class Corpus:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self.checksum = archive.checksum
        self.entries = archive.array("entries", _ENTRY)
        self.kinds = [Kind(*kind) for kind in archive.facts["kinds"]]

    def documents(self, spans: np.ndarray) -> Documents:
        read = functools.partial(self._archive.read, "values", np.dtype(np.int32))
        return Documents(self._archive.array("values", np.int32), spans, read)

    def place(self, example: int) -> Place:
        entry = self.entries[example]
        return Place(**dict(self.kinds[entry["kind"]].origin), line=int(entry["line"]) or None)
