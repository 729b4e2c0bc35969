"""Rollouts: the model's attempts at prompts, and the source from which their turns are drawn."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from headrace.data.prompts import Prompt
from headrace.engine.sampler.examples import as_example, for_other_ranks, from_any_rank
from headrace.engine.sampler.requests import Answer, Request, SamplingParams
from headrace.engine.sampler.sampler import Sampler

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Text = str | list[dict[str, Any]] | list[int]  # as a reward gets it: a string, messages or, without a tokenizer, ids


class Turns(Protocol):
    """A source of turns while it is open: ids go in, and ids, log-probabilities and perhaps routing come out."""

    @property
    def busy(self) -> bool: ...

    def add(self, request: Request) -> list[Answer]:
        """Queues a request, and returns its answers, which `step` fills in."""

    def step(self) -> list[Answer]:
        """Does some work, and returns the answers that have grown."""


class TurnSource(Protocol):
    """Whatever answers for the model. Its methods are collective: all ranks must call them alike."""

    def open(self, shares: Sequence[Sequence[Request]]) -> AbstractContextManager[Turns]:
        """Makes room for any one of `shares`, which are the ranks' requests at their longest."""

    def weights_changed(self) -> None:
        """Tells it that the trainer's weights are others than at the last `open`."""

    def check(self, sampler_kl: float) -> None:
        """Raises a `RolloutError` if that gap to the trainer shows other weights. It precedes the update."""


class BuiltInSource:
    """The built-in sampler. It reads the trainer's own weights, so they are never stale."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def open(self, shares: Sequence[Sequence[Request]]) -> AbstractContextManager[Turns]:
        return self._sampler.turn(shares)

    def weights_changed(self) -> None:
        pass

    def check(self, sampler_kl: float) -> None:
        pass


@dataclass(kw_only=True)
class Rollout:
    """One attempt at a prompt, of one turn or several."""

    record: Prompt
    examples: list[dict[str, Any]]  # of its turns, as `Session.sample` gives them. Each drawn token is a target once.
    prompt: Text
    completion: Text
    completion_ids: list[int]
    is_cut: bool  # True if a limit ended it.
    environment: Any = None  # Rewards get it. It stays on its rank.
    # By name, with None for "does not apply". An environment enters its own, and the reward functions add theirs.
    rewards: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None  # the weighted sum of those that apply
    metrics: dict[str, float] = field(default_factory=dict)  # A step logs the mean of each.
    extras: dict[str, str] = field(default_factory=dict)  # what rewards have noted with `log_extra`

    def for_other_ranks(self) -> "Rollout":
        """The rollout without what must stay on its rank: its environment, and its record, which every rank has."""
        examples = [for_other_ranks(example) for example in self.examples]
        return replace(self, record=Prompt(self.record.place, [], {}), examples=examples, environment=None)

    def with_record(self, record: Prompt) -> "Rollout":
        """The inverse of `for_other_ranks`, but for the environment."""
        return replace(self, record=record, examples=[from_any_rank(x, record.images) for x in self.examples])


class Actor(Protocol):
    """Makes the rollouts of a task."""

    def roll_out(
        self, source: TurnSource, shares: Sequence[Sequence[Request]], rank: int, prompts: Sequence[Prompt]
    ) -> list[Rollout]:
        """The rollouts of `shares[rank]`, by request and number. A request's `index` is its place in `prompts`."""


def share_out(prompts: Sequence[Prompt], answers: int, params: SamplingParams, ranks: int) -> list[list[Request]]:
    """Each rank's requests. A prompt's noise follows from its place among all, so it is the same on any rank."""
    requests = [Request(x.ids, index, range(answers), params, x.images) for index, x in enumerate(prompts)]
    return [requests[rank::ranks] for rank in range(ranks)]


class SingleTurn:
    """The actor of a task without an environment: a rollout is one answer."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase | None") -> None:
        self._tokenizer = tokenizer

    def roll_out(
        self, source: TurnSource, shares: Sequence[Sequence[Request]], rank: int, prompts: Sequence[Prompt]
    ) -> list[Rollout]:
        with source.open(shares) as turns:
            answers = [answer for request in shares[rank] for answer in turns.add(request)]
            while turns.busy:
                turns.step()
        return [self.rollout(prompts[answer.request.index], as_example(answer)) for answer in answers]

    def rollout(self, record: Prompt, example: dict[str, Any]) -> Rollout:
        """The rollout whose completion is all of `example` after the prompt."""
        ids = example["input_ids"][len(record.ids) :]
        is_cut = example["finish_reason"] == "length"
        completion = self._text(ids if is_cut else ids[:-1])
        is_chat = isinstance(record.given, list)
        return Rollout(
            record=record,
            examples=[example],
            prompt=self._text(record.ids) if record.given is None else record.given,
            completion=[{"role": "assistant", "content": completion}] if is_chat else completion,
            completion_ids=ids,
            is_cut=is_cut,
        )

    def _text(self, ids: list[int]) -> str | list[int]:
        if self._tokenizer is None:
            return list(ids)
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
