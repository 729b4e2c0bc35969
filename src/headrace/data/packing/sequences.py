"""Packed sequences, and the batches of arrays that a step takes from them."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.data.packing.order import Batches, Order, steps_per_epoch
from headrace.data.read.notes import Skipped, counted
from headrace.data.schemas.kinds import IGNORE, Example
from headrace.data.tokenize.documents import Documents, tokens_among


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


def describe_fill(tokens: int, targets: int, rows: int, seq_len: int) -> str:
    return (
        f"{counted(tokens, 'token')} and {counted(targets, 'target')} in {counted(rows, 'row')} "
        f"of {seq_len}, {tokens / (rows * seq_len):.1%} full"
    )


class Rows(ABC):
    """The sequences that training or evaluation reads: packed records, a .bin corpus, or several of those joined."""

    seq_len: int
    tokens: int  # of all documents
    longest_document: int
    most_targets: int  # in a sequence
    one_per_row: bool  # True if no sequence has two documents.
    digest: str  # Equal sequences have one digest.
    summary: str
    report: DataReport
    stop_tokens: list[int]  # They end texts and last answers. Unknown for pre-tokenised data.
    source_names: list[str]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: np.ndarray) -> PackedBatch:
        """The sequences at `indices`. Index -1 gives one of padding."""

    @abstractmethod
    def take_sources(self, indices: np.ndarray) -> np.ndarray:
        """The index in `source_names` of each token in `take(indices)`."""

    @abstractmethod
    def documents_in(self, row: int) -> list[Example]: ...

    @abstractmethod
    def tokens_among(self, candidates: Sequence[int], vocab_size: int) -> list[int]:
        """The `candidates` that the documents use."""

    @property
    def packed(self) -> list["PackedSequences"]:
        """The parts that are packed from records. Only those list their documents, and take an annotation."""
        return []

    @property
    def usual_row_tokens(self) -> float:
        return self.tokens / len(self)

    def order(self, batch_size: int, seed: int) -> Batches:
        return Order(len(self), batch_size, seed)

    def steps_for(self, tokens: int, batch_size: int) -> int:
        """The steps that take this many tokens, without padding."""
        epochs, rest = divmod(tokens, self.tokens)
        in_last_epoch = math.ceil(round(rest / (batch_size * self.usual_row_tokens), 6))
        return epochs * steps_per_epoch(len(self), batch_size) + in_last_epoch


class PackedSequences(Rows):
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
        self.tokens = int(documents.spans["length"].sum(dtype=np.int64))
        self.one_per_row = bool(documents_per_sequence.max() == 1)
        self.longest_document = int(documents.spans["length"].max())
        self._first_document = np.concatenate([[0], np.cumsum(documents_per_sequence)])
        self.digest, self.summary, self.most_targets = measured or self._measure()
        self.report = DataReport()
        self.stop_tokens = []
        self.source_names = ["data"]
        self.sources: np.ndarray | None = None  # Each document's index in `source_names`, if there are several.
        self.rejected: np.ndarray | None = None  # In preference data, whether each document is a rejected side.
        self.annotation: Annotation | None = None

    def __len__(self) -> int:
        return len(self.documents_per_sequence)

    @property
    def packed(self) -> list["PackedSequences"]:
        return [self]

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
        summary = describe_fill(self.tokens, int(counts.sum()), len(self), self.seq_len)
        return digest.hexdigest(), summary, int(np.add.reduceat(counts, self._first_document[:-1]).max())

    def placed(self, indices: np.ndarray) -> Iterator[tuple[int, int, slice]]:
        """Yields each document in `take(indices)`: its index, its sequence in that batch, and its positions there."""
        for sequence, row in enumerate(np.asarray(indices).tolist()):
            used = 0
            for index in range(*self._first_document[row : row + 2]) if row != -1 else ():
                length = int(self.documents.spans["length"][index])
                yield index, sequence, slice(used, used + length)
                used += length

    def documents_in(self, row: int) -> list[Example]:
        return [self.documents[index] for index in range(*self._first_document[row : row + 2])]

    def tokens_among(self, candidates: Sequence[int], vocab_size: int) -> list[int]:
        return tokens_among(self.documents, candidates, vocab_size)

    def take_sources(self, indices: np.ndarray) -> np.ndarray:
        sources = np.zeros((len(indices), self.seq_len), dtype=np.int32)
        if self.sources is not None:
            for index, sequence, positions in self.placed(indices):
                sources[sequence, positions] = self.sources[index]
        return sources

    def take(self, indices: np.ndarray) -> PackedBatch:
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
