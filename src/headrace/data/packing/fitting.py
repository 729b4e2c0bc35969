"""Makes each example fit a sequence, by splitting or truncating it, and keeps account of what that loses."""

from collections import Counter

import numpy as np

from headrace.base.sharing import Sharing
from headrace.data.chat.warnings import CONVERSIONS, NOTES, WARNINGS, RecordWarning
from headrace.data.packing.forests import pack_forests
from headrace.data.packing.sequences import PackedSequences
from headrace.data.read.notes import counted
from headrace.data.schemas.kinds import IGNORE
from headrace.data.tokenize.corpus import Corpus
from headrace.data.tokenize.documents import SPAN
from headrace.errors import UserError

_MOST_COPIES = 2**22  # Packing takes about 100 bytes for each document.
_ANY_DATA_WEIGHT = 16  # Larger data may still have weights up to this.


def check_copies(repeats: np.ndarray) -> None:
    """Refuses weights that would fill the memory with copies. `repeats` says how often each document is wanted."""
    documents = int(np.count_nonzero(repeats))
    total = int(repeats.sum())
    limit = max(_MOST_COPIES, _ANY_DATA_WEIGHT * documents)
    if total > limit:
        raise UserError(
            f"--data-weights makes {total:,} documents of {documents:,}, and the limit for this data is {limit:,}. "
            f"Divide the weights by {-(-total // limit):,} or more, and give more --epochs instead."
        )


class Fit:
    """The documents that the examples become, in their order: each fits a sequence and has a target."""

    def __init__(self, corpus: Corpus, copies: np.ndarray, seq_len: int) -> None:
        """Fits each example, as often as `copies` says. The warnings count it once."""
        self._corpus = corpus
        self.chosen = copies > 0
        self._seq_len = seq_len
        self.split = 0  # examples
        self.groups: np.ndarray | None = None  # The sizes of runs of documents that must share a sequence.
        self.warnings: list[str] = []
        self.truncations: list[str] = []  # The warnings that a larger --seq-len would avoid.
        self._shape(copies)
        self.warnings += self._tell(WARNINGS)
        self.notes = self._tell(NOTES)  # What tokenising did that the records do not show.
        self.conversions = self._tell(CONVERSIONS)

        kinds = corpus.entries["kind"]
        self.forms: Counter[str] = Counter()
        for kind, count in zip(corpus.kinds, np.bincount(kinds[np.unique(self.examples)]).tolist(), strict=False):
            self.forms += {kind.form: count}
        present = [corpus.kinds[kind] for kind in np.flatnonzero(np.bincount(kinds[self.chosen]))]
        self.stop_tokens = sorted({token for kind in present for token in kind.stop_tokens})

    def pack(self, seed: int, most_per_row: int | None, sharing: Sharing | None) -> PackedSequences:
        return pack_forests(self.documents, self._seq_len, seed, sharing, self._records(), most_per_row)

    def _records(self) -> np.ndarray:
        """A number for each document, which is equal for those of one copy of a record, but for a text's pieces."""
        spans = self.documents.spans
        index = np.arange(len(spans))
        copy = index - np.searchsorted(spans["ids"], spans["ids"])
        is_whole = spans["length"] == self._corpus.entries["length"][self.examples]
        is_piece = ~is_whole & ~self._corpus.answered[self.examples]
        return np.where(is_piece, -1 - index, self._corpus.records[self.examples] * (copy.max() + 1) + copy)

    def _shape(self, copies: np.ndarray) -> None:
        """Sets `documents` and `examples`."""
        corpus = self._corpus
        chosen = self.chosen
        seq_len = self._seq_len
        lengths, first_target, kinds = (corpus.entries[name] for name in ("length", "first_target", "kind"))
        splittable = np.array([kind.splittable for kind in corpus.kinds], dtype=bool)[kinds]
        useful = chosen & (first_target > 0)
        too_long = useful & (lengths > seq_len)
        no_room = too_long & ~splittable & (first_target >= seq_len)

        split = too_long & splittable
        spans, examples = self._pieces(np.where(split, -(-lengths // seq_len), useful & ~no_room))
        # A tail of one token never has a target, and is not worth a warning.
        keep = spans["length"] > 1
        lost_piece = np.zeros_like(chosen)
        doubtful = np.flatnonzero(keep & split[examples] & (spans["labels"] != spans["ids"]))
        for index, piece in zip(doubtful, corpus.documents(spans[doubtful]), strict=True):
            if not piece.has_target:
                keep[index] = False
                lost_piece[examples[index]] = True
        repeats = keep * copies[examples].astype(np.int64)
        check_copies(repeats)
        self.documents = corpus.documents(np.repeat(spans, repeats))
        self.examples = np.repeat(examples, repeats)  # that each document comes from
        self.split = int(np.count_nonzero(split))

        self._warn(
            too_long & ~splittable & ~no_room,
            "Cut {examples} short at {seq_len} tokens, since a chat or pair is never split (first: {first}); "
            "--seq-len {longest} would keep everything.",
        )
        self._warn(
            no_room,
            "Left out {examples} whose prompt leaves no room for the answer in {seq_len} tokens (first: {first}); "
            "--seq-len {longest} would keep everything.",
        )
        self._warn(
            chosen & ~useful,
            "Left out {examples} with nothing to predict (first: {first}); an example needs an answer, "
            f"or a token after its first whose label is not {IGNORE}.",
        )
        self._warn(
            lost_piece,
            "Split {examples} into pieces and left out those without a target (first: {first}); "
            "--seq-len {longest} would keep everything.",
        )

    def _pieces(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The spans of each example's first `counts` pieces, and the example of each."""
        entries = self._corpus.entries
        examples = np.repeat(np.arange(len(counts)), counts)
        offsets = (np.arange(len(examples)) - (np.cumsum(counts) - counts)[examples]) * self._seq_len
        spans = np.empty(len(examples), SPAN)
        spans["ids"] = entries["ids"][examples] + offsets
        spans["labels"] = entries["labels"][examples] + offsets
        spans["length"] = np.minimum(entries["length"][examples] - offsets, self._seq_len)
        if self._corpus.images:  # An example with images is never split, and has no target within one.
            spans["length"] = self._corpus.images.before_cut_images(spans["ids"] + spans["length"]) - spans["ids"]
        return spans, examples

    def _warn(self, affected: np.ndarray, sentence: str, noun: str = "example") -> None:
        count = int(np.count_nonzero(affected))
        if count:
            first = self._corpus.place(int(affected.argmax()))
            longest = self._corpus.needed_lengths[affected].max()
            self.warnings.append(
                sentence.format(examples=counted(count, noun), first=first, longest=longest, seq_len=self._seq_len)
            )
            if "--seq-len" in sentence:
                if self._corpus.images:
                    self.warnings[-1] += " A lower --max-image-tokens would make images shorter."
                self.truncations.append(self.warnings[-1])

    def _tell(self, sentences: dict[RecordWarning, tuple[str, str]]) -> list[str]:
        """Counts the records that have each remark."""
        entries = self._corpus.entries
        told = []
        for remark, (noun, sentence) in sentences.items():
            remarked = np.array([remark in kind.warnings for kind in self._corpus.kinds], dtype=bool)
            if not remarked.any():
                continue
            records = np.flatnonzero(self.chosen & remarked[entries["kind"]] & (entries["part"] == 0))
            if len(records):
                told.append(sentence.format(count=counted(len(records), noun), first=self._corpus.place(records[0])))
        return told
