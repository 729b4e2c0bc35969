"""What a stage is, and what the executor hands it.

A stage gets its weights and gradient buffers with each call and holds on to neither, so between two calls they may
move. It reads nothing of the device from the host.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch import Tensor

from headrace.kernels.attention import Packing
from headrace.kernels.dense import accumulate_product


@dataclass(frozen=True)
class Weight:
    """The description of one tensor of the model. Stages that name the same weight share it."""

    role: str
    layer: int | None
    shape: tuple[int, ...]
    init: Literal["normal", "uniform", "ones", "zeros"] = "normal"  # Uniform is within 1 / sqrt(columns) of 0.
    parts: tuple[int, ...] = ()  # Rows of the projections that are stacked in it, or in each of its experts.
    zero_row: int | None = None
    chain: Literal["dense", "fc1", "fc2"] | None = None  # It is prefetched in this one. None stays whole on each rank.
    frozen: bool = False  # It gets no gradient buffer, and has no optimizer state.
    dtype: Literal["float32", "int64"] | None = None  # for a frozen one that is not held in the run's precision

    @property
    def name(self) -> str:
        return self.role if self.layer is None else f"layers.{self.layer}.{self.role}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Gradient:
    """Where a weight's gradient goes. Its first use in a step overwrites the buffer, which spares clearing it."""

    buffer: Tensor
    accumulate: bool

    def add(self, value: Tensor) -> None:
        (self.buffer.add_ if self.accumulate else self.buffer.copy_)(value)

    def add_product(self, a: Tensor, b: Tensor, scale: float = 1.0) -> None:
        accumulate_product(a, b, self.buffer, self.accumulate, scale)


@dataclass(frozen=True)
class Tally:
    """Sums over a step, which stages add to."""

    loss: Tensor  # cross-entropy, summed over targets
    mtp_loss: Tensor  # likewise
    balance: Tensor  # the balance loss, without its coefficient
    assignments: Tensor  # [layers, E]


@dataclass(frozen=True)
class Batch:
    """One micro-batch of R packed rows of S tokens. The weights refer to the global batch, so gradients just add up."""

    tokens: Tensor  # [T]
    targets: Tensor  # [T], the token to predict, or negative
    positions: Tensor  # [R, S]
    lengths: Tensor  # [R, S], of the token's document; 0 for padding
    target_weight: Tensor  # [1], 1 / targets of the step
    mtp_weight: Tensor  # [1], 1 / those of them that multi-token prediction has too
    row_weight: Tensor  # [R, 1], 1 / (real tokens of the row * real tokens of the step)
    packing: Packing


@dataclass
class Tape:
    """What one stage keeps of one micro-batch between forward and backward. It never holds a weight."""

    saving: bool  # Whether a backward will follow this very forward.
    passes_on: bool = True  # If not, nothing reads the result, and the stage may stop once it has saved.
    saved: tuple[Any, ...] = ()
    choice: Any = None  # A discrete decision. It outlives `saved`, so that recompute repeats it exactly.


Flow = dict[str, Tensor]
"""Named tensors on their way between stages; backward, their gradients. "hidden" [T, H] is the residual stream.

A stage passes on the entries that it has no use for.
"""

Weights = Mapping[str, Tensor]  # by role
Gradients = Mapping[str, Gradient]  # by role, without the frozen weights


class Stage(Protocol):
    weights: dict[str, Weight]

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow: ...

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow: ...


class LossStage(Protocol):
    """The turning point. Forward and backward are one use, so that the logits need not be kept between them."""

    weights: dict[str, Weight]

    def loss(self, weights: Weights, gradients: Gradients | None, flow: Flow, batch: Batch, tally: Tally) -> Flow: ...


def by_role(*weights: Weight) -> dict[str, Weight]:
    return {weight.role: weight for weight in weights}


def without(flow: Flow, *names: str) -> Flow:
    return {name: tensor for name, tensor in flow.items() if name not in names}
