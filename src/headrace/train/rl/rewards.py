"""Reward functions, which are called as TRL's `GRPOTrainer` calls them."""

import asyncio
import copy
import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headrace.config import Options
from headrace.data.prompts import Prompt
from headrace.errors import UserError
from headrace.train.logs.metrics import is_rl_metric
from headrace.train.rl.rollouts import Rollout
from headrace.train.rl.user_code import RolloutError, UserCode, describe_failure, name_of

_BUILT_IN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_LONGEST_QUOTE = 200  # characters


@dataclass(kw_only=True)
class TrainerState:
    """The progress of a run, with the attributes of transformers' `TrainerState`."""

    global_step: int  # the steps that are finished
    max_steps: int
    epoch: float
    num_train_epochs: int
    is_local_process_zero: bool
    is_world_process_zero: bool

    def __getattr__(self, name: str) -> Any:
        """Any other attribute has its default. Importing that class takes seconds, so it waits until here."""
        if name.startswith("_"):
            raise AttributeError(name)
        import transformers

        return getattr(transformers.TrainerState(), name)


@dataclass(frozen=True)
class Reward:
    """A reward function, with the name of its metric."""

    name: str
    function: Callable[..., Any]
    weight: float

    @property
    def parameters(self) -> Collection[inspect.Parameter]:
        try:
            return inspect.signature(self.function).parameters.values()
        except (TypeError, ValueError):  # It is compiled.
            return [inspect.Parameter("columns", inspect.Parameter.VAR_KEYWORD)]

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """Calls it with those of the arguments that it takes."""
        parameters = self.parameters
        if any(x.kind is x.VAR_KEYWORD for x in parameters):
            return self.function(**arguments)
        return self.function(**{x.name: arguments[x.name] for x in parameters if x.name in arguments})


def _describe(rollout: Rollout) -> str:
    text = repr(rollout.completion)
    quote = text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
    return f"the answer {quote} to {rollout.record.place}"


def _drained(result: Any) -> Any:
    """The result, in which a generator or a `map` has done its work."""
    return list(result) if isinstance(result, Iterator) else result


async def _awaited(result: Awaitable[Any]) -> Any:
    """The result. An exit would end the event loop, and a cancellation would pass for the run's own."""
    try:
        return _drained(await result)
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error
    except asyncio.CancelledError as error:
        raise RuntimeError("it awaited a task that was cancelled") from error


def checked_reward(name: str, value: Any, rollout: Rollout) -> float | None:
    """The value as a finite number, or None for "does not apply"."""
    if value is None:
        return None
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    raise RolloutError(
        f"The reward `{name}` gave {value!r:.40} for {_describe(rollout)}. "
        "Return a finite number, or None where it does not apply."
    )


