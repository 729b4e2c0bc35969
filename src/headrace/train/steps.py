"""What the training loop asks of a step, and the steps of all objectives whose sequences are packed before the run."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from headrace.base.public_types import GradientHook
from headrace.engine.evaluation import evaluate
from headrace.engine.fused_step import FusedStep, StepMetrics
from headrace.engine.inputs import describe_packing
from headrace.engine.runner import StepRunner
from headrace.engine.state import TrainState
from headrace.train.logs.metrics import TokenDecoder, as_metrics, as_record
from headrace.train.run_config import RunConfig, RunData

Advance = Callable[[int, int], None]  # It gets how much is done, of how much.


class Steps(Protocol):
    """The steps of an objective. `indices` are a step's rows of the data. All methods are collective."""

    @property
    def runner(self) -> StepRunner: ...

    @property
    def runs_ahead(self) -> bool:
        """True if a GPU may get a step before the last has finished."""

    def prepare(self, indices: np.ndarray) -> None:
        """Compiles the kernels and captures the CUDA graphs."""

    def submit(self, step: int, indices: np.ndarray, learning_rate: float) -> None: ...

    def finish(self) -> StepMetrics:
        """Waits for the oldest step that was submitted."""

    @property
    def answers(self) -> dict[str, Any] | None:
        """Any line for answers.jsonl, about the step that finished last."""

    def evaluate(self, step: int, advance: Advance) -> tuple[dict[str, float], dict[str, Any] | None]:
        """The metrics of the held-out data, and any line for evaluations.jsonl."""


class SupervisedSteps:
    """The steps of SFT, DPO and distillation, each of which is one launch of a `FusedStep`."""

    answers = None

    runs_ahead = True

    def __init__(self, config: RunConfig, data: RunData, state: TrainState, hooks: Sequence[GradientHook]) -> None:
        self._config = config
        self._data = data
        self.runner = FusedStep(state, config.step_config, describe_packing(data.rows, state.deterministic), hooks)

    def prepare(self, indices: np.ndarray) -> None:
        self.runner.prepare(self.runner.inputs.take(self._data.rows, indices))

    def submit(self, step: int, indices: np.ndarray, learning_rate: float) -> None:
        self.runner.submit(self.runner.inputs.take(self._data.rows, indices), learning_rate)

    def finish(self) -> StepMetrics:
        return self.runner.finish()

    def evaluate(self, step: int, advance: Advance) -> tuple[dict[str, float], dict[str, Any] | None]:
        assert self._data.eval_rows is not None
        has_room = self._config.strategy.evaluates_beside_step(self._config.request.room)
        with nullcontext() if has_room else self.runner.memory_freed():
            evaluation = evaluate(self.runner.state, self._data.eval_rows, advance)
        has_log = self._config.world.rank == 0
        return as_metrics(evaluation), as_record(step, self._token_decoder.with_text(evaluation)) if has_log else None

    @cached_property
    def _token_decoder(self) -> TokenDecoder:
        return TokenDecoder(self._config.source)
