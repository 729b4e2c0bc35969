"""The mixture of the entries of --data: the fields that each is read by, sampling, weights and the eval split.

Examples are sampled before --eval-split divides them and repeated after it, so no copy of one is held out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.config import Options
from headrace.config.parse import parse_fields
from headrace.data.packing.order import permutation
from headrace.data.packing.sequences import PackedSequences
from headrace.data.read.notes import counted
from headrace.data.tokenize.corpus import Corpus
from headrace.errors import UserError

# Spawn keys of the seed, beside those of packing and the epochs.
_SPLIT = (0, 1)
_SAMPLING = (0, 2)
_WEIGHTING = (0, 3)


@dataclass(frozen=True)
class Mixture:
    """The entries of --data or --eval-data. Each list is empty, or has a value for each of `names`."""

    names: Sequence[str]
    weights: Sequence[float] = ()
    samples: Sequence[int | str] = ()
    fields: Sequence[str] = ()
    fields_option: str = "data_fields"
    shares: Sequence[float] = ()
    is_part: bool = False  # True if it is split and packed apart from other entries of the option.

    def part(self, entries: Sequence[int]) -> "Mixture":
        """The mixture of these entries alone."""
        lists = {name: getattr(self, name) for name in ("names", "weights", "samples", "fields", "shares")}
        own: dict[str, Any] = {name: [values[entry] for entry in entries] for name, values in lists.items() if values}
        return replace(self, **own, is_part=len(entries) < len(self.names))

    def readings(self, options: Options) -> list[Options]:
        """The options by which each entry's records are read."""
        fields = self.fields or ["auto"] * len(self.names)
        by_value = {}
        for value in set(fields):
            changes: dict[str, Any] = {"data_fields": (), "eval_fields": ()}
            named = parse_fields(self.fields_option, value)
            if named:
                changes |= named | {self.fields_option: (value,)}  # So that a refusal names the right option.
            is_changed = any(getattr(options, name) != new for name, new in changes.items())
            by_value[value] = replace(options, **changes) if is_changed else options
        return [by_value[value] for value in fields]

    def _entries(self, corpus: Corpus, among: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yields each entry's examples, the record of each, and the records `among` them that have a target."""
        bounds = np.searchsorted(corpus.sources, np.arange(len(self.names) + 1)).tolist()
        records = corpus.records
        useful = among & (corpus.entries["first_target"] > 0)
        for own in map(slice, bounds[:-1], bounds[1:]):
            yield own, records[own], np.unique(records[own][useful[own]])

    def sample(self, corpus: Corpus, among: np.ndarray, seed: int) -> np.ndarray:
        """A mask of the examples that are taken. A larger count takes those of a smaller one, and more."""
        taken = among.copy()
        entries = zip(self.samples, self._entries(corpus, among), strict=False)
        for number, (count, (own, records, candidates)) in enumerate(entries):
            if isinstance(count, str):
                continue
            if count > len(candidates):
                raise UserError(
                    f"--data-samples asks for {count:,} of {self.names[number]}, which has "
                    f"{counted(len(candidates), 'example')}. Give `all`, and repeat them with --data-weights."
                )
            taken[own] = np.isin(records, candidates[permutation(len(candidates), seed, *_SAMPLING, number)[:count]])
        return taken

    def split(
        self, corpus: Corpus, among: np.ndarray, fraction: float, seed: int, held: bool
    ) -> tuple[Corpus, np.ndarray]:
        """One side of --eval-split, as a mask of examples. It is the same for any --seq-len, so such runs compare.

        Where .txt documents are too few to hold out whole ones, the corpus that is returned has each cut in two.
        """
        records = corpus.records
        useful = np.flatnonzero(among & (corpus.entries["first_target"] > 0))
        candidates = np.unique(records[useful])
        total = len(candidates)
        count = round(fraction * total)
        if total and count in (0, total) and corpus.whole_files[useful].all():
            return corpus.cut(fraction, keep_ends=held), among
        if total == 1:
            raise UserError(
                f"--eval-split holds out whole examples, and the data has only one ({corpus.place(useful[0])}). "
                "Move its end to a file of its own and give that as --eval-data, or give several documents."
            )
        count = max(count, int(self.is_part))  # A fraction that suits a large corpus may be none of a small source.
        is_held = np.isin(records, candidates[held_out(total, count, fraction, seed)])
        return corpus, among & (is_held == held)

    def copies(self, corpus: Corpus, chosen: np.ndarray, seed: int) -> np.ndarray:
        """The copies of each example in an epoch. A weight's fraction gives that share of them one more."""
        copies = chosen.astype(np.int64)
        entries = zip(self.weights, self._entries(corpus, chosen), strict=False)
        for number, (weight, (own, records, candidates)) in enumerate(entries):
            if not len(candidates):
                continue
            each, more = divmod(round(weight * len(candidates)), len(candidates))
            if not each + more:
                raise UserError(
                    f"--data-weights {weight:g} takes none of the {counted(len(candidates), 'example')} in "
                    f"{self.names[number]}. Give a larger weight, or mix by share of tokens with --data-shares."
                )
            lucky = candidates[permutation(len(candidates), seed, *_WEIGHTING, number)[:more]]
            copies[own] *= each + np.isin(records, lucky)
        return copies


def held_out(total: int, count: int, fraction: float, seed: int) -> np.ndarray:
    """The indices of the `count` examples that --eval-split takes. It refuses to take none or all."""
    if total and count in (0, total):
        raise UserError(
            f"--eval-split {fraction} of {counted(total, 'example')} leaves none to "
            f"{'train on. Give a smaller' if count else 'evaluate. Give a larger'} fraction, or more data."
        )
    return permutation(total, seed, *_SPLIT)[:count]


def describe_shares(rows: PackedSequences) -> list[str]:
    """A summary line for each source of the mixture."""
    if rows.sources is None:
        return []
    lengths = rows.documents.spans["length"]
    count = len(rows.source_names)
    documents = np.bincount(rows.sources, minlength=count)
    tokens = np.bincount(rows.sources, lengths, count)
    return [
        f"{name}: {counted(int(own), 'document')} and {counted(int(size), 'token')}, {size / tokens.sum():.1%} of all"
        for name, own, size in zip(rows.source_names, documents, tokens, strict=True)
    ]


def mixture_of_data(options: Options) -> Mixture:
    return Mixture(
        options.data, options.data_weights, options.data_samples, options.data_fields, shares=options.data_shares
    )


def mixture_of_eval_data(options: Options) -> Mixture:
    return Mixture(options.eval_data, fields=options.eval_fields, fields_option="eval_fields")
