"""Packed sequences, and the batches of arrays that a step takes from them."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.data.read.notes import Skipped, counted
from headrace.data.schemas.kinds import IGNORE
from headrace.data.tokenize.documents import Documents


@dataclass(frozen=True)
class PackedBatch:
    """Sequences as the model takes them: int32 arrays of [batch, seq_len], with padding only at a sequence's end."""

    tokens: np.ndarray  # 0 at padding
    targets: np.ndarray  # the token that this position must predict, or IGNORE
    positions: np.ndarray  # from 0 in each document, and in the padding
    lengths: np.ndarray  # the length of this position's document, 0 at padding
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # [batch, seq_len, ...], for the objective
    terms: int | None = None  # What the loss is divided by, where that is not the number of targets.


def padding(rows: int, seq_len: int) -> PackedBatch:
    tokens, lengths = np.zeros((2, rows, seq_len), dtype=np.int32)
    positions = np.tile(np.arange(seq_len, dtype=np.int32), (rows, 1))
    return PackedBatch(tokens, np.full_like(tokens, IGNORE), positions, lengths)


Annotation = Callable[[np.ndarray, PackedBatch], PackedBatch]  # Adds `columns` to the batch at those indices.


@dataclass(frozen=True)
class DataReport:
    """The messages about packed sequences: what reading, tokenising and packing changed or left out."""

    notes: list[str] = field(default_factory=list)  # Changes that the files do not show. They are in `warnings` too.
    conversions: list[str] = field(default_factory=list)  # More such notes, which only a resume on other data shows.
    warnings: list[str] = field(default_factory=list)
    truncations: dict[str, Any] = field(
        default_factory=dict
    )  # What --seq-len cuts or leaves out: `warnings`, `examples`.
    skipped: list[Skipped] = field(default_factory=list)
    shares: list[str] = field(default_factory=list)  # A line for each source, where options mix them.


class PackedSequences:
    """Documents in the order of their sequences, and how many each sequence holds."""

    def __init__(
        self,
        documents: Documents,
        documents_per_sequence: np.ndarray,
        seq_len: int,
        measured: tuple[str, str, int] | None = None,
    ) -> None:
        """Measures the digest, the summary and the most targets in a sequence, unless `measured` has them."""
        self.documents = documents
        self.documents_per_sequence = documents_per_sequence
        self.seq_len = seq_len
        self.longest_document = int(documents.spans["length"].max())
        self._first_document = np.concatenate([[0], np.cumsum(documents_per_sequence)])
        self.digest, self.summary, self.most_targets = measured or self._measure()  # Equal sequences have one digest.
        self.report = DataReport()
        self.stop_tokens: list[int] = []  # They end texts and last answers. Unknown for pre-tokenised data.
        self.source_names = ["data"]
        self.sources: np.ndarray | None = None  # Each document's index in `source_names`, if there are several.
        self.rejected: np.ndarray | None = None  # In preference data, whether each document is a rejected side.
        self.annotation: Annotation | None = None

    def __len__(self) -> int:
        return len(self.documents_per_sequence)

    @property
    def sequence_lengths(self) -> np.ndarray:
        return np.add.reduceat(self.documents.spans["length"], self._first_document[:-1], dtype=np.int64)

    def _measure(self) -> tuple[str, str, int]:
        # Checkpoints hold the digest, so the bytes that go into it must stay as they are.
        digest = hashlib.sha256(self.documents_per_sequence.tobytes() + self.documents.spans["length"].tobytes())
        for document in self.documents:
            digest.update(document.input_ids.data)
        counts = np.zeros(len(self.documents), np.int64)
        no_target = np.int32(IGNORE).tobytes()
        for index, document in enumerate(self.documents):
            shifted = document.labels[1:]
            digest.update(shifted.tobytes() + no_target)
            counts[index] = np.count_nonzero(shifted != IGNORE)
        tokens = int(self.sequence_lengths.sum())
        targets = int(counts.sum())
        summary = (
            f"{counted(tokens, 'token')} and {counted(targets, 'target')} in {counted(len(self), 'row')} "
            f"of {self.seq_len}, {tokens / (len(self) * self.seq_len):.1%} full"
        )
        return digest.hexdigest(), summary, int(np.add.reduceat(counts, self._first_document[:-1]).max())

    def placed(self, indices: np.ndarray) -> Iterator[tuple[int, int, slice]]:
        """Yields each document in `take(indices)`: its index, its sequence in that batch, and its positions there."""
        for sequence, row in enumerate(np.asarray(indices).tolist()):
            used = 0
            for index in range(*self._first_document[row : row + 2]) if row != -1 else ():
                length = int(self.documents.spans["length"][index])
                yield index, sequence, slice(used, used + length)
                used += length

    def take_sources(self, indices: np.ndarray) -> np.ndarray:
        """The source of each position in `take(indices)`, and 0 at padding."""
        sources = np.zeros((len(indices), self.seq_len), dtype=np.int32)
        if self.sources is not None:
            for index, sequence, positions in self.placed(indices):
                sources[sequence, positions] = self.sources[index]
        return sources

    def take(self, indices: np.ndarray) -> PackedBatch:
        """The sequences at `indices`. Index -1 gives one of padding."""
        missing = [row for row in np.asarray(indices).tolist() if not -1 <= row < len(self)]
        if missing:
            raise IndexError(f"There is no row {missing[0]} among {len(self)}.")
        batch = padding(len(indices), self.seq_len)
        ramp = np.arange(self.seq_len, dtype=np.int32)
        ends = {}
        for index, sequence, positions in self.placed(indices):
            document = self.documents[index]
            ends[sequence] = positions.stop
            batch.tokens[sequence, positions] = document.input_ids
            batch.targets[sequence, positions.start : positions.stop - 1] = document.labels[1:]
            batch.positions[sequence, positions] = ramp[: len(document)]
            batch.lengths[sequence, positions] = len(document)
        for sequence, end in ends.items():
            batch.positions[sequence, end:] = ramp[: self.seq_len - end]
        return self.annotation(indices, batch) if self.annotation else batch
