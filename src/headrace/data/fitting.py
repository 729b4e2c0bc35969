"""Makes each example fit a row, by splitting or cutting it, and keeps account of what that loses."""

from collections import Counter

import numpy as np

from headrace.data.corpus import Corpus
from headrace.data.rows import IGNORE, SPAN, counted


class Fit:
    """The documents that the `chosen` examples become, in their order: each fits a row and has a target."""

    def __init__(self, corpus: Corpus, chosen: np.ndarray, seq_len: int) -> None:
        self._corpus, self.chosen, self._seq_len = corpus, chosen, seq_len
        lengths, first_target, kinds = (corpus.entries[name] for name in ("length", "first_target", "kind"))
        splittable = np.array([kind.splittable for kind in corpus.kinds], dtype=bool)[kinds]
        terminated = np.array([kind.terminated for kind in corpus.kinds], dtype=bool)[kinds]
        useful = chosen & (first_target > 0)
        too_long = useful & (lengths > seq_len)
        no_room = too_long & ~splittable & (first_target >= seq_len)

        split = too_long & splittable
        spans, examples = self._pieces(np.where(split, -(-lengths // seq_len), useful & ~no_room))
        # A tail of one token never has a target, and is not worth a warning.
        keep, lost_piece = spans["length"] > 1, np.zeros_like(chosen)
        doubtful = np.flatnonzero(keep & split[examples] & (spans["labels"] != spans["ids"]))
        for index, piece in zip(doubtful, corpus.documents(spans[doubtful]), strict=True):
            if not piece.has_target:
                keep[index], lost_piece[examples[index]] = False, True
        self.documents = corpus.documents(spans[keep])
        self.examples = examples[keep]  # that each document comes from
        kept = np.zeros_like(chosen)
        kept[self.examples] = True

        self.split = int(np.count_nonzero(split))
        self.forms: Counter[str] = Counter()
        for kind, count in zip(corpus.kinds, np.bincount(kinds[kept]).tolist(), strict=False):
            self.forms += {kind.form: count}
        stops = {corpus.kinds[kind].stop_token for kind in np.flatnonzero(np.bincount(kinds[chosen]))}
        self.stop_tokens = sorted(token for token in stops if token is not None)

        self.notes: list[str] = []  # What tokenising did that the records do not show.
        self.warnings: list[str] = []
        self.losses: list[str] = []  # The warnings that a larger --seq-len would end.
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
        self._warn(
            kept & ~terminated,
            "Found {examples} in which the chat template ends an answer with no special token, so the model does not "
            "learn to stop there (first: {first}); a template that ends each answer with EOS would teach it.",
        )

    def _pieces(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The spans of each example's first `counts` pieces, and the example of each."""
        entries, examples = self._corpus.entries, np.repeat(np.arange(len(counts)), counts)
        offsets = (np.arange(len(examples)) - (np.cumsum(counts) - counts)[examples]) * self._seq_len
        spans = np.empty(len(examples), SPAN)
        spans["ids"] = entries["ids"][examples] + offsets
        spans["labels"] = entries["labels"][examples] + offsets
        spans["length"] = np.minimum(entries["length"][examples] - offsets, self._seq_len)
        return spans, examples

    def _warn(self, affected: np.ndarray, sentence: str) -> None:
        if count := int(np.count_nonzero(affected)):
            first, longest = self._corpus.place(int(affected.argmax())), self._corpus.entries["length"][affected].max()
            self.warnings.append(
                sentence.format(examples=counted(count, "example"), first=first, longest=longest, seq_len=self._seq_len)
            )
            if "--seq-len" in sentence:
                self.losses.append(self.warnings[-1])
