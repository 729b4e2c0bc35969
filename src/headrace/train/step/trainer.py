"""The step: one plan, run eagerly or replayed from CUDA graphs."""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from headrace.data import RowBatch
from headrace.hooks import GradientHook, ReadyGradient
from headrace.kernels.attention import Packing
from headrace.kernels.noise import make_key, mix
from headrace.runtime.executor import Executor
from headrace.runtime.totals import Totals
from headrace.schedule.build import Variant
from headrace.schedule.plan import Op
from headrace.train.optim.adamw import Adam, AdamW
from headrace.train.optim.router_biases import RouterBiases
from headrace.train.step.graphs import capture
from headrace.train.step.inputs import Inputs, upload
from headrace.train.step.loaded import Loaded
from headrace.train.step.timestamp import Timestamp


@dataclass(frozen=True, kw_only=True)
class StepSettings:
    adam: Adam
    router_bias_rate: float
    cuda_graph: Literal["full", "local", "off"]


@dataclass(frozen=True)
class Outcome:
    """Of one step, over all ranks."""

    loss: float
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
    counts: tuple[int, int, int]
    totals: Totals  # on the host; valid from `end` on
    end: Timestamp


class Trainer:
    def __init__(
        self,
        loaded: Loaded,
        settings: StepSettings,
        packing: Packing,
        hooks: Sequence[GradientHook] = (),
        variant: Variant | None = None,
    ) -> None:
        model, storage, choice, world = loaded.model, loaded.storage, loaded.choice, loaded.world
        self.loaded, self.storage, self.device = loaded, storage, storage.device
        self.cuda_graph, self.hooks = settings.cuda_graph, hooks
        self._drops = any(adapter.dropout for adapter in model.adapters.values())
        shape = (choice.micro_batches, choice.rows, loaded.seq_len)
        self.inputs = Inputs(shape, packing, world, self.device, noisy=self._drops)
        plan = choice.training_plan(variant) if variant else choice.plan
        self.executor = Executor(model, storage, plan, world, self.inputs.batches)
        if self.executor.needless_waits and variant is None:
            raise AssertionError(f"The plan would stall: {self.executor.needless_waits[0]}")
        self.optimizer = AdamW(storage, settings.adam)
        self.biases = RouterBiases(model, storage, settings.router_bias_rate)
        self._early = choice.placement.early
        updated_apart = {op.weight for op in plan.ops if op.kind == "update"}
        self._updated_last = [name for name in plan.outline.trained if name not in updated_apart]
        self._releases_gradients = choice.micro_batches == 1
        if not self._releases_gradients:  # Then activations and all gradients coexist anyway.
            for name in storage.resident_gradients:
                storage.gradient(name)
        self._learning_rate = torch.zeros((), device=self.device)
        self._halted = torch.zeros((), dtype=torch.bool, device=self.device)
        self._replay: Callable[[], None] | None = None
        self._queue: deque[_Queued] = deque()
        self._stepping = functools.partial(world.pulse.step, self.device)  # The watchdog looks for hangs in it.

    def perform(self, op: Op) -> None:
        """One operation of the step. None waits for the device, and what varies between steps is in fixed buffers."""
        totals = self.executor.totals
        self.executor.perform(op)
        match op.kind:
            case "begin":
                self._begin()
            case "ready":
                self._finish_gradient(op)
            case "sum":
                totals.squares.copy_(self.optimizer.squares())
            case "decide":
                # It stays set, so that steps which are already queued behind an overflow commit nothing either.
                self._halted |= self.executor.overflowed()
                squares = None if self._early else totals.squares
                self.optimizer.decide(squares, self._learning_rate, enabled=~self._halted)
            case "update":
                self._update(op)
            case "end":
                for name in self._updated_last:
                    self.optimizer.update(name, range(self.storage.shards[name].share.size), {})
                self.biases.update(totals.tally.assignments, commit=self.optimizer.finish())

    def _begin(self) -> None:
        if self._releases_gradients:
            self.storage.release_gradients()
        if self._drops:
            self.inputs.draw(mix(self.optimizer.updates ^ make_key(self.optimizer.adam.seed, "dropout")))

    def _finish_gradient(self, op: Op) -> None:
        name = str(op.weight)
        share, shape = self.storage.shards[name].share, self.storage.outline.weights[name].shape
        gradient = self.executor.buffers.gradient(op)[: share.count]
        for hook in self.hooks:
            hook(ReadyGradient(name, shape, share.first, gradient))
        self.optimizer.measure(name, gradient)

    def _update(self, op: Op) -> None:
        assert op.weight is not None and op.part is not None
        buffers = self.executor.buffers
        summed = {"gradient": buffers.gradient(op)[op.part.start : op.part.stop]} if op.sums else {}
        self.optimizer.update(op.weight, op.part, {**buffers.staged(op), **summed})

    def prepare(self, rows: RowBatch) -> None:
        """On a GPU, compiles kernels and connects ranks by a step that leaves no trace, and then captures."""
        self.close()
        if self.device.type == "cuda":
            with self._stepping():
                self._warm_up(rows)
        self._halted.fill_(False)

    def _warm_up(self, rows: RowBatch) -> None:
        self.inputs.load(rows)
        self._halted.fill_(True)
        # Libraries set up workspaces for each stream, so the warm-up runs on the one that will compute.
        graphed = self.cuda_graph != "off"
        stream = torch.cuda.Stream(self.device) if graphed else torch.cuda.current_stream()
        stream.wait_stream(torch.cuda.current_stream())
        hooks, self.hooks = self.hooks, ()
        with torch.cuda.stream(stream):
            self.executor.streams.issue(self.perform)
        self.hooks = hooks
        if graphed:
            if self._releases_gradients:
                self.storage.release_gradients()
            self._replay = capture(self.cuda_graph, self.executor.streams, self.perform, stream)

    def submit(self, rows: RowBatch, learning_rate: float) -> None:
        """Queues one step on a global batch and, on a GPU, returns without waiting for it."""
        if self.cuda_graph != "off" and self._replay is None:
            self.prepare(rows)
        with self._stepping():
            counts = self.inputs.load(rows)
            upload(self._learning_rate, np.array(learning_rate))
            if self._replay is None:
                self.executor.streams.issue(self.perform)
            else:
                self._replay()
            totals = self.executor.totals.to_host()
        self._queue.append(_Queued(rows, learning_rate, counts, totals, Timestamp(self.device)))

    def _wait_for_oldest(self) -> None:
        with self._stepping():
            self._queue[0].end.wait()

    def finish(self) -> Outcome:
        """Waits for the oldest queued step. If it overflowed the token exchange, it and all behind it are redone."""
        self._wait_for_oldest()
        while self.executor.make_room(self._queue[0].totals):
            redo, self._queue = self._queue, deque()
            self.prepare(redo[0].rows)
            for step in redo:
                self.submit(step.rows, step.learning_rate)
            self._wait_for_oldest()
        step = self._queue.popleft()
        (tokens, targets, mtp_targets), tally = step.counts, step.totals.tally
        return Outcome(
            loss=tally.loss.item() / max(targets, 1),
            aux_loss=tally.balance.item(),
            mtp_loss=tally.mtp_loss.item() / max(mtp_targets, 1),
            grad_norm=step.totals.squares.sqrt().item(),
            learning_rate=step.learning_rate,
            tokens=tokens,
            targets=targets,
            context=int(step.rows.lengths.sum(dtype=np.int64)) / tokens if tokens else 1.0,
            assignments=tally.assignments.numpy(),
            early=self._early,
            end=step.end,
        )

    def close(self) -> None:
        """Destroys the graphs. NCCL cannot shut down while one still holds its communicators."""
        if self._replay is not None:
            with self._stepping():
                torch.cuda.synchronize(self.device)
            self._replay = None
