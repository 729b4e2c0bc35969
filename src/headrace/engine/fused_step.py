"""The fused step of `fit`: gradients and update in one run. A GPU may have the next one queued behind it."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from headrace.base.public_types import GradientHook
from headrace.data import RowBatch
from headrace.engine.inputs import Counts, Inputs, upload
from headrace.engine.runner import StepConfig, StepRunner, Timestamp
from headrace.engine.state import TrainState
from headrace.kernels.attention.backend import Packing
from headrace.kernels.basic.rng import hash32, make_key
from headrace.runtime.buffers import StepSums
from headrace.schedule.build import Variant


@dataclass(frozen=True)
class StepMetrics:
    """Of one step, over all ranks."""

    loss: float
    figures: dict[str, float]  # the objective's, averaged as the loss is
    aux_loss: float
    mtp_loss: float
    grad_norm: float
    learning_rate: float
    tokens: int
    targets: int
    context: float  # the length of a token's document, on average
    assignments: np.ndarray = field(compare=False)  # [layers, E]
    early: bool
    end: Timestamp = field(compare=False)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm)

    @property
    def skipped(self) -> bool:
        """The early update leaves out only those elements whose gradient is not finite."""
        return not (self.finite or self.early)


@dataclass(frozen=True)
class _Queued:
    rows: RowBatch
    learning_rate: float
    counts: Counts
    step_sums: StepSums  # on the host; valid from `end` on
    end: Timestamp


class FusedStep(StepRunner):
    def __init__(
        self,
        loaded: TrainState,
        settings: StepConfig,
        packing: Packing,
        hooks: Sequence[GradientHook] = (),
        variant: Variant | None = None,
    ) -> None:
        strategy, self.objective = loaded.strategy, loaded.objective
        self._drops = any(adapter.dropout for adapter in loaded.model.adapters.values())
        shape = (strategy.micro_batches, strategy.micro_batch_size, loaded.seq_len)
        inputs = Inputs(shape, packing, loaded.parallel, self.objective, noisy=self._drops)
        super().__init__(loaded, settings, inputs, hooks, variant)
        self._queue: deque[_Queued] = deque()

    def _begin(self) -> None:
        super()._begin()
        if self._drops:
            self.inputs.draw(hash32(self.optimizer.updates ^ make_key(self.optimizer.adam.seed, "dropout")))

    def submit(self, rows: RowBatch, learning_rate: float) -> None:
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
        """Waits for the oldest queued step. If it overflowed the token exchange, it and all behind it are redone."""
        self._wait_for_oldest()
        while self.executor.grow_capacity(self._queue[0].step_sums):
            redo, self._queue = self._queue, deque()
            self.prepare(redo[0].rows)
            for step in redo:
                self.submit(step.rows, step.learning_rate)
            self._wait_for_oldest()
        step = self._queue.popleft()
        (tokens, targets, mtp_targets, terms), loss_sums = step.counts, step.step_sums.loss_sums
        return StepMetrics(
            loss=loss_sums.loss.item() / max(terms, 1),
            figures={
                name: x / max(terms, 1)
                for name, x in zip(self.objective.metrics, loss_sums.metrics.tolist(), strict=False)
            },
            aux_loss=loss_sums.aux_loss.item(),
            mtp_loss=loss_sums.mtp_loss.item() / max(mtp_targets, 1),
            grad_norm=step.step_sums.grad_norm_sq.sqrt().item(),
            learning_rate=step.learning_rate,
            tokens=tokens,
            targets=targets,
            context=int(step.rows.lengths.sum(dtype=np.int64)) / tokens if tokens else 1.0,
            assignments=loss_sums.tokens_per_expert.numpy(),
            early=self._early,
            end=step.end,
        )
