"""What an objective is, and the one that a step has by default."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.basic.loss import cross_entropy
from headrace.model.stage import Batch, Tally


class Column(NamedTuple):
    """Something that a batch has for each token, beside its target."""

    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    absent: float = 0  # its value where the data gives none


@dataclass(frozen=True)
class Logits:
    """Those of a chunk of a micro-batch's tokens, before the head's scale and cap."""

    values: Tensor  # [C, V]
    tokens: slice
    targets: Tensor  # [C]
    scale: float
    cap: float | None

    def losses(self) -> Tensor:
        """[C] in fp32: minus each target's log-probability, and 0 without a target."""
        return cross_entropy(self.values, self.targets, self.scale, None, self.cap)

    def differentiate(self, weight: Tensor) -> Tensor:
        """Also overwrites `values` with the gradient of the weighted losses' sum. `weight` is [1] or [C]."""
        return cross_entropy(self.values, self.targets, self.scale, weight, self.cap)

    def scaled(self, values: Tensor) -> Tensor:
        """Some of `values` as the softmax takes them, in fp32."""
        scaled = values.float() * self.scale
        return scaled if self.cap is None else self.cap * (scaled / self.cap).tanh()

    def slope(self, scaled: Tensor) -> Tensor | float:
        """The derivative of `scaled`, from its result."""
        return self.scale if self.cap is None else self.scale * (1 - (scaled / self.cap).square())


Sweep = Callable[[], Iterator[Logits]]  # Each call computes the logits anew, and each chunk overwrites the one before.


class Objective(ABC):
    """It adds its loss to `tally.loss`, and the sums that `figures` names to `tally.figures`."""

    figures: tuple[str, ...] = ()
    sweeps = 1  # for its gradient

    @property
    def columns(self) -> Mapping[str, Column]:
        return {}

    @abstractmethod
    def score(self, sweep: Sweep, batch: Batch, tally: Tally) -> None: ...

    @abstractmethod
    def differentiate(self, sweep: Sweep, batch: Batch, tally: Tally) -> Iterator[Logits]:
        """Yields each chunk, in order, once its values are their gradient."""


class TokenWise(Objective):
    """A sum over tokens, for which one sweep is enough."""

    @abstractmethod
    def losses(self, logits: Logits, batch: Batch, tally: Tally, differentiates: bool) -> Tensor:
        """[C]. If it `differentiates`, it leaves their gradient in `logits`."""

    def _add(self, logits: Logits, batch: Batch, tally: Tally, differentiates: bool) -> None:
        losses = self.losses(logits, batch, tally, differentiates)
        tally.loss.add_(losses.sum())
        if batch.scores is not None:
            batch.scores.losses[logits.tokens].copy_(losses)

    def score(self, sweep: Sweep, batch: Batch, tally: Tally) -> None:
        for logits in sweep():
            self._add(logits, batch, tally, differentiates=False)
            if batch.scores is not None:  # The scale and the cap keep the logits' order.
                batch.scores.hits[logits.tokens].copy_(logits.values.argmax(-1) == logits.targets)

    def differentiate(self, sweep: Sweep, batch: Batch, tally: Tally) -> Iterator[Logits]:
        for logits in sweep():
            self._add(logits, batch, tally, differentiates=True)
            yield logits


class CrossEntropy(TokenWise):
    def losses(self, logits: Logits, batch: Batch, tally: Tally, differentiates: bool) -> Tensor:
        return logits.differentiate(batch.target_weight) if differentiates else logits.losses()


CROSS_ENTROPY = CrossEntropy()
