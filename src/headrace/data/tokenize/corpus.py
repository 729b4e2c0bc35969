"""The corpus: all examples, tokenised and whole, in the order of their files, as the cache holds them."""

import copy
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace.data.cache.archive import Archive, ArchiveWriter
from headrace.data.cache.folder import OnProgress
from headrace.data.images.reader import ImageReader
from headrace.data.images.stored import ImageWriter, StoredImages, store_images
from headrace.data.read.files import Place
from headrace.data.read.notes import Skipped
from headrace.data.schemas.kinds import IGNORE
from headrace.data.tokenize.documents import Documents
from headrace.data.tokenize.encoder import Encoded
from headrace.data.tokenize.preferences import REJECTED

# `first_target` is 0 for an example without one, `line` for one that is a whole file, and `part` for a record's first.
_ENTRY = np.dtype(
    [(name, "<i8") for name in ("ids", "labels", "length", "line")]
    + [(name, "<i4") for name in ("first_target", "kind", "part")]
)


class Kind(NamedTuple):
    """The attributes that many examples share. `origin` holds the fields of their `Place` other than the line."""

    form: str
    splittable: bool
    stop_tokens: tuple[int, ...]
    warnings: tuple[str, ...]
    origin: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class StoredBatch:
    """A batch of examples in the stored form. Offsets and kinds count from the start of the chunk."""

    values: np.ndarray
    entries: np.ndarray
    kinds: list[Kind]
    unfinished: Sequence[int]  # Entries that are parts of a long text, which goes on in the next.
    images: tuple[np.ndarray, bytes]

    @classmethod
    def of(cls, batch: Sequence[Encoded], unfinished: Sequence[int] = ()) -> "StoredBatch":
        kinds: dict[Kind, int] = {}
        arrays = [np.empty(0, np.int32)]
        entries = []
        images = []
        size = 0
        for encoded in batch:
            ids = encoded.example.input_ids
            labels = encoded.example.labels
            start = size
            first_target = int(len(ids) > 1)
            images += [(start, image) for image in encoded.example.images]
            arrays.append(ids)
            if labels is not ids:  # Text is its own labels, and takes half the room.
                arrays.append(labels)
                size += len(ids)
                first_target = int((labels[1:] != IGNORE).argmax()) + 1 if encoded.example.has_target else 0
            origin = tuple(item for item in vars(encoded.place).items() if item[0] != "line")
            kind = Kind(encoded.form, encoded.splittable, encoded.stop_tokens, encoded.warnings, origin)
            number = kinds.setdefault(kind, len(kinds))
            entries.append((start, size, len(ids), encoded.place.line or 0, first_target, number, encoded.part))
            size += len(ids)
        values = np.concatenate(arrays, dtype=np.int32)
        return cls(values, np.array(entries, _ENTRY), list(kinds), unfinished, store_images(images))


def write_corpus(
    writer: ArchiveWriter, chunks: Iterable[StoredBatch], images: ImageWriter, progress: OnProgress
) -> list[Kind]:
    """Writes the arrays, and returns the kinds, which belong among the archive's facts."""
    kinds: dict[Kind, int] = {}
    parts = [np.empty(0, _ENTRY)]
    size = 0
    done = 0
    carried = 0  # Tokens of a long text so far. They lie right before its next part.
    writer.append("values", np.empty(0, np.int32))
    for chunk in chunks:
        if not chunk.kinds:
            continue
        writer.append("values", chunk.values)
        images.add(*chunk.images, size)
        entries = chunk.entries.copy()
        entries["ids"] += size
        entries["labels"] += size
        entries["kind"] = np.array([kinds.setdefault(kind, len(kinds)) for kind in chunk.kinds])[entries["kind"]]
        if carried or chunk.unfinished:
            entries, carried = _join(entries, chunk.unfinished, carried)
        parts.append(entries)
        size = size + len(chunk.values)
        done = done + len(entries)
        progress(done)
    for entries in parts:
        writer.append("entries", entries)
    images.write(writer)
    return list(kinds)


