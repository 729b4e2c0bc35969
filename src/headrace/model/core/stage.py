"""The interface of a stage, and the arguments that the executor hands it.

A stage gets its weights and gradient buffers with each call and holds on to neither, so between two calls they may
move. It never makes the host wait for the device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from headrace.base.cost import StageCost
from headrace.kernels.attention.backend import Packing
from headrace.kernels.basic.gemm import matmul_into
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.cache import CacheShape
from headrace.model.core.costs import Sizes
from headrace.model.core.weight import Weight

_Output = TypeVar("_Output")
Writer = Callable[[Tensor, bool], Tensor | None]
"""Writes a gradient to a buffer, or if its flag says so adds it. It may return the norms of that gradient's tiles."""


class Gradient:
    """The buffer for a weight's gradient. Its first use in a step overwrites it, which spares clearing it.

    If it `defers`, a writer waits for `flush`, which the engine calls beside the rest of backward.
    """

    def __init__(self, buffer: Tensor, accumulate: bool, defers: bool = False) -> None:
        self._buffer = buffer
        self._writer: Writer | None = None  # It stays, and so keeps its operands while another stream reads them.
        self.accumulate = accumulate
        self.defers = defers

    @property
    def buffer(self) -> Tensor:
        self.flush()
        return self._buffer

    def write(self, writer: Writer) -> None:
        """Runs `writer`, now or later. Nothing may overwrite its operands any more."""
        if self.defers and self._writer is None:
            self._writer = writer
        else:
            writer(self.buffer, self.accumulate)

    def flush(self) -> Tensor | None:
        """Ends the deferral. If a writer was waiting, it runs, and its result is returned."""
        writer = self._writer if self.defers else None
        self.defers = False
        if writer is None:
            return None
        with torch.no_grad():  # An `AutogradStage`'s operands may require gradients.
            return writer(self._buffer, self.accumulate)

    def add(self, value: Tensor) -> None:
        if self.accumulate:
            self.buffer.add_(value)
        else:
            self.buffer.copy_(value)

    def rows(self, rows: slice) -> "Gradient":
        return Gradient(self.buffer[rows], self.accumulate)

    def add_matmul(self, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
        matmul_into(a, b, self.buffer, self.accumulate, scale)


@dataclass
class Tape:
    """The activations that one stage saves of one micro-batch, from forward to backward. It never holds a weight."""

    saving: bool  # Whether a backward will follow this very forward.
    passes_on: bool = True  # If not, nothing reads the result, and the stage may stop once it has saved.
    recomputes: bool = False  # Whether this forward repeats one, so that the next stage may not pass on.
    keeps_result: bool = False  # Whether attention puts its output in `kept`, which spares recompute that kernel.
    keeps_output: bool = False  # Whether recompute gets the result of `output_of` from forward.
    saved: Any = None
    kept: Any = None  # It outlives `saved`, so that recompute repeats a discrete decision, such as routing, exactly.
    lora_hidden: dict[str, Tensor] = field(default_factory=dict)  # by role. It outlives `saved` too.
    _output: Any = None

    def output_of(self, matmul: Callable[[], _Output]) -> _Output:
        """The result of the stage's last matmul, which selective activation checkpointing spares recompute."""
        if self._output is None:
            output = matmul()
            self._output = output if self.keeps_output else None
        else:
            output = self._output
            self._output = None
        return output


Flow = dict[str, Tensor]
"""Named tensors on their way between stages; backward, their gradients. "hidden" [T, H] is the residual stream.

A stage passes on the entries that it has no use for.
"""

Weights = Mapping[str, Tensor]  # by role
SCALES = " scales"  # It follows the role of a weight that is handed over as FP8 qdata.
TRANSPOSED = " transposed"  # It follows the role of such a weight's transpose, where micro-batches share that.
Gradients = Mapping[str, Gradient]  # by role, without the frozen weights


class StageBase(ABC):
    """A stage's description of itself: its kind, its weights and its cost."""

    kind: str
    # Under context parallelism a stage runs unchanged, communicates through `Batch.cp`, or is refused.
    cp_support: Literal["token-wise", "exchanges", "needs all"] = "token-wise"

    def __init__(self, *weights: Weight) -> None:
        self.weights = {weight.role: weight for weight in weights}

    def revise(self, change: Callable[[Weight], Weight]) -> None:
        """Replaces each weight by `change` of it. The weights that LoRA adds come after them all."""
        self.weights = {role: change(weight) for role, weight in self.weights.items()}
        self.weights |= {added.role: added for weight in self.weights.values() for added in weight.additions}

    @abstractmethod
    def cost(self, sizes: Sizes) -> StageCost:
        """The work that the stage executes, and its memory."""

    def flops(self, context: float) -> float:
        """The model FLOPs of training one token, in documents of `context` tokens. Recompute does not count."""
        return sum(training_flops(weight) for weight in self.weights.values() if weight.kind in ("matrix", "table"))


class Stage(StageBase):
    """A piece of the model with an explicit forward and backward, which the plan schedules as a unit."""

    @abstractmethod
    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow: ...

    @abstractmethod
    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow: ...

    def sliced(self, count: int) -> "Stage":
        """A stage with the same results, which saves memory by working in up to `count` slices."""
        return self

    def cache_shapes(self, max_length: int) -> list[CacheShape]:
        """What a stage that mixes tokens keeps of sequences of up to `max_length` tokens, to decode their next."""
        return []

    def decode_transient(self, sizes: Sizes, max_length: int) -> int:
        """A bound on the bytes that reading that cache allocates in a decode step, beyond those of its `cost`."""
        return 0

    def attention_backend(self, device: torch.device, dtype: torch.dtype, packing: Packing, cp_size: int) -> str | None:
        return None


class LossStage(StageBase):
    """The last stage, which computes the loss. Forward and backward are one use, so that no logits are saved."""

    kind = "head"
    cp_support = "exchanges"  # MTP and DPO do.

    @abstractmethod
    def loss(
        self, weights: Weights, gradients: Gradients | None, flow: Flow, batch: Batch, loss_sums: LossSums
    ) -> Flow: ...


def training_flops(weight: Weight) -> int:
    """The FLOPs of one token's forward and backward through a weight. A frozen one has no weight gradient."""
    return (4 if weight.frozen else 6) * weight.size


def continuing(gradients: Gradients) -> Gradients:
    """The same gradient buffers, set to accumulate, for a second contribution within one use."""
    return {role: Gradient(gradient.buffer, accumulate=True) for role, gradient in gradients.items()}


def without(flow: Flow, *names: str) -> Flow:
    return {name: tensor for name, tensor in flow.items() if name not in names}
