"""Examples, the packed rows that hold them, and the arrays that a step takes from those rows."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

IGNORE = -100


@dataclass(frozen=True)
class Example:
    """One document, as two int32 arrays of equal length. Labels are unshifted, as in transformers."""

    input_ids: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.input_ids)

    def piece(self, start: int, stop: int) -> "Example":
        return Example(self.input_ids[start:stop], self.labels[start:stop])

    @property
    def has_target(self) -> bool:
        # Nothing comes before the first token, so its label is never predicted.
        return bool((self.labels[1:] != IGNORE).any())


@dataclass(frozen=True)
class RowBatch:
    """Rows as the model takes them: int32 arrays of [rows, seq_len], with padding only at a row's end."""

    tokens: np.ndarray  # 0 at padding
    targets: np.ndarray  # the token that this position must predict, or IGNORE
    positions: np.ndarray  # from 0 in each document, and in the padding
    lengths: np.ndarray  # the length of this position's document, 0 at padding


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Rows:
    """Packed rows, stored end to end without their padding."""

    def __init__(self, rows: Sequence[Sequence[Example]], seq_len: int) -> None:
        documents = [example for row in rows for example in row]
        self.seq_len = seq_len
        self.documents_per_row = np.array([len(row) for row in rows], dtype=np.int64)
        self._lengths = np.array([len(example) for example in documents], dtype=np.int32)
        self.longest_document = int(self._lengths.max())

        document_starts = np.concatenate([[0], np.cumsum(self._lengths, dtype=np.int64)])
        self._first_document = np.concatenate([[0], np.cumsum(self.documents_per_row)])
        self._first_token = document_starts[self._first_document]
        self._tokens = np.concatenate([example.input_ids for example in documents], dtype=np.int32)
        self._targets = np.concatenate([example.labels for example in documents], dtype=np.int32)
        self._targets[:-1] = self._targets[1:]
        self._targets[document_starts[1:] - 1] = IGNORE

        tokens, targets = len(self._tokens), int(np.count_nonzero(self._targets != IGNORE))
        self.summary = (
            f"{counted(tokens, 'token')} and {counted(targets, 'target')} in {counted(len(rows), 'row')} "
            f"of {seq_len}, {tokens / (len(rows) * seq_len):.1%} full"
        )
        self.warnings: list[str] = []
        self.stop_tokens: list[int] = []  # Those that text and last answers end with. Token ids do not tell.

    def __len__(self) -> int:
        return len(self.documents_per_row)

    @cached_property
    def digest(self) -> str:
        """Equal for equal rows."""
        digest = hashlib.sha256()
        for array in (self.documents_per_row, self._lengths, self._tokens, self._targets):
            digest.update(array.data)
        return digest.hexdigest()

    def take(self, indices: np.ndarray) -> RowBatch:
        """The rows at `indices`. Index -1 gives a row of padding."""
        shape = (len(indices), self.seq_len)
        tokens, positions, lengths = (np.zeros(shape, dtype=np.int32) for _ in range(3))
        targets = np.full(shape, IGNORE, dtype=np.int32)
        ramp = np.arange(self.seq_len, dtype=np.int32)
        for slot, row in enumerate(np.asarray(indices).tolist()):
            if not -1 <= row < len(self):
                raise IndexError(f"There is no row {row} among {len(self)}.")
            used = 0
            if row != -1:
                for length in self._lengths[self._first_document[row] : self._first_document[row + 1]].tolist():
                    positions[slot, used : used + length] = ramp[:length]
                    lengths[slot, used : used + length] = length
                    used += length
                start = self._first_token[row]
                tokens[slot, :used] = self._tokens[start : start + used]
                targets[slot, :used] = self._targets[start : start + used]
            positions[slot, used:] = ramp[: self.seq_len - used]
        return RowBatch(tokens, targets, positions, lengths)
