"""The step in two halves, for a `Session`: any number of passes add to the gradients, and one update follows.

Only the first half is captured. Each of its runs leaves the sums whole, with their norm.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from headrace.data import RowBatch, padding
from headrace.engine.inputs import ScoredInputs, upload
from headrace.engine.runner import StepConfig, StepRunner, Timestamp
from headrace.engine.state import TrainState
from headrace.kernels.attention.backend import Packing
from headrace.model.core.batch import Column
from headrace.model.objectives.policy import POLICY
from headrace.runtime.buffers import StepSums
from headrace.runtime.streams import Streams
from headrace.schedule.plan import Op

_RECALLED_TOGETHER = 1 << 22  # elements


class GradAccumStep(StepRunner):
    inputs: ScoredInputs

    def __init__(
        self, loaded: TrainState, settings: StepConfig, packing: Packing, columns: Mapping[str, Column]
    ) -> None:
        strategy = loaded.strategy
        shape = (strategy.trained_together, strategy.micro_batch_size, loaded.seq_len)
        super().__init__(loaded, settings, ScoredInputs(shape, packing, loaded.parallel, POLICY, columns))
        self.streams, self._update_streams = (Streams(half, self.device) for half in self.executor.plan.halves())
        self._assignments = torch.zeros_like(self.executor.step_sums.loss_sums.tokens_per_expert, device="cpu")
        self.clear()

    def perform(self, op: Op) -> None:
        """One operation of the first half."""
        if op.kind == "ready" and op.sums:
            self._recall(str(op.weight), self.executor.buffers.gradient(op))
        if op.kind == "end":
            self.executor.perform(op)
        else:
            super().perform(op)
        if op.kind == "agree":  # No backward has run yet. A pass that will be redone then adds zeros.
            self.inputs.void(self.executor.overflowed())

    def _begin(self) -> None:
        """Replicas will be summed, so only one of them keeps what the earlier passes left."""
        for name in self.storage.resident_gradients:
            if not self.storage.shards[name].share.primary:
                self.storage.gradient(name).zero_()

    def _recall(self, name: str, gradient: Tensor) -> None:
        """Adds the earlier passes' sum from the host, which this one is about to replace."""
        earlier = self.storage.shards[name].tensors["gradient"]
        for piece, held in zip(gradient.split(_RECALLED_TOGETHER), earlier.split(_RECALLED_TOGETHER), strict=True):
            piece += held.to(self.device, non_blocking=True)

    def add(self, rows: RowBatch) -> float:
        """Adds the gradient of one pass's rows, and returns their loss. Each token's scores are then in `inputs`."""
        while self.executor.grow_capacity(step_sums := self._run(rows)):
            self.close()
        self._assignments += step_sums.loss_sums.tokens_per_expert
        return step_sums.loss_sums.metrics[0].item()

    def _run(self, rows: RowBatch) -> StepSums:
        if self.cuda_graph != "off" and self._replay is None:
            self.prepare(padding(self.inputs.at_once, self.loaded.seq_len))  # It has no target, so it adds nothing.
        with self._stepping():
            self.inputs.load(rows)
            step_sums = self._launch()
            Timestamp(self.device).wait()
        return step_sums

    def update(self, learning_rate: float) -> float:
        """Returns the norm before clipping. If that is not finite, nothing has changed. The sums start anew."""

        def perform(op: Op) -> None:
            if op.kind != "begin":  # It would clear the norm.
                StepRunner.perform(self, op)

        step_sums = self.executor.step_sums
        with self._stepping():
            upload(self._learning_rate, np.array(learning_rate))
            upload(step_sums.loss_sums.tokens_per_expert, self._assignments.numpy())
            self._update_streams.issue(perform)
            norm = step_sums.grad_norm_sq.sqrt().item()
        self.clear()
        return norm

    def clear(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # A copy to the host may be under way.
        for name in self.storage.model_graph.trained:
            self.storage.shards[name].tensors["gradient"].zero_()
        self._assignments.zero_()
