"""Examples, the packed rows that hold them, and the arrays that a step takes from those rows."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

IGNORE = -100
# Where a document's ids and its labels start in an array of values, and how many there are of each.
SPAN = np.dtype([("ids", "<i8"), ("labels", "<i8"), ("length", "<i4")])


@dataclass(frozen=True)
class Example:
    """One document, as two int32 arrays of equal length. Labels are unshifted, as in transformers."""

    input_ids: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def has_target(self) -> bool:
        # Nothing comes before the first token, so its label is never predicted.
        return bool((self.labels[1:] != IGNORE).any())


@dataclass(frozen=True)
class Documents:
    """Spans of an int32 array. Where that maps a file, `read(start, count)` copies values without mapping them."""

    values: np.ndarray
    spans: np.ndarray
    read: Callable[[int, int], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> Example:
        ids, labels, length = self.spans[index].item()
        return Example(self.values[ids : ids + length], self.values[labels : labels + length])

    def __iter__(self) -> Iterator[Example]:
        """A pass through the map would leave the whole file counted as this process's memory."""
        if self.read is None:
            yield from (self[index] for index in range(len(self)))
            return
        for span in self.spans:
            ids, labels, length = span.item()
            input_ids = self.read(ids, length)
            yield Example(input_ids, input_ids if labels == ids else self.read(labels, length))

    def select(self, which: np.ndarray) -> "Documents":
        return Documents(self.values, self.spans[which], self.read)


@dataclass(frozen=True)
class RowBatch:
    """Rows as the model takes them: int32 arrays of [rows, seq_len], with padding only at a row's end."""

    tokens: np.ndarray  # 0 at padding
    targets: np.ndarray  # the token that this position must predict, or IGNORE
    positions: np.ndarray  # from 0 in each document, and in the padding
    lengths: np.ndarray  # the length of this position's document, 0 at padding
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # [rows, seq_len, ...], for the objective
    terms: int | None = None  # What the loss is divided by, where that is not the number of targets.


def padding(rows: int, seq_len: int) -> RowBatch:
    tokens, lengths = np.zeros((2, rows, seq_len), dtype=np.int32)
    positions = np.tile(np.arange(seq_len, dtype=np.int32), (rows, 1))
    return RowBatch(tokens, np.full_like(tokens, IGNORE), positions, lengths)


Annotation = Callable[[np.ndarray, RowBatch], RowBatch]  # Gives the rows at some indices their columns.


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Rows:
    """Packed rows: documents in the order of their rows, and how many each row holds."""

    def __init__(
        self,
        documents: Documents,
        documents_per_row: np.ndarray,
        seq_len: int,
        measured: tuple[str, str, int] | None = None,
    ) -> None:
        """`measured` is the digest, the summary and the most targets in a row, where they are known."""
        self.documents, self.documents_per_row, self.seq_len = documents, documents_per_row, seq_len
        self.longest_document = int(documents.spans["length"].max())
        self._first_document = np.concatenate([[0], np.cumsum(documents_per_row)])
        self.digest, self.summary, self.most_targets = measured or self._measure()  # Equal rows have one digest.
        self.notes: list[str] = []  # What reading did that the files do not show. They are among the warnings too.
        self.conversions: list[str] = []  # More such notes, which only a resume on other rows shows.
        self.warnings: list[str] = []
        self.losses: dict[str, Any] = {}  # What the row length cuts or leaves out: `warnings`, and `examples`.
        self.skipped: list[dict[str, str]] = []  # The place and the cause of each record that was invalid.
        self.stop_tokens: list[int] = []  # Those that text and last answers end with. Token ids do not tell.
        self.source_names = ["data"]
        self.sources: np.ndarray | None = None  # For each document, an index of those, where there are several.
        self.shares: list[str] = []  # What each source makes up, where options mix them.
        self.rejected: np.ndarray | None = None  # For each document of preference data, whether it is that side's.
        self.annotation: Annotation | None = None

    def __len__(self) -> int:
        return len(self.documents_per_row)

    @property
    def row_lengths(self) -> np.ndarray:
        return np.add.reduceat(self.documents.spans["length"], self._first_document[:-1], dtype=np.int64)

    def _measure(self) -> tuple[str, str, int]:
        # Checkpoints hold the digest, so the bytes that go into it must stay as they are.
        digest = hashlib.sha256(self.documents_per_row.tobytes() + self.documents.spans["length"].tobytes())
        for document in self.documents:
            digest.update(document.input_ids.data)
        counts, no_target = np.zeros(len(self.documents), np.int64), np.int32(IGNORE).tobytes()
        for index, document in enumerate(self.documents):
            shifted = document.labels[1:]
            digest.update(shifted.tobytes() + no_target)
            counts[index] = np.count_nonzero(shifted != IGNORE)
        tokens, targets = int(self.row_lengths.sum()), int(counts.sum())
        summary = (
            f"{counted(tokens, 'token')} and {counted(targets, 'target')} in {counted(len(self), 'row')} "
            f"of {self.seq_len}, {tokens / (len(self) * self.seq_len):.1%} full"
        )
        return digest.hexdigest(), summary, int(np.add.reduceat(counts, self._first_document[:-1]).max())

    def placed(self, indices: np.ndarray) -> Iterator[tuple[int, int, slice]]:
        """Each document in `take(indices)`: its index, its row there, and its positions in that row."""
        for slot, row in enumerate(np.asarray(indices).tolist()):
            used = 0
            for index in range(*self._first_document[row : row + 2]) if row != -1 else ():
                length = int(self.documents.spans["length"][index])
                yield index, slot, slice(used, used + length)
                used += length

    def take_sources(self, indices: np.ndarray) -> np.ndarray:
        """The source of each position in `take(indices)`, and 0 at padding."""
        found = np.zeros((len(indices), self.seq_len), dtype=np.int32)
        if self.sources is not None:
            for index, slot, span in self.placed(indices):
                found[slot, span] = self.sources[index]
        return found

    def take(self, indices: np.ndarray) -> RowBatch:
        """The rows at `indices`. Index -1 gives a row of padding."""
        if missing := [row for row in np.asarray(indices).tolist() if not -1 <= row < len(self)]:
            raise IndexError(f"There is no row {missing[0]} among {len(self)}.")
        batch, ramp = padding(len(indices), self.seq_len), np.arange(self.seq_len, dtype=np.int32)
        ends = {}
        for index, slot, span in self.placed(indices):
            document, ends[slot] = self.documents[index], span.stop
            batch.tokens[slot, span] = document.input_ids
            batch.targets[slot, span.start : span.stop - 1] = document.labels[1:]
            batch.positions[slot, span] = ramp[: len(document)]
            batch.lengths[slot, span] = len(document)
        for slot, end in ends.items():
            batch.positions[slot, end:] = ramp[: self.seq_len - end]
        return self.annotation(indices, batch) if self.annotation else batch
