"""The step runner: one plan with its optimizer, run eagerly or replayed from CUDA graphs."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

from headrace.base.public_types import GradientHook, ReadyGradient
from headrace.engine.graphs import LendingGraph, capture, release
from headrace.engine.inputs import Inputs, StepBatch
from headrace.engine.optimizer import AdamWConfig, Optimizer, RouterBiases
from headrace.engine.state import TrainState
from headrace.runtime.buffers import StepSums
from headrace.runtime.executor import Executor
from headrace.runtime.streams import Lanes
from headrace.schedule.plan import Op, Plan


class Timestamp:
    """The time at which the device finishes what has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._clock = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def since(self, earlier: "Timestamp") -> float:
        """The seconds from `earlier` to this one. It waits for the device."""
        self.wait()
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._clock - earlier._clock


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    """The settings of the optimizer and of CUDA graphs."""

    adam: AdamWConfig
    router_bias_rate: float
    cuda_graph: Literal["full", "local", "off"]


class StepRunner(ABC):
    """The base of `FusedStep` and `GradAccumStep`: the executor, the optimizer, the warm-up and the CUDA graphs.

    A subclass says in `perform` what follows each operation of the plan, and loads and launches its batches.
    """

    def __init__(
        self,
        state: TrainState,
        config: StepConfig,
        inputs: Inputs,
        hooks: Sequence[GradientHook] = (),
        plan: Plan | None = None,
    ) -> None:
        """`plan` replaces the strategy's own, for experiments. Only such a plan may wait needlessly."""
        storage = state.storage
        strategy = state.strategy
        self.state = state
        self.storage = storage
        self.device = storage.device
        self.cuda_graph = config.cuda_graph
        self.inputs = inputs
        self.hooks = hooks
        self.executor = Executor(state.model, storage, plan or strategy.plan, state.world, inputs.batches)
        self.streams = self.executor.streams  # They issue the operations of one launch.
        if self.executor.needless_waits and plan is None:
            raise AssertionError(f"The plan would stall: {self.executor.needless_waits[0]}")
        self.optimizer = Optimizer(storage, config.adam)
        self.biases = RouterBiases(state.model, storage, config.router_bias_rate)
        self._early = strategy.placement.early
        updated_apart = {op.weight for op in self.executor.plan.ops if op.kind == "update"}
        self._updated_last = [name for name in self.executor.plan.model_graph.trained if name not in updated_apart]
        self._lanes = Lanes(self.device)
        self._releases_gradients = strategy.releases_gradients
        if not self._releases_gradients:  # Then activations and all gradients coexist anyway.
            for name in storage.resident_gradients:
                storage.gradient(name)
        self._learning_rate = torch.zeros((), device=self.device)
        self._halted = torch.zeros((), dtype=torch.bool, device=self.device)
        self._replay: Callable[[], None] | None = None
        self._warm_stream: torch.cuda.Stream | None = None  # on which the graphs were captured
        self._lent_bytes = 0  # of the activations' memory, once a sampler has asked for it
        self._stepping = functools.partial(state.world.heartbeat.step, self.device)  # The watchdog looks for hangs.

    @abstractmethod
    def perform(self, op: Op) -> None:
        """Runs one operation. None waits for the device, and what varies between steps is in fixed buffers."""

    def _perform_norm(self, op: Op) -> None:
        """The operation's share of the gradient hooks and the gradient norm, once the executor has run it."""
        match op.kind:
            case "ready":
                self._finish_gradient(op)
            case "sum":
                self.executor.step_sums.grad_norm_sq.copy_(self.optimizer.local_norm_sq())

    def _perform_optimizer(self, op: Op) -> None:
        """The operation's share of the optimizer step, once the executor has run it."""
        step_sums = self.executor.step_sums
        match op.kind:
            case "decide":
                # It stays set, so that steps which are already queued behind an overflow commit nothing either.
                self._halted |= self.executor.overflowed()
                norm_sq = None if self._early else step_sums.grad_norm_sq
                self.optimizer.decide(norm_sq, self._learning_rate, enabled=~self._halted)
            case "update":
                self._update(op)
            case "end":
                self._lanes.run(self._update_whole, self._updated_last)
                self.biases.update(step_sums.loss_sums.tokens_per_expert, commit=self.optimizer.finish())

    def _finish_gradient(self, op: Op) -> None:
        name = str(op.weight)
        share = self.storage.shards[name].share
        shape = self.storage.model_graph.weights[name].shape
        gradient = self.executor.buffers.gradient(op)[: share.count]
        deferred = self.executor.deferred.get(name)
        tile_norms = deferred.flush() if deferred else None
        for hook in self.hooks:
            hook(ReadyGradient(name, shape, share.first, gradient))
        self.optimizer.add_to_norm(name, gradient if self.hooks or tile_norms is None else tile_norms)

    def _update_whole(self, name: str) -> None:
        self.optimizer.update(name, range(self.storage.shards[name].share.size), {})

    def _update(self, op: Op) -> None:
        assert op.weight is not None and op.part is not None
        buffers = self.executor.buffers
        summed = {"gradient": buffers.gradient(op)[op.part.start : op.part.stop]} if op.sums else {}
        group = self.executor.groups[op.communicator] if op.communicator else None
        self.optimizer.update(op.weight, op.part, {**buffers.staged(op), **summed}, group)

    def prepare(self, rows: StepBatch) -> None:
        """Warms a GPU up, by a step that compiles kernels, connects ranks and leaves no trace, and then captures."""
        self.close()
        needed = self.cuda_graph != "off" or self.state.world.size > 1  # On a long sequence it takes minutes.
        if self.device.type == "cuda" and needed:
            with self._stepping():
                self._warm_up(rows)
        self._halted.fill_(False)

    def _warm_up(self, rows: StepBatch) -> None:
        self.inputs.load(rows)
        self._halted.fill_(True)
        # Libraries set up workspaces for each stream, so the warm-up runs on the one that will compute.
        graphed = self.cuda_graph != "off"
        priority = self.streams.compute_priority
        stream = torch.cuda.Stream(self.device, priority) if graphed else torch.cuda.current_stream()
        stream.wait_stream(torch.cuda.current_stream())
        hooks = self.hooks
        self.hooks = [lambda _: None for _ in hooks]  # A step with hooks takes other kernels for its norm.
        with torch.cuda.stream(stream):
            self.streams.issue(self.perform)
        self.hooks = hooks
        if graphed:
            self._warm_stream = stream
            self._replay = self._capture(stream)

    def _capture(self, stream: torch.cuda.Stream) -> Callable[[], None]:
        if self._releases_gradients:
            self.storage.release_gradients()
        if self._lent_bytes:
            return LendingGraph(self.cuda_graph, self.streams, self.perform, stream, self._lent_bytes)
        size = self.state.strategy.graph_bytes

        def perform(op: Op) -> None:
            if op.kind == "begin":  # Freed memory merges only within a block, so the graph's pool starts as one.
                torch.empty(size, dtype=torch.uint8, device=self.device)
            self.perform(op)

        return capture(self.cuda_graph, self.streams, perform, stream)

    @contextmanager
    def memory_freed(self) -> Iterator[None]:
        """Frees the memory of the step's activations for other work, and then captures again what it had captured.

        Collective, and only between steps. After an error, the next step prepares itself.
        """
        stream = self._warm_stream if self._replay else None
        self.close()
        if self._releases_gradients:
            self.storage.release_gradients()
        if stream:
            torch.cuda.empty_cache()
        yield
        if stream:
            with self._stepping():
                self._replay = self._capture(stream)

    def _launch(self) -> StepSums:
        """Queues the plan on the loaded batch. Its sums are valid once the current stream has got this far."""
        if self._replay is None:
            self.streams.issue(self.perform)
        else:
            self._replay()
        return self.executor.step_sums.to_host()

    def close(self) -> None:
        """Destroys the graphs. NCCL cannot shut down while one still holds its communicators."""
        if self._replay is not None:
            with self._stepping():
                torch.cuda.synchronize(self.device)
            if isinstance(self._replay, LendingGraph):
                release(self._replay.block)
            self._replay = None
