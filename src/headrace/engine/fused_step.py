"""The training step of `headrace train` and `fit`: forward, backward and the optimizer's update in one launch."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from headrace.base.public_types import GradientHook
from headrace.engine.inputs import Counts, Inputs, StepBatch
from headrace.engine.runner import StepConfig, StepRunner, Timestamp
from headrace.engine.state import TrainState
from headrace.engine.uploads import upload
from headrace.kernels.attention.backend import Packing
from headrace.kernels.basic.rng import hash32, make_key
from headrace.runtime.buffers import StepSums
from headrace.schedule.plan import Op, Plan


@dataclass(frozen=True)
class StepMetrics:
    """The metrics of one step, over all ranks."""

    loss: float
    objective_metrics: dict[str, float]  # averaged as the loss is
    aux_loss: float
    mtp_loss: float
    grad_norm: float
    learning_rate: float
    tokens: int  # of the examples, each counted whole
    computed_tokens: int
    targets: int
    context_length: float  # A token has as many keys, on average, as in documents of this length.
    tokens_per_expert: np.ndarray = field(compare=False)  # [layers, E]
    early: bool  # whether the step took the early update
    end: Timestamp = field(compare=False)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm)

    @property
    def skipped(self) -> bool:
        """True if the step changed nothing. The early update skips only the elements whose gradient is not finite."""
        return not (self.finite or self.early)


@dataclass(frozen=True)
class _Queued:
    rows: StepBatch
    learning_rate: float
    counts: Counts
    step_sums: StepSums  # on the host; valid from `end` on
    end: Timestamp


class FusedStep(StepRunner):
    """A whole training step. `submit` queues one and `finish` waits for it, so a GPU can have the next one queued."""

    def __init__(
        self,
        state: TrainState,
        config: StepConfig,
        packing: Packing,
        hooks: Sequence[GradientHook] = (),
        plan: Plan | None = None,
    ) -> None:
        strategy = state.strategy
        self.objective = state.objective
        self._has_dropout = any(adapter.dropout for adapter in state.model.adapters.values())
        shape = (strategy.micro_batches, strategy.micro_batch_size, state.seq_len)
        inputs = Inputs(shape, packing, state.parallel, self.objective, noisy=self._has_dropout)
        inputs.accept_images(state.planned_tower)
        super().__init__(state, config, inputs, hooks, plan)
        self._queue: deque[_Queued] = deque()

    def perform(self, op: Op) -> None:
        self.executor.perform(op)
        if op.kind == "begin":
            self._begin()
        self._perform_norm(op)
        self._perform_optimizer(op)

    def _begin(self) -> None:
        if self._releases_gradients:
            self.storage.release_gradients()
        if self._has_dropout:
            self.inputs.draw_noise(hash32(self.optimizer.updates ^ make_key(self.optimizer.config.seed, "dropout")))

    def submit(self, rows: StepBatch, learning_rate: float) -> None:
        """Queues one step on a global batch and, on a GPU, returns without waiting for it."""
        if self.cuda_graph != "off" and self._replay is None:
            self.prepare(rows)
        with self._stepping():
            counts = self.inputs.load(rows)
            upload(self._learning_rate, np.array(learning_rate))
            step_sums = self._launch()
        self._queue.append(_Queued(rows, learning_rate, counts, step_sums, Timestamp(self.device)))

    def _wait_for_oldest(self) -> None:
        with self._stepping():
            self._queue[0].end.wait()

    def finish(self) -> StepMetrics:
        """Waits for the oldest queued step. If it overflowed the token dispatcher, it and all behind are redone."""
        self._wait_for_oldest()
        while self.executor.grow_capacity(self._queue[0].step_sums):
            redo = self._queue
            self._queue = deque()
            self.prepare(redo[0].rows)
            for step in redo:
                self.submit(step.rows, step.learning_rate)
            self._wait_for_oldest()
        step = self._queue.popleft()
        counts = step.counts
        loss_sums = step.step_sums.loss_sums
        divisor = max(counts.loss_denominator, 1)
        return StepMetrics(
            loss=loss_sums.loss.item() / divisor,
            objective_metrics={
                name: total / divisor
                for name, total in zip(self.objective.metrics, loss_sums.metrics.tolist(), strict=False)
            },
            aux_loss=loss_sums.aux_loss.item(),
            mtp_loss=loss_sums.mtp_loss.item() / max(counts.mtp_targets, 1),
            grad_norm=step.step_sums.grad_norm_sq.sqrt().item(),
            learning_rate=step.learning_rate,
            tokens=counts.input_tokens,
            computed_tokens=counts.computed_tokens,
            targets=counts.targets,
            context_length=2 * counts.position_sum / max(counts.tokens, 1) + 1,
            tokens_per_expert=loss_sums.tokens_per_expert.numpy(),
            early=self._early,
            end=step.end,
        )
