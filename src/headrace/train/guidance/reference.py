"""DPO's reference is the model that the run starts from, with its --adapter if it has one."""

from functools import partial

import numpy as np

from headrace.data import RowBatch, Rows
from headrace.data.packing.pairs import with_pairs
from headrace.model.objectives.objective import CROSS_ENTROPY
from headrace.model.objectives.preference import PAIR, REFERENCE
from headrace.train.guidance.scores import CachedScores
from headrace.train.logs.display import Display
from headrace.train.preparation import Prepared
from headrace.train.step.inputs import describe_packing
from headrace.train.step.loaded import Loaded
from headrace.train.step.scorer import Scorer

_KIND = np.dtype([(REFERENCE, "<f4")])


def _annotate(rows: Rows, scores: CachedScores, indices: np.ndarray, batch: RowBatch) -> RowBatch:
    return scores.add_columns(indices, with_pairs(rows, indices, batch, PAIR))


class Reference:
    def __init__(self, run: Prepared, weights_hash: str | None) -> None:
        setup, options = run.setup, run.setup.options
        self._name = options.model
        weights = [weights_hash or options.seed, setup.adapter and setup.adapter.folder.checksum]
        # The weights' formats, and the adapters, change the rounding.
        held = repr(list(setup.choice.outline.weights.values()))
        model = [setup.source.config, weights, held, options.dtype, options.matmul, options.device]
        self._scores = {rows: CachedScores(rows, _KIND, model, run.data.cache, setup.world) for rows in run.all_rows}
        self.missing = any(scores.missing for scores in self._scores.values())

    def attach(self, loaded: Loaded, display: Display) -> None:
        """If scores are `missing`, `loaded` must be as the run starts."""
        for rows, scores in self._scores.items():
            if scores.missing:
                scorer = Scorer(loaded, describe_packing(rows, loaded.deterministic), CROSS_ENTROPY)
                with display.phase("Scoring the pairs under the reference") as advance:
                    scores.compute(scorer, lambda inputs: {REFERENCE: inputs.read_scores()[0]}, advance, self._name)
            rows.annotation = partial(_annotate, rows, scores)
