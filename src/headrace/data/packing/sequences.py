"""Packed sequences, and the batches of arrays that a step takes from them."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from headrace.base.images import Image, PlacedImage
from headrace.base.sharing import Sharing
from headrace.data.packing.order import BlendOrder, Source, Taken, steps_per_epoch
from headrace.data.packing.trees import branch_starts
from headrace.data.read.notes import Skipped, counted
from headrace.data.schemas.kinds import IGNORE, Example
from headrace.data.tokenize.documents import Documents, tokens_among


@dataclass(frozen=True)
class PackedBatch:
    """Sequences as the model takes them: int32 arrays of [batch, seq_len]. Each is a forest, in depth-first order."""

    tokens: np.ndarray  # 0 at padding
    targets: np.ndarray  # the token that this position must predict, or IGNORE
    positions: np.ndarray  # from 0 in each document, and in each run of padding
    lengths: np.ndarray  # the length of a document that has this position, 0 at padding
    shared: np.ndarray  # [batch], the tokens that documents share with an earlier one, which take no position
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # [batch, seq_len, ...], for the objective
    terms: int | None = None  # What the loss is divided by, where that is not the number of targets.
    # None, or for each sequence the images of all its documents. Those of a shared prefix come once for each.
    images: tuple[tuple[PlacedImage, ...], ...] = ()

    @property
    def input_tokens(self) -> int:
        """The tokens of all documents, each counted whole."""
        return int(np.count_nonzero(self.lengths) + self.shared.sum())

    @property
    def computed_tokens(self) -> int:
        """The positions up to each sequence's last token, with any padding that aligns a branch."""
        return int(np.where(self.lengths > 0, np.arange(self.lengths.shape[1]) + 1, 0).max(1).sum())

    def select(self, sequences: slice) -> "PackedBatch":
        """Some of the sequences. `terms` counts for the whole batch, and is left out."""
        grids: dict[str, Any] = {name: x[sequences] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        columns = {name: x[sequences] for name, x in self.columns.items()}
        return PackedBatch(**grids, columns=columns, images=self.images[sequences])


def padding(rows: int, seq_len: int) -> PackedBatch:
    tokens, lengths = np.zeros((2, rows, seq_len), dtype=np.int32)
    positions = np.tile(np.arange(seq_len, dtype=np.int32), (rows, 1))
    return PackedBatch(tokens, np.full_like(tokens, IGNORE), positions, lengths, np.zeros(rows, np.int64))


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


class Measures(NamedTuple):
    """The attributes of `Rows` that take a pass over all documents."""

    digest: str
    summary: str
    most_targets: int
    largest_image: int
    image_share: float


def describe_images(features: Sequence[int]) -> str:
    """A sentence to add to a summary, given each image's features. It is empty without images."""
    if not len(features):
        return ""
    return f". {counted(len(features), 'image')} of up to {counted(max(features), 'token')}, {sum(features):,} in all"


def describe_fill(tokens: int, targets: int, rows: int, seq_len: int, shared: int = 0) -> str:
    distinct = tokens - shared
    saving = f"; shared prefixes leave {distinct:,} tokens to compute, {tokens / distinct:.2f} times fewer"
    return (
        f"{counted(tokens, 'token')} and {counted(targets, 'target')} in {counted(rows, 'row')} "
        f"of {seq_len}, {distinct / (rows * seq_len):.1%} full{saving if shared else ''}"
    )


class Rows(ABC):
    """The sequences that training or evaluation reads: packed records, a .bin corpus, or several of those joined."""

    seq_len: int
    tokens: int  # of all documents
    longest_document: int
    most_targets: int  # in a sequence
    one_per_row: bool  # True if no sequence has two documents.
    branch_multiple = 0  # Branches start at multiples of it. With 0, no document shares a token.
    largest_image = 0  # in features. With 0 there are no images, and the vision tower is not loaded.
    image_share = 0.0  # of the tokens, whose embeddings are an image's features
    has_shares = False  # With them, the sources' turns run on from one epoch into the next, and no batch is padded.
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
        """The index in `source_names` of each token in `take(indices)` that has a target."""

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
    def distinct_tokens(self) -> int:
        """The tokens of all documents, with each shared one counted once."""
        return self.tokens - sum(int(rows.shared.sum()) for rows in self.packed)

    @property
    def usual_row_tokens(self) -> float:
        return self.tokens / len(self)

    @property
    def turn_takers(self) -> list[Source]:
        """The parts that are each shuffled by themselves, and take turns in the order."""
        return [Source(self.digest, len(self))]

    def images_in(self, indices: np.ndarray) -> list[Image]:
        """The images of the sequences at `indices`, in order."""
        rows = [row for row in np.asarray(indices).tolist() if row >= 0] if self.largest_image else []
        return [x.image for row in rows for document in self.documents_in(row) for x in document.images]

    def order(self, batch_size: int, seed: int, taken: Taken | None = None) -> BlendOrder:
        return BlendOrder(self.turn_takers, batch_size, seed, pads=not self.has_shares, taken=taken)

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
        shared: np.ndarray | None = None,
        sharing: Sharing | None = None,
        measured: Measures | None = None,
    ) -> None:
        """`shared` has the tokens that each document shares with the one before, by the rule `sharing`.

        It passes over all documents, unless their `Measures` are given.
        """
        self.documents = documents
        self.documents_per_sequence = documents_per_sequence
        self.seq_len = seq_len
        self.shared = np.zeros(len(documents), np.int64) if shared is None else shared
        self.sharing = sharing
        self.branch_multiple = sharing.multiple if sharing and self.shared.any() else 0
        self.tokens = int(documents.spans["length"].sum(dtype=np.int64))
        self.one_per_row = bool(documents_per_sequence.max() == 1)
        self.longest_document = int(documents.spans["length"].max())
        self._first_document = np.concatenate([[0], np.cumsum(documents_per_sequence)])
        self.measures = measured or self._measure()
        self.digest, self.summary, self.most_targets, self.largest_image, self.image_share = self.measures
        self.report = DataReport()
        self.stop_tokens = []
        self.source_names = ["data"]
        self.sources: np.ndarray | None = None  # Each document's index in `source_names`, if there are several.
        self.rejected: np.ndarray | None = None  # In preference data, whether each document is a rejected side.
        self.pairs: np.ndarray | None = None  # In preference data, a number that the documents of one pair have alone.
        self.origins = np.empty(0, np.int64)  # Each document's index in what the packer was given. It is not cached.
        self.largest_tree = 0  # The places that a sequence needs to hold any record's trees whole.
        self.annotation: Annotation | None = None

    def __len__(self) -> int:
        return len(self.documents_per_sequence)

    @property
    def packed(self) -> list["PackedSequences"]:
        return [self]

    @property
    def sequence_lengths(self) -> np.ndarray:
        """The distinct tokens of each sequence."""
        return np.add.reduceat(self.documents.spans["length"] - self.shared, self._first_document[:-1])

    def _measure(self) -> Measures:
        # Checkpoints hold the digest, so the bytes that go into it must stay as they are.
        digest = hashlib.sha256(self.documents_per_sequence.tobytes() + self.documents.spans["length"].tobytes())
        features = []
        computed = 0  # features, with each shared one counted once
        for document, shared in zip(self.documents, self.shared.data, strict=True):
            digest.update(document.input_ids.data)
            for image, places in document.images:
                digest.update(image.digest.encode())
                features.append(len(places))
                computed += int(np.count_nonzero(places >= shared))
        counts = np.zeros(len(self.documents), np.int64)
        no_target = np.int32(IGNORE).tobytes()
        for index, document in enumerate(self.documents):
            shifted = document.labels[1:]
            digest.update(shifted.tobytes() + no_target)
            counts[index] = np.count_nonzero(shifted != IGNORE)
        if self.branch_multiple:
            digest.update(np.append(self.shared, self.branch_multiple).tobytes())
        summary = describe_fill(self.tokens, int(counts.sum()), len(self), self.seq_len, int(self.shared.sum()))
        most_targets = int(np.add.reduceat(counts, self._first_document[:-1]).max())
        images = max(features, default=0), computed / self.distinct_tokens
        return Measures(digest.hexdigest(), summary + describe_images(features), most_targets, *images)

    def placed(self, indices: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yields each document in `take(indices)`: its index, its sequence in that batch, and its tokens' places."""
        for sequence, row in enumerate(np.asarray(indices).tolist()):
            if row == -1:
                continue
            first, stop = self._first_document[row : row + 2].tolist()
            lengths = self.documents.spans["length"][first:stop].tolist()
            shared = self.shared[first:stop].tolist()
            starts = branch_starts(lengths, shared, self.branch_multiple or 1)
            places = np.empty(0, np.int64)
            for index, length, count, start in zip(range(first, stop), lengths, shared, starts, strict=True):
                places = np.concatenate([places[:count], np.arange(start, start + length - count)])
                yield index, sequence, places

    def placed_targets(self, indices: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
        """As `placed`, with only the places that predict the document's targets. No two documents have one of them."""
        for index, sequence, places in self.placed(indices):
            yield index, sequence, places[:-1][self.documents[index].labels[1:] != IGNORE]

    def documents_in(self, row: int) -> list[Example]:
        return [self.documents[index] for index in range(*self._first_document[row : row + 2])]

    def tokens_among(self, candidates: Sequence[int], vocab_size: int) -> list[int]:
        return tokens_among(self.documents, candidates, vocab_size)

    def take_sources(self, indices: np.ndarray) -> np.ndarray:
        sources = np.zeros((len(indices), self.seq_len), dtype=np.int32)
        if self.sources is not None:
            for index, sequence, places in self.placed_targets(indices):
                sources[sequence, places] = self.sources[index]
        return sources

    def take(self, indices: np.ndarray) -> PackedBatch:
        missing = [row for row in np.asarray(indices).tolist() if not -1 <= row < len(self)]
        if missing:
            raise IndexError(f"There is no row {missing[0]} among {len(self)}.")
        batch = padding(len(indices), self.seq_len)
        ramp = np.arange(self.seq_len, dtype=np.int32)
        images: list[list[PlacedImage]] = [[] for _ in indices]
        for index, sequence, places in self.placed(indices):
            document = self.documents[index]
            shared = int(self.shared[index])
            batch.shared[sequence] += shared
            has_target = document.labels[1:] != IGNORE
            batch.targets[sequence, places[:-1][has_target]] = document.labels[1:][has_target]
            own = slice(places[-1] + 1 - (len(places) - shared), places[-1] + 1)
            batch.tokens[sequence, own] = document.input_ids[shared:]
            batch.positions[sequence, own] = ramp[shared : len(document)]
            batch.lengths[sequence, own] = len(document)
            images[sequence] += [PlacedImage(x.image, places[x.places]) for x in document.images]
        if any(images):
            batch = replace(batch, images=tuple(map(tuple, images)))
        is_padding = batch.lengths == 0
        padding_starts = np.maximum.accumulate(np.where(is_padding, 0, ramp + 1), axis=1)
        np.subtract(ramp, padding_starts, out=batch.positions, where=is_padding)
        return self.annotation(indices, batch) if self.annotation else batch
