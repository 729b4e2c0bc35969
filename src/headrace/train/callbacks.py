"""Calls a script's callbacks after a step, and brings what they ask for to all ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

from headrace.base.public_types import Step, StepCallback
from headrace.errors import UserError
from headrace.runtime.distributed.context import DistContext
from headrace.train.logs.metrics import is_built_in


def _as_metric(name: str, value: Any, record: Mapping[str, float]) -> float:
    if not isinstance(name, str) or not name:
        raise UserError('A callback logged a metric without a name. Call it as step.log("bleu", 0.3).')
    if is_built_in(name) or name in record:
        raise UserError(f"A callback logged `{name}`, which is a metric of headrace's own. Choose another name.")
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):  # A tensor of several elements raises either.
        pass
    raise UserError(f"A callback logged a {type(value).__name__} as `{name}`. Give one number.")


class Callbacks:
    """The callbacks of `fit`. Collective: all ranks must make the same calls, also those without a callback."""

    def __init__(self, callbacks: Sequence[StepCallback], world: DistContext) -> None:
        self._callbacks = callbacks
        self._world = world
        self._anywhere = bool(world.all_reduce_max(len(callbacks)))  # A script may give them to one rank only.
        self._asked_to_stop = False

    def call(self, record: Mapping[str, float]) -> dict[str, float]:
        """Calls them, and returns the metrics that they logged on any rank. The lowest rank's value wins."""
        logged: dict[str, float] = {}
        is_open = True

        def log(name: str, value: SupportsFloat) -> None:
            if not is_open:
                raise UserError(f"`{name}` was logged after its step's line was written. Log within the callback.")
            logged[name] = _as_metric(name, value, record)

        for callback in self._callbacks:
            callback(Step(metrics={**record, **logged}, rank=self._world.rank, stop=self._ask_to_stop, log=log))
        is_open = False
        if not (self._anywhere and self._world.all_reduce_max(len(logged))):
            return {}
        return {
            name: value for theirs in reversed(self._world.all_gather_object(logged)) for name, value in theirs.items()
        }

    def _ask_to_stop(self) -> None:
        self._asked_to_stop = True

    def should_stop(self) -> bool:
        """True if a callback on any rank asked to stop."""
        return self._anywhere and bool(self._world.all_reduce_max(int(self._asked_to_stop)))
