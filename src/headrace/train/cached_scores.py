"""Per-token scores of the data under another model, DPO's reference or a teacher: computed once, and cached."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from headrace.base.sharing import Sharing
from headrace.data import PackedBatch, PackedSequences
from headrace.data.cache.keys import key
from headrace.data.packing.forests import pack_forests
from headrace.engine.forward_step import ForwardStep, passes_over
from headrace.engine.inputs import ScoredInputs, describe_packing
from headrace.engine.state import TrainState
from headrace.errors import UserError
from headrace.model.core.batch import Objective
from headrace.train.logs.display import Display
from headrace.train.run_config import RunConfig, RunData
from headrace.train.score_store import ScoreStore, hash_documents

Read = Callable[[ScoredInputs], Mapping[str, np.ndarray]]  # takes the columns from a pass that has ended


def _rows_to_score(rows: PackedSequences, wanted: np.ndarray, sharing: Sharing | None) -> PackedSequences:
    """The `wanted` documents, packed for a model that shares prefixes by the rule `sharing`.

    A sequence that is wanted whole stays as it is if it suits that model, so that DPO's reference rounds as the first
    step does. The documents of any other sequence form new trees.
    """
    per_row = rows.documents_per_sequence
    firsts = per_row.cumsum() - per_row
    whole = np.logical_and.reduceat(wanted, firsts)
    if sharing != rows.sharing:
        whole &= np.add.reduceat(rows.shared, firsts) == 0
    in_whole_row = np.repeat(whole, per_row)
    parts = [(rows.documents.spans[in_whole_row], per_row[whole], rows.shared[in_whole_row])]
    is_rest = wanted & ~in_whole_row
    if is_rest.any():
        row_of = np.repeat(np.arange(len(rows)), per_row)
        rest = pack_forests(rows.documents.select(is_rest), rows.seq_len, 0, sharing, row_of[is_rest])
        parts.append((rest.documents.spans, rest.documents_per_sequence, rest.shared))
    spans, per_row, shared = map(np.concatenate, zip(*parts, strict=True))
    return PackedSequences(replace(rows.documents, spans=spans), per_row, rows.seq_len, shared, sharing)


class CachedScores:
    """One model's scores of a run's data, as columns of its batches. Collective: all ranks make the same calls.

    `kind` has a field for each column. `model` is all that the scores depend on beside the document.
    """

    def __init__(self, config: RunConfig, data: RunData, kind: np.dtype, model: Any, name: str) -> None:
        self._kind = kind
        self._name = name
        self._world = config.world
        self._sharing = config.sharing
        # Packing changes the rounding, so a deterministic run takes no scores from other sequences.
        packing = [rows.digest for rows in data.all_rows] if config.options.deterministic else None
        assert data.dataset is not None
        self._store = ScoreStore(data.dataset.cache.folder, key(str(kind), model, packing), kind)
        self._hashes = {rows: hash_documents(rows.documents) for rows in data.all_rows}
        self._located = {rows: self._store.locate(hashes) for rows, hashes in self._hashes.items()}
        self.missing = any(
            self._world.all_gather_object(any(located.missing.any() for located in self._located.values()))
        )

    def compute(self, state: TrainState, objective: Objective, read: Read, display: Display, title: str) -> None:
        """Scores what is missing. Another run that is scoring under the same model is waited for."""
        with ExitStack() as stack, display.phase(title) as advance:
            if self._world.rank == 0:
                stack.enter_context(self._store.lock())
            self._world.all_gather_object(None)
            for rows in self._hashes:
                wanted = self._wanted(rows)
                if wanted.any():
                    new = _rows_to_score(rows, wanted, self._sharing)
                    forward_step = ForwardStep(state, describe_packing(new, state.deterministic), objective)
                    self._save(new, self._passes(new, forward_step, read, advance))
                    del forward_step  # Two would not fit the plan.
        self._located = {rows: self._store.locate(hashes) for rows, hashes in self._hashes.items()}
        if any(located.missing.any() for located in self._located.values()):
            folder = self._store.cache.folder
            raise UserError(f"The scores in {folder} are gone. Give a machine's ranks one --data-cache.")
        for warning in self._store.cache.take_warnings():
            display.warn(warning)
        self.missing = False

    def _wanted(self, rows: PackedSequences) -> np.ndarray:
        """A mask of the documents that any rank's cache lacks, with only the first of equal ones."""
        hashes = self._hashes[rows]
        lacking = self._world.all_reduce_sum(torch.from_numpy(self._store.locate(hashes).missing).int()).numpy() > 0
        first = np.zeros_like(lacking)
        first[np.unique(hashes, return_index=True)[1]] = True
        return np.asarray(lacking & first)

    def _passes(
        self, rows: PackedSequences, forward_step: ForwardStep, read: Read, progress: Callable[[int, int], None]
    ) -> Iterator[np.ndarray]:
        """The scores of each sequence's documents, in order."""
        own = forward_step.inputs.local
        for indices in passes_over(len(rows), forward_step.inputs.sequences_per_pass):
            progress(int(indices[0]), len(rows))
            batch = rows.take(indices)
            forward_step.score(batch)
            scores = np.empty(batch.targets[own].shape, self._kind)
            for name, column in read(forward_step.inputs).items():
                scores[name] = column
            by_sequence = [[np.empty(0, self._kind)] for _ in scores]
            for _, sequence, places in rows.placed_targets(indices[own]):
                by_sequence[sequence].append(scores[sequence, places])
            everyone = self._world.all_gather_object(list(map(np.concatenate, by_sequence)))
            dp_ranks = everyone[:: len(everyone) // own.step]  # Context-parallel ranks have the same scores.
            dealt = [row for turn in zip(*dp_ranks, strict=True) for row in turn]
            yield from map(self._checked, dealt[: np.count_nonzero(indices >= 0)])

    def _checked(self, scores: np.ndarray) -> np.ndarray:
        if not all(np.isfinite(scores[name]).all() for name in self._kind.names or ()):
            raise UserError(f"{self._name} gives the data log-probabilities that are not finite. Check its weights.")
        return scores

    def _save(self, rows: PackedSequences, passes: Iterator[np.ndarray]) -> None:
        """One rank of each machine writes the scores, and all take part in the passes."""
        if self._world.local_rank == 0:
            self._store.add(rows.documents, passes, self._name)
        for _ in passes:
            pass
        self._world.all_gather_object(None)

    def add_columns(self, rows: PackedSequences, indices: np.ndarray, batch: PackedBatch) -> PackedBatch:
        scores = np.zeros(batch.targets.shape, self._kind)
        for document, sequence, places in rows.placed_targets(indices):
            scores[sequence, places] = self._located[rows].read(document, len(places))
        return replace(batch, columns={**batch.columns, **{name: scores[name] for name in self._kind.names or ()}})
