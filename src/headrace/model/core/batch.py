"""A micro-batch, and the interface of the objective that makes a loss of its logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.attention.backend import Packing
from headrace.kernels.basic.loss import cross_entropy
from headrace.kernels.forest import Forest
from headrace.model.core.cache import CacheAccess
from headrace.model.core.context_parallel import ContextParallel
from headrace.model.core.images import ImageInputs


@dataclass(frozen=True)
class LossSums:
    """The losses and counts of a step, which stages add to."""

    loss: Tensor  # the objective's, before it is divided by the number of targets or pairs
    mtp_loss: Tensor  # cross-entropy, summed over targets
    aux_loss: Tensor  # the load-balancing loss, without its coefficient
    tokens_per_expert: Tensor  # [layers, E]
    metrics: Tensor  # other sums, which the objective names


@dataclass(frozen=True)
class Scores:
    """The head's results for each token of a micro-batch. They are zero where a token has no target."""

    losses: Tensor  # [T] in fp32
    hits: Tensor  # [T]: whether the target is the likeliest token, in a use without gradients


@dataclass(frozen=True)
class Batch:
    """One micro-batch of R packed sequences of S tokens.

    The loss weights refer to the global batch, so the gradients of micro-batches just add up.
    """

    tokens: Tensor  # [T]
    targets: Tensor  # [T], the token to predict, or negative
    forest: Forest
    lengths: Tensor  # [R, S], of an example that the token is in; 0 for padding. It says nothing of the layout.
    target_weight: Tensor  # [1], 1 / the denominator of the step's loss: its targets, or its pairs
    mtp_weight: Tensor  # [1], 1 / targets that multi-token prediction has too
    sequence_weight: Tensor  # [R, 1], 1 / (real tokens of the sequence * real tokens of the step)
    packing: Packing
    scores: Scores | None = None  # Fixed buffers, where they are wanted.
    noise: Tensor | None = None  # [2, T, 1]: each token's random numbers, in a step that has dropout
    objective: "Objective | None" = None  # where it is not the cross-entropy
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # [T, ...], in fixed buffers
    cp: ContextParallel | None = None  # With it, all other fields describe only this rank's tokens.
    mtp_targets: Tensor | None = None  # [T], the token after the next, or negative
    cache: CacheAccess | None = None  # With it, the stages that mix tokens prefill or decode, and no backward follows.
    images: ImageInputs | None = None  # in a run that has any

    @property
    def positions(self) -> Tensor:
        """Each token's position in its examples, [R, S]."""
        return self.forest.positions


class Column(NamedTuple):
    """A per-token input or output of a batch, beside its target."""

    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    absent: float = 0  # its value where the data gives none


@dataclass(frozen=True)
class Logits:
    """The logits of a chunk of a micro-batch's tokens, before the head's scale and soft cap."""

    values: Tensor  # [C, V]
    tokens: slice
    targets: Tensor  # [C]
    scale: float
    cap: float | None

    def losses(self) -> Tensor:
        """The cross-entropies [C] in fp32: minus each target's log-probability, and 0 without a target."""
        return cross_entropy(self.values, self.targets, self.scale, None, self.cap)

    def differentiate(self, weight: Tensor) -> Tensor:
        """Returns `losses`, and overwrites `values` with the gradient of their weighted sum. `weight` is [1] or [C]."""
        return cross_entropy(self.values, self.targets, self.scale, weight, self.cap)

    def scaled(self, values: Tensor) -> Tensor:
        """Applies the scale and the soft cap to some of `values`, in fp32."""
        scaled = values.float() * self.scale
        return scaled if self.cap is None else self.cap * (scaled / self.cap).tanh()

    def slope(self, scaled: Tensor) -> Tensor | float:
        """The derivative of `scaled`, from its result."""
        return self.scale if self.cap is None else self.scale * (1 - (scaled / self.cap).square())


Sweep = Callable[[], Iterator[Logits]]  # Each call computes the logits anew, and each chunk overwrites the one before.


class Objective(ABC):
    """A training loss over the head's logits.

    It adds its loss to `LossSums.loss`, and the sums that `metrics` names to `LossSums.metrics`.
    """

    metrics: tuple[str, ...] = ()
    sweeps = 1  # for its gradient

    @property
    def columns(self) -> Mapping[str, Column]:
        return {}

    @abstractmethod
    def score(self, sweep: Sweep, batch: Batch, loss_sums: LossSums) -> None:
        """Adds the loss and the metrics, without a gradient."""

    @abstractmethod
    def differentiate(self, sweep: Sweep, batch: Batch, loss_sums: LossSums) -> Iterator[Logits]:
        """Adds the loss, and yields each chunk, in order, once its values are their gradient."""
