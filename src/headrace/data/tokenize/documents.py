"""Documents as spans of an array of tokens, and the special tokens that they hold."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from headrace.base.images import PlacedImage
from headrace.data.schemas.kinds import Example

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PIECE = 1 << 22  # values


# Where a document's ids and its labels start in an array of values, and how many there are of each.
SPAN = np.dtype([("ids", "<i8"), ("labels", "<i8"), ("length", "<i4")])


@dataclass(frozen=True)
class Documents:
    """Spans of an int32 array. Where that maps a file, `read(start, count)` copies values without mapping them."""

    values: np.ndarray
    spans: np.ndarray
    read: Callable[[int, int], np.ndarray] | None = None
    images: Callable[[int, np.ndarray], tuple[PlacedImage, ...]] | None = None  # of a document's start and ids

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> Example:
        ids, labels, length = self.spans[index].item()
        return self._example(ids, self.values[ids : ids + length], self.values[labels : labels + length])

    def __iter__(self) -> Iterator[Example]:
        return map(self.load, range(len(self)))

    def load(self, index: int) -> Example:
        """A document, for a pass over all. Through the map, that would leave the whole file counted as memory."""
        if self.read is None:
            return self[index]
        ids, labels, length = self.spans[index].item()
        input_ids = self.read(ids, length)
        return self._example(ids, input_ids, input_ids if labels == ids else self.read(labels, length))

    def select(self, which: np.ndarray) -> "Documents":
        return replace(self, spans=self.spans[which])

    def _example(self, start: int, input_ids: np.ndarray, labels: np.ndarray) -> Example:
        return Example(input_ids, labels, self.images(start, input_ids) if self.images else ())


def special_tokens(tokenizer: "PreTrainedTokenizerBase") -> set[int]:
    """The special tokens, with unmarked tags such as Qwen's <tool_call>, but no added words or spaces."""
    added = tokenizer.added_tokens_decoder.items()
    tags = {number for number, token in added if token.special or token.content[:1] in ("<", "[")}
    return tags.union(tokenizer.all_special_ids)


def tokens_among(documents: Documents, candidates: Iterable[int], vocab_size: int) -> list[int]:
    """The `candidates` that are an input or a label. The values also hold examples that are left out or held out."""
    spans = documents.spans
    values = documents.values
    starts = np.concatenate([spans["ids"], spans["labels"]])
    order = starts.argsort()
    ends = np.maximum.accumulate((starts + np.tile(spans["length"], 2))[order])
    starts = starts[order]
    unseen = np.zeros(vocab_size + 2, dtype=bool)  # Shifted by one, so that a negative label is clipped to no token.
    unseen[[token + 1 for token in candidates if token < vocab_size]] = True
    wanted = unseen.copy()
    for first in range(int(starts[0]), int(ends[-1]), _PIECE):
        count = min(_PIECE, int(ends[-1]) - first)
        shifted = (documents.read(first, count) if documents.read else values[first : first + count]) + 1
        places = np.flatnonzero(unseen.take(shifted, mode="clip"))
        inside = first + places < ends[starts.searchsorted(first + places, side="right") - 1]
        unseen[shifted[places[inside]]] = False
    return [int(token) - 1 for token in np.flatnonzero(wanted & ~unseen)]
