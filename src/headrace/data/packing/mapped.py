"""Rows from Megatron's .bin files, which are never packed: row n is simply the n-th stretch of `seq_len` tokens.

A document that passes a row's end goes on in the next row, as a piece with positions of its own. The last token before
the cut has the first one after it as its target, so each token but a document's first is predicted exactly once.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from headrace.data.cache.keys import key
from headrace.data.packing.sequences import DataReport, PackedBatch, Rows, describe_fill, padding
from headrace.data.read.megatron import Shard
from headrace.data.read.notes import counted
from headrace.data.schemas.kinds import IGNORE, Example
from headrace.errors import UserError

_SPLIT = (0, 4)  # A spawn key of the seed, beside those in mixture.py.
_HELD_OUT_RUNS = 64  # A corpus is often sorted by topic or date, so its end alone would be no fair sample.
_READERS = 16  # threads. A network file system takes a millisecond or more to answer each read.
_SAMPLED_ROWS = 1024


class Stream(NamedTuple):
    """Stretches of a corpus that are read one after the other. Each one starts a document."""

    spans: np.ndarray  # [stretches, 2]: starts and stops, in tokens of the shards laid end to end
    documents: int


class MappedCorpus:
    """The shards of one entry of --data, laid end to end. `name` is the entry."""

    def __init__(self, name: str, shards: Sequence[Shard]) -> None:
        self.name = name
        self.shards = shards
        self._tokens_before = np.cumsum([0, *(shard.tokens for shard in shards)])
        self._documents_before = np.cumsum([0, *(shard.documents for shard in shards)])
        self.tokens = int(self._tokens_before[-1])
        self.documents = int(self._documents_before[-1])
        self.longest_document = max(shard.longest_document for shard in shards)
        if self.tokens == self.documents:
            raise UserError(f"There is no target in {name}, since no document has two tokens. Leave it out.")

    @property
    def notes(self) -> list[str]:
        joined = [shard.path for shard in self.shards if shard.joins_sequences]
        sentence = "Joined the sequences of each document in {}, as the index groups them (first: {})."
        return [sentence.format(counted(len(joined), "file"), joined[0])] if joined else []

    def read(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yields the ids of each document, or piece of one, from `start` to `stop`."""
        for number, first, last in _overlaps(self._tokens_before, start, stop):
            yield from self.shards[number].read(first, last)

    def stream(self, fraction: float | None, seed: int, held: bool) -> Stream:
        """The documents to train on, or the `fraction` of them that is held out, which is at least one."""
        if not fraction:
            return Stream(np.array([[0, self.tokens]]), self.documents)
        if self.documents == 1:
            cut = self.tokens - round(fraction * self.tokens)
            cuts = [cut, self.tokens]
            documents = 1
        else:
            count = max(round(fraction * self.documents), 1)
            cuts = [self.start_of(document) for document in _held_out_runs(self.documents, count, seed)]
            documents = count if held else self.documents - count
        spans = np.reshape(cuts if held else [0, *cuts, self.tokens], (-1, 2))
        if np.diff(spans).sum() <= documents:
            remedy = "evaluate. Give a larger" if held else "train on. Give a smaller"
            raise UserError(
                f"--eval-split {fraction} leaves nothing of {self.name} to {remedy} fraction, or more data."
            )
        return Stream(spans, documents)

    def start_of(self, document: int) -> int:
        """The position of a document's first token. One past the last document is at the end."""
        if document == self.documents:
            return self.tokens
        number, first, _ = next(_overlaps(self._documents_before, document, document + 1))
        return int(self._tokens_before[number]) + self.shards[number].start_of(first)


