"""The public types that Python callers are handed: in hooks, in callbacks and as results."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, SupportsFloat

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ReadyGradient:
    """This rank's part of one weight's gradient: summed over micro-batches and ranks, and not yet clipped."""

    name: str
    shape: tuple[int, ...]  # of the whole weight
    first: int  # The index of `values[0]` in the flattened weight.
    values: "Tensor"  # Flat, without padding, and possibly empty. Changes in place reach the norm and the update.


@dataclass(frozen=True, kw_only=True)
class Step:
    """A finished step."""

    metrics: Mapping[str, float]  # Its line of metrics.jsonl, with NaN or infinity where that has null.
    rank: int
    stop: Callable[[], None]  # Ends the run early, on all ranks. It is exported as if it had reached its last step.
    log: Callable[[str, SupportsFloat], None] = lambda name, value: None  # Adds a metric to this step's line.


GradientHook = Callable[[ReadyGradient], None]
StepCallback = Callable[[Step], object]


@dataclass(frozen=True, kw_only=True)
class Result:
    """The result of `fit`. Paths are absolute."""

    output_dir: Path
    model: Path | None  # None with `no_export`
    adapter: Path | None  # None without LoRA
    metrics: Mapping[str, float]  # of the last step


@dataclass(frozen=True, kw_only=True)
class Scored:
    """The result of `Session.forward_backward`."""

    loss: float
    logprobs: "list[Tensor]"  # as `Session.forward` gives them


@dataclass(frozen=True)
class TokenLoss:
    """How well one token of the vocabulary is predicted."""

    id: int
    text: str | None  # None without a tokenizer
    count: int  # how often it is the target
    loss: float  # the mean over those


@dataclass(frozen=True)
class Evaluation:
    """The scores of a model on a set of data."""

    loss: float
    tokens: int  # targets
    accuracy: float = math.nan  # the share of the targets that are the likeliest token
    sources: Mapping[str, float] = field(default_factory=dict, hash=False)  # the loss of each entry of the data
    worst_tokens: tuple[TokenLoss, ...] = ()  # Those that add most to the loss, beyond what average targets would.
    figures: Mapping[str, float] = field(default_factory=dict, hash=False)  # what an `objective` adds to the loss

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)
