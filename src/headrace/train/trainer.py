"""The step, eager or replayed as one CUDA graph."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headrace.config import Options
from headrace.data import RowBatch
from headrace.kernels.attention import Packing
from headrace.model.build import Model
from headrace.model.stage import Tally
from headrace.runtime.executor import Executor, outline
from headrace.runtime.storage import Storage
from headrace.schedule.uses import training_uses
from headrace.train.inputs import Inputs, upload
from headrace.train.optimizer import AdamW


class Moment:
    """The time at which the device finishes what has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._clock = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def since(self, earlier: "Moment") -> float:
        """In seconds."""
        self.wait()
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._clock - earlier._clock


@dataclass(frozen=True)
class Outcome:
    loss: float
    aux_loss: float
    grad_norm: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class QueuedStep:
    """A step that the device may still be working on."""

    learning_rate: float
    tokens: int
    targets: int
    end: Moment
    figures: Tensor  # on the host; valid from `end` on

    def outcome(self) -> Outcome:
        self.end.wait()
        loss, aux_loss, grad_norm = self.figures.tolist()
        return Outcome(loss / max(self.targets, 1), aux_loss, grad_norm)


class Trainer:
    def __init__(self, model: Model, storage: Storage, options: Options, packing: Packing) -> None:
        self.device, self.graphed = storage.device, options.cuda_graph == "full"
        self.executor, self.optimizer = Executor(model, storage), AdamW(storage, options)
        self.uses = training_uses(outline(model), options.micro_batches, options.recompute)
        self.inputs = Inputs(options.micro_batches, options.micro_batch_size, options.seq_len, packing, self.device)
        self.tally = Tally.zeros(model.spec.layers, model.spec.experts, self.device)
        self._controls = torch.zeros(2, device=self.device)  # the learning rate, and 1 to update
        self._figures = torch.zeros(3, dtype=torch.float64, device=self.device)
        self._graph: torch.cuda.CUDAGraph | None = None

    def _step(self) -> None:
        """The whole step. It reads and writes fixed buffers only, and never waits for the device."""
        self.tally.clear()
        self.executor.run(self.uses, self.inputs.batches, self.tally)
        norm = self.optimizer.step(learning_rate=self._controls[0], enabled=self._controls[1] != 0)
        torch.stack([self.tally.loss, self.tally.balance.double(), norm.double()], out=self._figures)

    def prepare(self, rows: RowBatch) -> None:
        """On a GPU, compiles the kernels by a step that updates nothing, and captures the graph."""
        if self.device.type != "cuda":
            return
        self.inputs.load(rows)
        self._controls.zero_()
        if not self.graphed:
            self._step()
            return
        # Libraries set up workspaces for each stream, so the warm-up runs on the one that will be captured.
        stream = torch.cuda.Stream(self.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._step()
        stream.synchronize()
        torch.cuda.empty_cache()  # The graph gets its own pool, and cannot use what the warm-up left cached.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self._step()
        self._graph = graph

    def submit(self, rows: RowBatch, learning_rate: float) -> QueuedStep:
        """Queues one step on a global batch and, on a GPU, returns without waiting for it."""
        if self.graphed and self._graph is None:
            self.prepare(rows)
        tokens, targets = self.inputs.load(rows)
        upload(self._controls, np.array([learning_rate, 1]))
        if self._graph is None:
            self._step()
        else:
            self._graph.replay()
        figures = self._figures.to("cpu", non_blocking=True, copy=True)
        return QueuedStep(learning_rate, tokens, targets, Moment(self.device), figures)
