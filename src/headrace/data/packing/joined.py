"""The rows of several sources as one set, which --data-shares draws from by the sources' shares of the tokens."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.data.cache.keys import key
from headrace.data.packing.order import Source
from headrace.data.packing.sequences import DataReport, PackedBatch, PackedSequences, Rows
from headrace.data.read.notes import counted
from headrace.data.schemas.kinds import Example

_MOST_LISTED = 32


class Part(NamedTuple):
    """Rows, and the entries of --data that they come from. Under shares each entry is a part of its own."""

    rows: Rows
    entries: tuple[int, ...]


class JoinedRows(Rows):
    """The rows of each part, one part after the other. `names` and any `shares` have a value for each entry."""

    def __init__(
        self, parts: Sequence[Part], names: Sequence[str], shares: Sequence[float], notes: Sequence[str]
    ) -> None:
        self._parts = parts
        members = [part.rows for part in parts]
        self._firsts = np.cumsum([0, *map(len, members)])
        self._shares = [share / math.fsum(shares) for share in shares]
        # Rows of chats are less full than those of a corpus, so equal shares of tokens take more of them.
        self._rates = [share * len(rows) / rows.tokens for share, rows in zip(self._shares, members, strict=False)]
        self.has_shares = bool(shares)
        self.seq_len = members[0].seq_len
        self.tokens = sum(rows.tokens for rows in members)
        self.longest_document = max(rows.longest_document for rows in members)
        self.most_targets = max(rows.most_targets for rows in members)
        self.one_per_row = all(rows.one_per_row for rows in members)
        self.branch_multiple = max(rows.branch_multiple for rows in members)
        self.largest_image = max(rows.largest_image for rows in members)
        weights = self._shares or [rows.tokens for rows in members]
        self.image_share = float(np.average([rows.image_share for rows in members], weights=weights))
        self.stop_tokens = sorted({token for rows in members for token in rows.stop_tokens})
        self.source_names = list(names)
        self.digest = key([rows.digest for rows in members], [f"{share:.9g}" for share in self._shares])
        self.summary = self._summarise() if parts[1:] else members[0].summary
        self.report = _join_reports([rows.report for rows in members], notes, self._describe_parts())

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def packed(self) -> list[PackedSequences]:
        return [rows for part in self._parts for rows in part.rows.packed]

    @property
    def usual_row_tokens(self) -> float:
        if self._shares:
            return 1 / math.fsum(self._rates)
        return sum(part.rows.usual_row_tokens * len(part.rows) for part in self._parts) / len(self)

    @property
    def turn_takers(self) -> list[Source]:
        sources = []
        copies: Counter[str] = Counter()
        for number, (rows, _) in enumerate(self._parts):
            rate = self._rates[number] if self._shares else len(rows)
            sources.append(Source(rows.digest, len(rows), rate, is_mapped=not rows.packed, copy=copies[rows.digest]))
            copies[rows.digest] += 1
        return sources

    def steps_for(self, tokens: int, batch_size: int) -> int:
        if self._shares:
            return math.ceil(round(tokens / (batch_size * self.usual_row_tokens), 6))
        return super().steps_for(tokens, batch_size)

    def take(self, indices: np.ndarray) -> PackedBatch:
        slots, batches = zip(*((own, part.rows.take(rows)) for part, own, rows in self._deal(indices)), strict=True)
        if not batches[1:]:
            return batches[0]
        back = np.argsort(np.concatenate(slots))
        first = batches[0]
        names = [name for name, value in vars(first).items() if isinstance(value, np.ndarray)]
        grids: dict[str, Any] = {name: np.concatenate([getattr(x, name) for x in batches])[back] for name in names}
        columns = {name: np.concatenate([batch.columns[name] for batch in batches])[back] for name in first.columns}
        terms = None if first.terms is None else sum(batch.terms for batch in batches)
        images = [own for batch in batches for own in batch.images or [()] * len(batch.tokens)]
        in_order = tuple(images[index] for index in back) if any(images) else ()
        return dataclasses.replace(first, **grids, columns=columns, terms=terms, images=in_order)

    def take_sources(self, indices: np.ndarray) -> np.ndarray:
        sources = np.zeros((len(indices), self.seq_len), dtype=np.int32)
        for part, own, rows in self._deal(indices):
            sources[own] = np.array(part.entries)[part.rows.take_sources(rows)]
        return sources

    def documents_in(self, row: int) -> list[Example]:
        part, _, rows = next(self._deal(np.array([row])))
        return part.rows.documents_in(int(rows[0]))

    def tokens_among(self, candidates: Sequence[int], vocab_size: int) -> list[int]:
        return sorted({token for part in self._parts for token in part.rows.tokens_among(candidates, vocab_size)})

    def _deal(self, indices: np.ndarray) -> Iterator[tuple[Part, np.ndarray, np.ndarray]]:
        """Yields each part in a batch, its slots there, and its own indices for them. The first part pads."""
        indices = np.asarray(indices)
        owners = np.clip(np.searchsorted(self._firsts, indices, side="right") - 1, 0, len(self._parts) - 1)
        for number in np.unique(owners).tolist():
            own = np.flatnonzero(owners == number)
            yield self._parts[number], own, indices[own] - self._firsts[number]

    def _summarise(self) -> str:
        size = f"{counted(self.tokens, 'token')} in {counted(len(self), 'row')} of {self.seq_len}"
        summary = f"{counted(len(self.source_names), 'source')}: {size}"
        if not self._shares:
            return summary
        more = ", ..." if self._shares[_MOST_LISTED:] else ""
        return f"{summary}, drawn as {', '.join(f'{100 * share:.4g}%' for share in self._shares[:_MOST_LISTED])}{more}"

    def _describe_parts(self) -> list[str]:
        """A line for each part, with its share of the tokens and, under --data-shares, how often an epoch reads it."""
        lines = []
        for number, (rows, entries) in enumerate(self._parts[:_MOST_LISTED]):
            share = f"{rows.tokens / self.tokens:.1%} of the tokens"
            if self._shares:
                passes = self._rates[number] * self.usual_row_tokens * len(self) / len(rows)
                share = f"{self._shares[number]:.1%} of the tokens, which reads it {passes:,.2f} times in an epoch"
            lines.append(f"{', '.join(self.source_names[entry] for entry in entries)}: {share}. {rows.summary}")
        if self._parts[_MOST_LISTED:]:
            lines.append(f"and {len(self._parts) - _MOST_LISTED:,} more")
        return lines if self._parts[1:] else []


def _join_reports(reports: Sequence[DataReport], notes: Sequence[str], shares: list[str]) -> DataReport:
    """The parts' reports as one, with further `notes`, and each sentence once."""
    truncations = [report.truncations for report in reports if report.truncations]
    return DataReport(
        notes=list(dict.fromkeys([*notes, *(x for report in reports for x in report.notes)])),
        warnings=list(dict.fromkeys([*notes, *(x for report in reports for x in report.warnings)])),
        truncations={name: [x for cuts in truncations for x in cuts[name]] for name in ("warnings", "examples")},
        skipped=[record for report in reports for record in report.skipped],
        shares=shares,
    )
