"""What the sampler is asked for, and the answers that it fills in. This module imports no torch."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from headrace.base.images import PlacedImage


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The settings by which an answer is drawn and ended. A `top_k` of 0 and a `top_p` of 1 keep every token."""

    max_new_tokens: int
    temperature: float  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: frozenset[int] = frozenset()
    seed: int = 0


@dataclass(eq=False)
class Request:
    """A prompt to answer. The noise follows from the seed, the `index`, an answer's number and the position."""

    ids: list[int]
    index: int
    numbers: range  # of its answers
    params: SamplingParams
    images: tuple[PlacedImage, ...] = ()  # None has the last of the ids, which a decode step embeds.
    routing: np.ndarray | None = None  # [all ids but the last, layers, top_k], once they have been prefilled

    @property
    def longest(self) -> int:
        """The length of the prompt with its longest answer."""
        return len(self.ids) + self.params.max_new_tokens


@dataclass(eq=False)
class Answer:
    """One answer to a request, as far as it has been drawn."""

    request: Request
    number: int
    tokens: list[int] = field(default_factory=list)  # with the stop token
    logprobs: list[float] = field(default_factory=list)
    routing: list[np.ndarray] = field(default_factory=list)  # [layers, top_k] of the token before each of `tokens`
    finish_reason: Literal["stop", "length"] | None = None

    @property
    def ids(self) -> list[int]:
        return self.request.ids + self.tokens

    @property
    def without_stop(self) -> list[int]:
        return self.tokens[:-1] if self.finish_reason == "stop" else self.tokens

    def append(self, token: int, logprob: float, routing: np.ndarray | None) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if routing is not None:
            self.routing.append(routing)
        params = self.request.params
        if token in params.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) == params.max_new_tokens:
            self.finish_reason = "length"

    def routing_so_far(self) -> np.ndarray | None:
        """The experts of all `ids` but the last, [tokens, layers, top_k], or None if none are known."""
        parts = [] if self.request.routing is None else [self.request.routing]
        parts += [np.stack(self.routing)] if self.routing else []
        return np.concatenate(parts) if parts else None