class Rewards:
    """The reward functions of a run. Making it imports them."""

    def __init__(self, options: Options, code: UserCode) -> None:
        self._code = code
        self._columns: list[str] = []
        self.rewards: list[Reward] = []
        weights = options.reward_weights or [1.0] * len(options.reward)
        for entry, weight in zip(options.reward, weights, strict=True):
            function = code.load("--reward", entry)
            name = entry.rpartition(":")[2] if isinstance(entry, str) else name_of(function)
            self.rewards.append(Reward(self._free_name(name), function, weight))

    def _free_name(self, name: str) -> str:
        """The name, with a number if it is taken. A rollout keeps one value under each."""
        taken = {reward.name for reward in self.rewards}
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        return next(x for x in itertools.chain([name], numbered) if x not in taken)

    def take_columns(self, prompts: Sequence[Prompt], has_environments: bool = False) -> None:
        """Notes the data's columns, and refuses a function that needs another. A record that lacks one gives None."""
        self._columns = list(dict.fromkeys(name for x in prompts for name in x.columns if name != "prompt"))
        known = [*_BUILT_IN, *["environments"] * has_environments, *self._columns]
        for reward in self.rewards:
            for x in reward.parameters:
                if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD) and x.name not in known:
                    raise UserError(
                        f"The reward `{reward.name}` needs `{x.name}`, which is no column of the data. "
                        f"Choose from {', '.join(known)}."
                    )

    def score(self, rollouts: Sequence[Rollout], trainer_state: TrainerState) -> dict[str, list[float]]:
        """Gives the rollouts their rewards, and returns the values that the functions have logged, by metric."""
        logged: dict[str, list[float]] = defaultdict(list)

        def log_metric(name: str, value: float) -> None:
            if is_rl_metric(name):
                raise ValueError(f"`{name}` is a metric of headrace's own")
            logged[str(name)].append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for rollout, value in zip(rollouts, values, strict=False):
                rollout.extras[str(column)] = str(value)

        extras = {"trainer_state": trainer_state, "log_metric": log_metric, "log_extra": log_extra}
        if rollouts:
            arguments = self._arguments(rollouts) | extras
            results = [self._start(reward, arguments) for reward in self.rewards]  # Async ones run side by side.
            for reward, result in zip(self.rewards, results, strict=True):
                for rollout, value in zip(rollouts, self._finish(reward, result, rollouts, extras), strict=True):
                    rollout.rewards[reward.name] = checked_reward(reward.name, value, rollout)
        weights = {reward.name: reward.weight for reward in self.rewards}
        for rollout in rollouts:
            terms = [weights.get(name, 1) * value for name, value in rollout.rewards.items() if value is not None]
            rollout.reward = math.fsum(terms) if terms else None
        return logged

    def _arguments(self, rollouts: Sequence[Rollout]) -> dict[str, Any]:
        records = [rollout.record.columns for rollout in rollouts]
        arguments = {name: [record.get(name) for record in records] for name in self._columns}
        arguments["prompts"] = [rollout.prompt for rollout in rollouts]
        arguments["completions"] = [rollout.completion for rollout in rollouts]
        # A function that changes its arguments must not change a later epoch, which a resume would not repeat.
        arguments = {name: [copy.deepcopy(value) for value in values] for name, values in arguments.items()}
        arguments["completion_ids"] = [list(rollout.completion_ids) for rollout in rollouts]
        if any(rollout.environment is not None for rollout in rollouts):
            arguments["environments"] = [rollout.environment for rollout in rollouts]
        return arguments

    def _start(self, reward: Reward, arguments: Mapping[str, Any]) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            result = reward.call(arguments)
            if inspect.isawaitable(result):
                return self._code.start(_awaited(result))
            future.set_result(_drained(result))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # An answer that is run as code may exit, and some time-outs are no `Exception`.
            future.set_exception(error)
        return future

    def _finish(
        self, reward: Reward, result: Future[Any], rollouts: Sequence[Rollout], extras: Mapping[str, Any]
    ) -> list[Any]:
        """The function's values, one for each rollout."""
        error = result.exception()
        if error:
            sample = self._find_failing(reward, rollouts, extras, type(error))
            raise RolloutError(
                f"The reward `{reward.name}` raised {describe_failure(error)} on {sample}. Correct the function."
            ) from error
        values = result.result()
        given = f"a {type(values).__name__}"
        with suppress(TypeError):
            if not isinstance(values, str | bytes | Mapping | set):
                values = list(values)
                given = f"{len(values):,} values"
        if not isinstance(values, list) or len(values) != len(rollouts):
            raise RolloutError(
                f"The reward `{reward.name}` gave {given} for {len(rollouts):,} answers, of which the first is "
                f"{_describe(rollouts[0])}. Return a list with one value for each."
            )
        return values

    def _find_failing(
        self, reward: Reward, rollouts: Sequence[Rollout], extras: Mapping[str, Any], kind: type[BaseException]
    ) -> str:
        """The sample on which a function raised. It got them all at once, so it is tried on halves of them."""

        def fails(part: Sequence[Rollout]) -> bool:
            return isinstance(self._start(reward, self._arguments(part) | dict(extras)).exception(), kind)

        while len(rollouts) > 1:
            middle = len(rollouts) // 2
            half = next(filter(fails, (rollouts[:middle], rollouts[middle:])), None)
            if half is None:
                return f"{len(rollouts):,} answers, of which the first is {_describe(rollouts[0])}"
            rollouts = half
        return _describe(rollouts[0])
