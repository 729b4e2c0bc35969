"""A model's scores for each target of some rows, in the data cache. From there they become the batches' columns."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.checkpoint.write.publish import check_disk
from headrace.data import IGNORE, RowBatch, Rows
from headrace.data.cache.archive import Archive, ArchiveWriter
from headrace.data.cache.folder import Cache, OnProgress
from headrace.data.cache.keys import key
from headrace.errors import UserError
from headrace.runtime.world import World
from headrace.train.step.inputs import ScoredInputs
from headrace.train.step.scorer import Scorer, passes_over

Read = Callable[[ScoredInputs], Mapping[str, np.ndarray]]  # takes the columns from a pass that has ended


class CachedScores:
    """All ranks make the same calls. `kind` has a field for each column. `model` is all that they depend on."""

    def __init__(self, rows: Rows, kind: np.dtype, model: Any, beside: Cache, world: World) -> None:
        self._rows, self._kind, self._world = rows, kind, world
        self._name = f"{key(rows.digest, str(kind), model)}.scores"
        self._cache = Cache(beside.folder, holds="a model's scores", size=kind.itemsize)
        self._archive = self._cache.find(self._name)
        self.missing = not all(world.collect(self._archive is not None))

    def _passes(self, scorer: Scorer, read: Read, progress: Callable[[int, int], None]) -> Iterator[np.ndarray]:
        """Each row's scores, in order."""
        own = scorer.inputs.own
        for indices in passes_over(len(self._rows), scorer.inputs.at_once):
            progress(int(indices[0]), len(self._rows))
            batch = self._rows.take(indices)
            scorer.score(batch)
            found = np.empty(batch.targets[own].shape, self._kind)
            for name, column in read(scorer.inputs).items():
                found[name] = column
            everyone = self._world.collect([x[y != IGNORE] for x, y in zip(found, batch.targets[own], strict=True)])
            readers = everyone[:: len(everyone) // own.step]  # Ranks that share their rows have the same.
            dealt = [scores for turn in zip(*readers, strict=True) for scores in turn]
            yield from dealt[: np.count_nonzero(indices >= 0)]

    def compute(self, scorer: Scorer, read: Read, progress: Callable[[int, int], None], model: str) -> None:
        """One rank of each machine writes them."""
        passes = (self._checked(scores, model) for scores in self._passes(scorer, read, progress))

        def write(writer: ArchiveWriter, _: OnProgress) -> str:
            counts = [0]
            for scores in passes:
                writer.append("scores", scores)
                counts.append(len(scores))
            writer.append("starts", np.cumsum(counts, dtype=np.int64))
            writer.finish({})
            return self._name

        if self._world.local_rank == 0:
            targets = sum(np.count_nonzero(document.labels[1:] != IGNORE) for document in self._rows.documents)
            remedy = "Make room, or choose another --data-cache."
            check_disk(self._cache.folder, int(targets) * self._kind.itemsize, f"The scores of {model} take", remedy)
            self._cache.put(write)
        for _ in passes:
            pass
        self._world.collect(None)
        self._archive, self.missing = self._cache.find(self._name), False

    def _checked(self, scores: np.ndarray, model: str) -> np.ndarray:
        if not all(np.isfinite(scores[name]).all() for name in self._kind.names or ()):
            raise UserError(f"{model} gives the data log-probabilities that are not finite. Check its weights.")
        return scores

    def add_columns(self, indices: np.ndarray, batch: RowBatch) -> RowBatch:
        archive = self._opened()
        starts, found = archive.array("starts", np.int64), np.zeros(batch.targets.shape, self._kind)
        for slot, row in enumerate(indices.tolist()):
            if row >= 0:
                start, stop = starts[row : row + 2].tolist()
                found[slot, batch.targets[slot] != IGNORE] = archive.read("scores", self._kind, start, stop - start)
        return replace(batch, columns={**batch.columns, **{name: found[name] for name in self._kind.names or ()}})

    def _opened(self) -> Archive:
        if self._archive is None:
            raise UserError(f"{self._cache.folder / self._name} is gone. Give a machine's ranks one --data-cache.")
        return self._archive
