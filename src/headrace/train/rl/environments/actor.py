"""The actor of a task with an environment: it resets an instance for each rollout, and asks that for its reward."""

import copy
import json
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from headrace.config import Options
from headrace.data.chat.tool_turns import ToolTurns
from headrace.data.environment_prompts import EnvironmentPromptReader
from headrace.data.prompts import Prompt
from headrace.data.schemas.kinds import Chat
from headrace.engine.sampler.requests import Request
from headrace.errors import UserError
from headrace.runtime.distributed.context import DistContext
from headrace.train.rl.environments.episodes import Episode
from headrace.train.rl.environments.instances import Instance, as_text, tool_schemas
from headrace.train.rl.environments.pacing import TurnLoop
from headrace.train.rl.rewards import checked_reward
from headrace.train.rl.rollouts import Rollout, SingleTurn, TurnSource
from headrace.train.rl.user_code import RolloutError, UserCode, describe_failure


class Environment:
    """The class that --environment names, and its instances. As in TRL, each is made once and reset often."""

    def __init__(self, options: Options, code: UserCode) -> None:
        self._factory = code.load("--environment", options.environment)
        self._code = code
        self._tool_timeout = options.tool_timeout
        self._instances: list[Instance] = []
        code.on_exit(self._close)
        first = self.instances(1)[0].made.result()
        self.name = type(first).__name__
        self.tools = tool_schemas(first)
        self.has_reward = callable(getattr(first, "get_reward", None))
        if not (self.has_reward or options.reward):
            raise UserError(f"The environment {self.name} has no `get_reward`. Give it one, or give a --reward.")

    def instances(self, count: int) -> list[Instance]:
        """So many instances. The rollouts that had them before must be over."""
        for instance in self._instances:
            if not instance.is_sound:
                instance.close()
        self._instances = [instance for instance in self._instances if instance.is_sound]
        while len(self._instances) < count:
            self._instances.append(Instance(self._factory, self._code.start, self._tool_timeout))
            if error := self._instances[-1].made.exception():
                cause = f"Making the environment raised {describe_failure(error)}."
                raise RolloutError(f"{cause} Give --environment a class that needs no arguments.") from error
        return self._instances[:count]

    def _close(self) -> None:
        for instance in self._instances:
            instance.close()


class EnvironmentActor:
    """Makes rollouts of several turns. Making it refuses prompts and chat templates that cannot have the tools."""

    def __init__(
        self,
        environment: Environment,
        options: Options,
        reader: EnvironmentPromptReader,
        prompts: Sequence[Prompt],
        plain: SingleTurn,
        world: DistContext,
    ) -> None:
        self._environment = environment
        self._options = options
        self._reader = replace(reader, options=options)  # These have the sequence length.
        self._plain = plain
        self._world = world
        self._formats: dict[str, ToolTurns] = {}
        formats = {self._formats_of(prompt) for prompt in prompts}
        self.stop_ids = frozenset(token for each in formats if each for token in each.stop_ids)

    def roll_out(
        self, source: TurnSource, shares: Sequence[Sequence[Request]], rank: int, prompts: Sequence[Prompt]
    ) -> list[Rollout]:
        episodes, at_longest = self._start_on_all_ranks(shares[rank], prompts)
        with source.open(at_longest) as turns:
            TurnLoop(turns, self._options.max_turns, paced=not self._options.sampler_url).run(episodes)
        rollouts = [self._rollout(episode) for episode in episodes]
        if self._environment.has_reward:
            name = self._environment.name
            rewards = [episode.instance.get_reward() for episode in episodes]
            for rollout, reward in zip(rollouts, rewards, strict=True):
                rollout.rewards[name] = checked_reward(
                    name, self._result(reward, "get_reward", rollout.record), rollout
                )
        return rollouts

    def _start_on_all_ranks(
        self, requests: Sequence[Request], prompts: Sequence[Prompt]
    ) -> tuple[list[Episode], list[list[Request]]]:
        """This rank's episodes, and all ranks' first requests, which size the sampler. If one fails, all raise."""
        episodes: list[Episode] = []
        failure = None
        try:
            episodes = self._start(requests, prompts)
        except UserError as error:
            failure = error
        sizes = [replace(episode.request, images=()) for episode in episodes]
        everyone = self._world.all_gather_object(str(failure) if failure else sizes)
        for theirs in everyone:
            if isinstance(theirs, str):
                raise RolloutError(theirs) from failure and failure.__cause__
        return episodes, everyone

    def _start(self, requests: Sequence[Request], prompts: Sequence[Prompt]) -> list[Episode]:
        singles = [replace(x, numbers=range(number, number + 1)) for x in requests for number in x.numbers]
        instances = self._environment.instances(len(singles))
        pairs = list(zip(singles, instances, strict=True))
        resets = [instance.reset(copy.deepcopy(prompts[request.index].columns)) for request, instance in pairs]
        observed: dict[tuple[int, str], Prompt] = {}
        episodes = []
        for (request, instance), reset in zip(pairs, resets, strict=True):
            prompt = record = prompts[request.index]
            if (observation := self._result(reset, "reset", record)) is not None:
                key = request.index, self._checked_observation(observation, record)
                prompt = observed[key] = observed.get(key) or self._reader.extended(record, key[1])
            request = replace(request, ids=prompt.ids, images=prompt.images)
            episodes.append(
                Episode(prompt=prompt, request=request, instance=instance, formats=self._formats_of(record))
            )
        return episodes

    def _result(self, future: Future[Any], method: str, record: Prompt) -> Any:
        if error := future.exception():
            cause = f"{self._environment.name}.{method} raised {describe_failure(error)} on {record.place}."
            raise RolloutError(f"{cause} Correct the environment.") from error
        return future.result()

    def _checked_observation(self, observation: Any, record: Prompt) -> str:
        text = as_text(observation)
        if text is None:
            raise RolloutError(
                f"{self._environment.name}.reset gave {observation!r:.40} on {record.place}. "
                "Return text to add to the prompt, or None."
            )
        return text

    def _formats_of(self, prompt: Prompt) -> ToolTurns | None:
        if not self._environment.tools:
            return None
        settings = prompt.record.settings if isinstance(prompt.record, Chat) else None
        key = json.dumps(settings, default=str)
        if key not in self._formats:
            chat = Chat(prompt.place, [], self._environment.tools, settings=settings)
            self._formats[key] = ToolTurns(self._reader.chat_template, chat)
        return self._formats[key]

    def _rollout(self, episode: Episode) -> Rollout:
        rollout = self._plain.rollout(episode.prompt, episode.example)
        if episode.messages and isinstance(episode.prompt.given, list):
            rollout.completion = episode.messages
        metrics: dict[str, float] = {"turns": episode.turns, "tool_calls": episode.calls, "tool_errors": episode.errors}
        return replace(rollout, is_cut=episode.is_cut, environment=episode.instance.made.result(), metrics=metrics)
