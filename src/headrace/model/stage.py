"""What a stage is, and what the executor hands it.

A stage gets its weights and gradient buffers with each call and holds on to neither, so between two calls they may
move. It reads nothing of the device from the host.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from headrace.base.cost import StageCost
from headrace.kernels.attention.backend import Packing
from headrace.kernels.basic.gemm import matmul_into
from headrace.model.sizes import Sizes
from headrace.model.span import Span
from headrace.model.weight import Weight

if TYPE_CHECKING:
    from headrace.model.objectives.objective import Objective


@dataclass(frozen=True)
class Gradient:
    """Where a weight's gradient goes. Its first use in a step overwrites the buffer, which spares clearing it."""

    buffer: Tensor
    accumulate: bool

    def add(self, value: Tensor) -> None:
        (self.buffer.add_ if self.accumulate else self.buffer.copy_)(value)

    def rows(self, rows: slice) -> "Gradient":
        return Gradient(self.buffer[rows], self.accumulate)

    def add_product(self, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
        matmul_into(a, b, self.buffer, self.accumulate, scale)


@dataclass(frozen=True)
class Tally:
    """Sums over a step, which stages add to."""

    loss: Tensor  # the objective's, summed over its terms
    mtp_loss: Tensor  # cross-entropy, summed over targets
    balance: Tensor  # the balance loss, without its coefficient
    assignments: Tensor  # [layers, E]
    figures: Tensor  # other sums, which the objective names


@dataclass(frozen=True)
class Scores:
    """What the head finds for each token of a micro-batch. Zero where it has no target."""

    losses: Tensor  # [T] in fp32
    hits: Tensor  # [T]: whether the target is the likeliest token, in a use without gradients


@dataclass(frozen=True)
class Batch:
    """One micro-batch of R packed rows of S tokens. The weights refer to the global batch, so gradients just add up."""

    tokens: Tensor  # [T]
    targets: Tensor  # [T], the token to predict, or negative
    positions: Tensor  # [R, S]
    lengths: Tensor  # [R, S], of the token's document; 0 for padding
    target_weight: Tensor  # [1], 1 / terms of the step's loss: its targets, or its pairs
    mtp_weight: Tensor  # [1], 1 / targets that multi-token prediction has too
    row_weight: Tensor  # [R, 1], 1 / (real tokens of the row * real tokens of the step)
    packing: Packing
    scores: Scores | None = None  # Fixed buffers, where they are wanted.
    noise: Tensor | None = None  # [2, T, 1]: each token's random numbers, in a step that has dropout
    objective: "Objective | None" = None  # where it is not the cross-entropy
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # [T, ...], in fixed buffers
    span: Span | None = None  # Where rows span ranks, all else is about this rank's pieces of them.


@dataclass
class Tape:
    """What one stage keeps of one micro-batch between forward and backward. It never holds a weight."""

    saving: bool  # Whether a backward will follow this very forward.
    passes_on: bool = True  # If not, nothing reads the result, and the stage may stop once it has saved.
    keeps_result: bool = False  # Whether attention makes its result its `choice`, which spares recompute that kernel.
    saved: Any = None
    choice: Any = None  # A discrete decision. It outlives `saved`, so that recompute repeats it exactly.


Flow = dict[str, Tensor]
"""Named tensors on their way between stages; backward, their gradients. "hidden" [T, H] is the residual stream.

A stage passes on the entries that it has no use for.
"""

Weights = Mapping[str, Tensor]  # by role
SCALES = " scales"  # It follows the role of a weight that is handed over as 8-bit codes.
TRANSPOSED = " transposed"  # It follows the role of such a weight's transpose, where micro-batches share that.
Gradients = Mapping[str, Gradient]  # by role, without the frozen weights


class Described(ABC):
    """What every stage tells of itself."""

    kind: str
    # What it does where a row spans ranks: nothing else, use `Batch.span`, or refuse.
    along_row: Literal["token-wise", "exchanges", "needs all"] = "token-wise"

    def __init__(self, *weights: Weight) -> None:
        self.weights = {weight.role: weight for weight in weights}

    def revise(self, change: Callable[[Weight], Weight]) -> None:
        """Replaces each weight. What LoRA adds to them follows them all."""
        self.weights = {role: change(weight) for role, weight in self.weights.items()}
        self.weights |= {added.role: added for weight in self.weights.values() for added in weight.additions}

    @abstractmethod
    def cost(self, sizes: Sizes) -> StageCost:
        """The work that it executes, and its memory."""

    def flops(self, context: float) -> float:
        """The arithmetic that training a token needs, in documents of `context` tokens. Recompute does not count."""
        return sum(training_flops(weight) for weight in self.weights.values() if weight.kind in ("matrix", "table"))


class Stage(Described):
    @abstractmethod
    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow: ...

    @abstractmethod
    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow: ...

    def sliced(self, count: int) -> "Stage":
        """A stage with the same results, which takes less memory by working in up to so many turns."""
        return self

    def attention_backend(self, device: torch.device, dtype: torch.dtype, packing: Packing) -> str | None:
        return None


class LossStage(Described):
    """The turning point. Forward and backward are one use, so that the logits need not be kept between them."""

    kind = "head"
    along_row = "exchanges"  # MTP and DPO do.

    @abstractmethod
    def loss(self, weights: Weights, gradients: Gradients | None, flow: Flow, batch: Batch, tally: Tally) -> Flow: ...


def training_flops(weight: Weight) -> int:
    """Of taking a token through it and back. A frozen one has no gradient of its own."""
    return (4 if weight.frozen else 6) * weight.size


def continuing(gradients: Gradients) -> Gradients:
    """For a second contribution within one use."""
    return {role: Gradient(gradient.buffer, accumulate=True) for role, gradient in gradients.items()}


def without(flow: Flow, *names: str) -> Flow:
    return {name: tensor for name, tensor in flow.items() if name not in names}
