"""Forward passes without gradients, for evaluation, reference log-probabilities and a teacher's scores."""

from collections.abc import Iterator, Mapping

import numpy as np

from headrace.engine.inputs import Counts, ScoredInputs, StepBatch
from headrace.engine.runner import Timestamp
from headrace.engine.state import TrainState
from headrace.kernels.attention.backend import Packing
from headrace.model.core.batch import Column, LossSums, Objective
from headrace.runtime.executor import Executor


def passes_over(rows: int, per_pass: int) -> Iterator[np.ndarray]:
    """The indices of each pass's sequences. The last is filled up with -1."""
    for first in range(0, rows, per_pass):
        indices = np.arange(first, first + per_pass)
        yield np.where(indices < rows, indices, -1)


class ForwardStep:
    """A forward-only step. It runs eagerly, and leaves no trace between two training steps on the same storage."""

    def __init__(
        self, state: TrainState, packing: Packing, objective: Objective, columns: Mapping[str, Column] | None = None
    ) -> None:
        strategy = state.strategy
        shape = (strategy.evaluated_together, strategy.micro_batch_size, state.seq_len)
        self.inputs = ScoredInputs(shape, packing, state.parallel, objective, columns)
        self.inputs.accept_images(state.planned_tower)
        self._executor = Executor(
            state.model, state.storage, strategy.evaluation_plan, state.world, self.inputs.batches
        )

    def score(self, rows: StepBatch) -> tuple[Counts, LossSums]:
        """Runs one pass, and returns its counts and sums over all ranks. Each token's scores are then in `inputs`."""
        executor = self._executor
        device = executor.storage.device
        while True:
            with executor.world.heartbeat.step(device):
                counts = self.inputs.load(rows)  # Also for a second try, since a pass writes to its columns.
                executor.streams.issue(executor.perform)
                step_sums = executor.step_sums.to_host()
                Timestamp(device).wait()
            if not executor.grow_capacity(step_sums):
                return counts, step_sums.loss_sums