def _held_out_runs(documents: int, count: int, seed: int) -> Iterator[int]:
    """Yields the start and the stop of runs that have `count` documents in all: one from each part of the corpus."""
    runs = min(count, _HELD_OUT_RUNS)
    draws = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=_SPLIT)).random_raw(runs).tolist()
    held = [run * count // runs for run in range(runs + 1)]  # documents before each part
    trained = [run * (documents - count) // runs for run in range(runs + 1)]
    for run, draw in enumerate(draws):
        trained_before = trained[run] + draw % (trained[run + 1] - trained[run] + 1)
        yield from (trained_before + held[run], trained_before + held[run + 1])


def _overlaps(bounds: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yields each interval of `bounds` that the range meets, and the overlap as counted from the interval's start."""
    while start < stop:
        number = int(np.searchsorted(bounds, start, side="right")) - 1
        opening, closing = bounds[number : number + 2].tolist()
        yield number, start - opening, min(stop, closing) - opening
        start = closing


class MappedRows(Rows):
    """The rows of a stream. All are full but the last, and they take no memory until a batch reads them."""

    def __init__(self, corpus: MappedCorpus, stream: Stream, seq_len: int) -> None:
        self.corpus = corpus
        self._spans = stream.spans
        self._tokens_before = np.cumsum([0, *np.diff(stream.spans)[:, 0]])
        self.tokens = int(self._tokens_before[-1])
        self.seq_len = seq_len
        self.longest_document = min(corpus.longest_document, seq_len)
        self.one_per_row = stream.documents == 1
        self.most_targets = seq_len
        self.digest = key([shard.digest for shard in corpus.shards], stream.spans.tolist(), seq_len)
        fill = describe_fill(self.tokens, self.tokens - stream.documents, len(self), seq_len)
        self.summary = f"{counted(stream.documents, 'document')} in {counted(len(corpus.shards), '.bin file')}: {fill}"
        self.report = DataReport(notes=corpus.notes, warnings=corpus.notes)
        self.stop_tokens = []
        self.source_names = [corpus.name]

    def __len__(self) -> int:
        return -(-self.tokens // self.seq_len)

    @property
    def usual_row_tokens(self) -> float:
        return self.seq_len

    def read(self, row: int) -> tuple[list[np.ndarray], int]:
        """The ids of a row's documents and pieces, and the id with which the last goes on, or else IGNORE."""
        if not 0 <= row < len(self):
            raise IndexError(f"There is no row {row} among {len(self)}.")
        start = row * self.seq_len
        stop = min(start + self.seq_len + 1, self.tokens)
        pieces: list[np.ndarray] = []
        for number, first, last in _overlaps(self._tokens_before, start, stop):
            offset = int(self._spans[number, 0])
            pieces += self.corpus.read(offset + first, offset + last)
        next_id = IGNORE
        if stop - start > self.seq_len:
            last_piece = pieces.pop()
            if len(last_piece) > 1:  # Otherwise the next row starts a document.
                pieces.append(last_piece[:-1])
                next_id = int(last_piece[-1])
        return pieces, next_id

    def documents_in(self, row: int) -> list[Example]:
        return [Example(ids, ids) for ids in self.read(row)[0]]

    def take(self, indices: np.ndarray) -> PackedBatch:
        batch = padding(len(indices), self.seq_len)
        sequences = np.flatnonzero(np.asarray(indices) != -1)
        with ThreadPoolExecutor(_READERS) as pool:
            rows = list(pool.map(self.read, np.asarray(indices)[sequences].tolist()))
        for sequence, (pieces, next_id) in zip(sequences, rows, strict=True):
            lengths = np.array([len(piece) for piece in pieces])
            ends = np.cumsum(lengths)
            used = ends[-1]
            batch.tokens[sequence, :used] = np.concatenate(pieces)
            batch.targets[sequence, :-1] = batch.tokens[sequence, 1:]
            batch.targets[sequence, ends - 1] = IGNORE
            batch.targets[sequence, used:] = IGNORE
            batch.targets[sequence, -1] = next_id
            batch.lengths[sequence, :used] = np.repeat(lengths, lengths)
            batch.positions[sequence, :used] -= np.repeat(ends - lengths, lengths)
            batch.positions[sequence, used:] -= used
        return batch

    def take_sources(self, indices: np.ndarray) -> np.ndarray:
        return np.zeros((len(indices), self.seq_len), dtype=np.int32)

    def tokens_among(self, candidates: Sequence[int], vocab_size: int) -> list[int]:
        """The `candidates` that occur in evenly spaced rows. To look at all would be to read the corpus whole."""
        seen: set[int] = set()
        for row in range(0, len(self), -(-len(self) // _SAMPLED_ROWS)):
            seen.update(np.intersect1d(np.concatenate(self.read(row)[0]), candidates).tolist())
        return sorted(seen)
