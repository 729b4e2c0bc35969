"""The reference log-probabilities of DPO (Rafailov et al., 2023), computed once before training."""

from functools import partial

import numpy as np

from headrace.data import PackedBatch, PackedSequences
from headrace.data.packing.pairs import with_pairs
from headrace.engine.inputs import ScoredInputs
from headrace.engine.state import TrainState
from headrace.model.objectives.cross_entropy import CROSS_ENTROPY
from headrace.model.objectives.dpo import PAIR, REFERENCE
from headrace.train.cached_scores import CachedScores
from headrace.train.logs.display import Display
from headrace.train.run_config import RunConfig, RunData

_KIND = np.dtype([(REFERENCE, "<f4")])


def _annotate(rows: PackedSequences, scores: CachedScores, indices: np.ndarray, batch: PackedBatch) -> PackedBatch:
    return scores.add_columns(rows, indices, with_pairs(rows, indices, batch, PAIR))


def _read_losses(inputs: ScoredInputs) -> dict[str, np.ndarray]:
    return {REFERENCE: inputs.read_scores()[0]}


class Reference:
    """DPO's reference is the model that the run starts from, with its --adapter if it has one."""

    def __init__(self, config: RunConfig, data: RunData, weights_hash: str | None) -> None:
        options = config.options
        self._rows = data.all_rows
        weights = [weights_hash or options.seed, config.adapter and config.adapter.folder.checksum]
        # The weights' formats, and the adapters, change the rounding.
        held = repr(list(config.strategy.model_graph.weights.values()))
        model = [config.source.config, weights, held, options.dtype, options.matmul, options.device]
        self._scores = CachedScores(config, data, _KIND, model, options.model)
        self.missing = self._scores.missing

    def attach(self, state: TrainState, display: Display) -> None:
        """Adds the log-probabilities to the batches. If any are `missing`, `state` must be as the run starts."""
        if self.missing:
            self._scores.compute(state, CROSS_ENTROPY, _read_losses, display, "Scoring the pairs under the reference")
        for rows in self._rows:
            rows.annotation = partial(_annotate, rows, self._scores)
