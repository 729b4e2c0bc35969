"""Gradient accumulation for a `Session` and RL: any number of passes add to the gradients, and an update follows."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from headrace.data import PackedBatch, padding
from headrace.engine.graphs import LendingGraph
from headrace.engine.inputs import ScoredInputs
from headrace.engine.runner import StepConfig, StepRunner, Timestamp
from headrace.engine.state import TrainState
from headrace.engine.uploads import upload
from headrace.kernels.attention.backend import Packing
from headrace.model.core.batch import Column
from headrace.model.objectives.policy import POLICY
from headrace.runtime.buffers import StepSums
from headrace.runtime.streams import Streams
from headrace.schedule.plan import Op

_COPY_CHUNK = 1 << 22  # elements


class GradAccumStep(StepRunner):
    """The training plan in two halves: `add` runs forward and backward, and `update` the optimizer.

    Only the first half is captured. Each of its runs leaves the gradients reduced over all ranks, with their norm.
    """

    inputs: ScoredInputs

    def __init__(self, state: TrainState, config: StepConfig, packing: Packing, columns: Mapping[str, Column]) -> None:
        strategy = state.strategy
        shape = (strategy.trained_together, strategy.micro_batch_size, state.seq_len)
        super().__init__(state, config, ScoredInputs(shape, packing, state.parallel, POLICY, columns))
        self.inputs.accept_images(state.planned_tower)
        gradient_half, update_half = self.executor.plan.halves()
        self.streams = Streams(gradient_half, self.device)
        self._update_streams = Streams(update_half, self.device)
        self.tokens_per_expert = torch.zeros_like(self.executor.step_sums.loss_sums.tokens_per_expert, device="cpu")
        self.clear()

    def perform(self, op: Op) -> None:
        """Runs one operation of the first half."""
        if op.kind == "ready" and op.sums:
            self._add_offloaded_sum(str(op.weight), self.executor.buffers.gradient(op))
        self.executor.perform(op)
        if op.kind == "begin":
            self._zero_replicas()
        self._perform_norm(op)
        if op.kind == "agree":  # No backward has run yet. A pass that will be redone then adds zeros.
            self.inputs.zero_loss_weights(self.executor.overflowed())

    def _perform_update(self, op: Op) -> None:
        """Runs one operation of the second half."""
        if op.kind != "begin":  # It would clear the norm.
            self.executor.perform(op)
            self._perform_optimizer(op)

    def _zero_replicas(self) -> None:
        """Leaves the earlier passes' gradients on only one replica, since the replicas will be summed."""
        for name in self.storage.resident_gradients:
            if not self.storage.shards[name].share.primary:
                self.storage.gradient(name).zero_()

    def _add_offloaded_sum(self, name: str, gradient: Tensor) -> None:
        """Adds the earlier passes' sum from the host, which this one is about to replace."""
        earlier = self.storage.shards[name].tensors["gradient"]
        for piece, held in zip(gradient.split(_COPY_CHUNK), earlier.split(_COPY_CHUNK), strict=True):
            piece += held.to(self.device, non_blocking=True)

    def add(self, rows: PackedBatch) -> float:
        """Adds the gradient of one pass, and returns its loss. Each token's scores are then in `inputs`."""
        step_sums = self._run(rows)
        while self.executor.grow_capacity(step_sums):
            self.close()
            step_sums = self._run(rows)
        self.tokens_per_expert += step_sums.loss_sums.tokens_per_expert
        return step_sums.loss_sums.metrics[0].item()

    def _padding(self) -> PackedBatch:
        """The batch for a warm-up. It has no target, so it adds nothing to the sums."""
        return padding(self.inputs.sequences_per_pass, self.state.seq_len)

    def lend_activations(self, size: int) -> Tensor:
        """The bytes in which the captured pass keeps its activations. They are free until the next pass.

        Collective, since the first call captures the pass anew. `close` frees them.
        """
        if self._replay is None or self._lent_bytes != size:
            self._lent_bytes = size
            self.close()
            torch.cuda.empty_cache()  # The warm-up needs the old graph's memory.
            self.prepare(self._padding())
        assert isinstance(self._replay, LendingGraph)
        return self._replay.block

    def _run(self, rows: PackedBatch) -> StepSums:
        if self.cuda_graph != "off" and self._replay is None:
            self.prepare(self._padding())
        with self._stepping():
            self.inputs.load(rows)
            step_sums = self._launch()
            Timestamp(self.device).wait()
        return step_sums

    def update(self, learning_rate: float) -> float:
        """Takes the optimizer step, zeroes the gradients, and returns their norm before clipping.

        If the norm is not finite, no weight has changed.
        """
        step_sums = self.executor.step_sums
        with self._stepping():
            upload(self._learning_rate, np.array(learning_rate))
            upload(step_sums.loss_sums.tokens_per_expert, self.tokens_per_expert.numpy())
            self._update_streams.issue(self._perform_update)
            norm = step_sums.grad_norm_sq.sqrt().item()
        self.clear()
        return norm

    def clear(self) -> None:
        """Zeroes the accumulated gradients and expert counts."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # A copy to the host may be under way.
        for name in self.storage.model_graph.trained:
            self.storage.shards[name].tensors["gradient"].zero_()
        self.tokens_per_expert.zero_()