def _join(entries: np.ndarray, unfinished: Sequence[int], carried: int) -> tuple[np.ndarray, int]:
    """Makes a long text's last part span them all, so that it is counted, split and held out as one example."""
    for index, entry in enumerate(entries):
        if carried:
            entry["ids"] = entry["labels"] = entry["ids"] - carried
            entry["length"] += carried
            entry["first_target"] = entry["length"] > 1
        carried = int(entry["length"]) if index in unfinished else 0
    return np.delete(entries, list(unfinished)), carried


class Corpus:
    def __init__(self, archive: Archive, reader: ImageReader | None = None) -> None:
        self._archive = archive
        self.images = StoredImages(archive, reader.decoder) if reader and StoredImages.are_in(archive) else None
        self.checksum = archive.checksum
        self.entries = archive.array("entries", _ENTRY)
        self.kinds = [Kind(*kind) for kind in archive.facts["kinds"]]
        self.notes: list[str] = archive.facts["notes"]
        self.unread: list[str] = archive.facts["unread"]
        self.skipped: list[Skipped] = archive.facts["skipped"]
        self.pair_sizes: np.ndarray | None = None  # by example, where the sides of a preference share their prompt

    def documents(self, spans: np.ndarray) -> Documents:
        read = functools.partial(self._archive.read, "values", np.dtype(np.int32))
        images = self.images.of_document if self.images else None
        return Documents(self._archive.array("values", np.int32), spans, read, images)

    @property
    def sources(self) -> np.ndarray:
        """The entry of --data that each example comes from."""
        of_kinds = np.array([dict(kind.origin)["source"] for kind in self.kinds], dtype=np.int32)
        return np.asarray(of_kinds[self.entries["kind"]])

    @property
    def records(self) -> np.ndarray:
        """The record of each example. The examples of one chat share its text, so they stay together."""
        return np.cumsum(self.entries["part"] == 0)

    @property
    def answered(self) -> np.ndarray:
        """A mask of the examples that must not be split across sequences: chats, pairs, and ids with a prompt."""
        splittable = np.array([kind.splittable for kind in self.kinds], dtype=bool)[self.entries["kind"]]
        return np.asarray(self.entries["first_target"] > np.where(splittable, 1, 0))

    @property
    def whole_files(self) -> np.ndarray:
        """A mask of the examples that are a .txt file."""
        return np.asarray(self.entries["line"] == 0)

    def cut(self, fraction: float, keep_ends: bool) -> "Corpus":
        """The corpus with only the last `fraction` of each text, or with only what comes before that."""
        entries = self.entries.copy()
        ends = np.rint(fraction * entries["length"]).astype(np.int64)
        entries["length"] -= ends
        if keep_ends:
            entries["ids"] += entries["length"]
            entries["labels"] += entries["length"]
            entries["length"] = ends
        entries["first_target"] = entries["length"] > 1
        corpus = copy.copy(self)
        corpus.entries = entries
        return corpus

    @property
    def rejected(self) -> np.ndarray:
        """A mask of the examples of a preference's rejected side."""
        return np.array([kind.form == REJECTED for kind in self.kinds], dtype=bool)[self.entries["kind"]]

    @property
    def prefers(self) -> bool:
        return any(kind.form == REJECTED for kind in self.kinds)

    @property
    def needed_lengths(self) -> np.ndarray:
        """The sequence length that each example needs. That of a preference has to hold the whole record."""
        if not self.prefers:
            return self.entries["length"]
        if self.pair_sizes is not None:
            return self.pair_sizes
        records = self.records
        return np.bincount(records, self.entries["length"]).astype(np.int64)[records]

    def examples_of(self, documents: Documents) -> np.ndarray:
        """The example that each document is, or is a piece of."""
        return np.searchsorted(self.entries["ids"], documents.spans["ids"], side="right") - 1

    def place(self, example: int) -> Place:
        entry = self.entries[example]
        return Place(**dict(self.kinds[entry["kind"]].origin), line=int(entry["line"]) or None)
