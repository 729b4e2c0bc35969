"""The loop that draws the turns of many rollouts at once, while others wait for their tools.

The sampler's rounding depends on what else is in its batch, so a rollout must not come back whenever its tools happen
to end. It comes back at a decode step that follows from the step of its call, and the sampler waits for it there. Once
those waits add up to `PATIENCE_SECONDS`, it waits no more: slow tools cost the same bits, and not the others' time.
"""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Any, NamedTuple

from headrace.engine.sampler.requests import Answer
from headrace.train.rl.environments.episodes import Episode
from headrace.train.rl.rollouts import Turns

PATIENCE_SECONDS = 2.0  # for all of a step's rollouts together
_INTERVAL = 16  # Decode steps between returns. Those that come back together share a prefill.


class _Waiting(NamedTuple):
    episode: Episode
    results: Future[Any]
    since: int  # the step of its call


class TurnLoop:
    """Runs episodes to their ends. Unless it is `paced`, as for a server, each comes back as soon as it can."""

    def __init__(self, turns: Turns, max_turns: int, paced: bool) -> None:
        self._turns = turns
        self._max_turns = max_turns
        self._interval = _INTERVAL if paced else 1
        self._patience = PATIENCE_SECONDS if paced else 0.0
        self._steps = 0
        self._sampling: dict[Answer, Episode] = {}
        self._waiting: list[_Waiting] = []

    def run(self, episodes: Sequence[Episode]) -> None:
        self._start(episodes)
        while self._turns.busy or self._waiting:
            if self._turns.busy:
                self._step()
            for episode, results, _ in self._take_ready():
                if request := episode.take_results(results.result()):
                    self._sampling[self._turns.add(request)[0]] = episode

    def _start(self, episodes: Sequence[Episode]) -> None:
        """Queues the first turns. A group's rollouts share one request as far as their observations are the same."""
        for _, alike in itertools.groupby(episodes, lambda x: (x.request.index, x.request.ids)):
            group = list(alike)
            numbers = range(group[0].request.numbers.start, group[-1].request.numbers.stop)
            self._sampling.update(zip(self._turns.add(replace(group[0].request, numbers=numbers)), group, strict=True))

    def _step(self) -> None:
        self._steps += 1
        for answer in self._turns.step():
            if answer.finish_reason:
                episode = self._sampling.pop(answer)
                if results := episode.take_turn(answer, self._max_turns):
                    self._waiting.append(_Waiting(episode, results, self._steps))

    def _take_ready(self) -> list[_Waiting]:
        """Those that come back now, in the order of their calls."""
        if not self._turns.busy:
            due = self._waiting
            wait([x.results for x in due], return_when=FIRST_COMPLETED)  # So far, nobody is held up.
        elif self._steps % self._interval == 0:
            due = [x for x in self._waiting if x.since <= self._steps - self._interval]
        else:
            return []
        began = time.monotonic()
        done = wait([x.results for x in due], max(self._patience, 0)).done
        self._patience -= time.monotonic() - began
        ready = [x for x in due if x.results in done]
        self._waiting = [x for x in self._waiting if x.results not in done]
        return ready
