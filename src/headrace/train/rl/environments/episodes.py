"""One rollout in an environment, while it grows: sampled turns, and the results of their tool calls between them."""

from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from headrace.data.chat.tool_turns import ToolTurns
from headrace.data.prompts import Prompt
from headrace.data.schemas.kinds import Message
from headrace.engine.sampler.examples import as_example
from headrace.engine.sampler.requests import Answer, Request
from headrace.model.parts.router import REPLAY
from headrace.train.rl.environments.instances import Instance

_LONGEST_TOKEN = 256  # characters


def _joined(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """One example with the targets of two, of which `later` continues `earlier`. Each token keeps its first routing."""
    length = len(earlier["input_ids"])
    joined = later | {"labels": earlier["labels"] + later["labels"][length:]}
    for name in later.keys() & {"old_logprobs", REPLAY}:
        joined[name] = torch.cat([earlier[name], later[name][len(earlier[name]) :]])
    return joined


@dataclass(eq=False, kw_only=True)
class Episode:
    """A rollout's state. `request` is for its first turn, and its `max_new_tokens` holds all turns and results."""

    prompt: Prompt  # with the environment's observation
    request: Request
    instance: Instance
    formats: ToolTurns | None  # None if the environment has no tools
    example: dict[str, Any] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    turns: int = 0
    calls: int = 0
    errors: int = 0
    is_cut: bool = False

    def take_turn(self, answer: Answer, max_turns: int) -> Future[list[tuple[Message, bool]]] | None:
        """Adds a finished answer, and starts its calls. Returns None if the rollout ends with it."""
        example = as_example(answer)
        self.example = _joined(self.example, example) if self.example else example
        self.turns += 1
        self.is_cut = answer.finish_reason == "length"
        if self.formats is None:
            return None
        self.messages.append(self.formats.parse(answer.request.ids, answer.without_stop))
        calls = self.messages[-1].get("tool_calls")
        if self.is_cut or not calls:
            return None
        self.is_cut = self.turns == max_turns
        return None if self.is_cut else self.instance.run(calls, self.formats.tool_names)

    def take_results(self, outcomes: list[tuple[Message, bool]]) -> Request | None:
        """The request for the next turn. Returns None, and leaves the results out, if they leave no room for one."""
        assert self.formats is not None
        results = [result for result, _ in outcomes]
        self.calls += len(outcomes)
        self.errors += sum(is_error for _, is_error in outcomes)
        ids = self.example["input_ids"]
        room = self.request.longest - len(ids)
        may_fit = sum(len(result["content"]) for result in results) < room * _LONGEST_TOKEN
        following = self.formats.ids_after(results) if may_fit else None
        if following is None or len(following) >= room:
            self.is_cut = True
            return None
        self.messages += results
        params = replace(self.request.params, max_new_tokens=room - len(following))
        return Request(ids + following, self.request.index, self.request.numbers, params, self.request.images)
