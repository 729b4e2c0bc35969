"""The instances of a user's environment class: `reset`, its public methods as tools, and `get_reward`.

Each instance has a thread of its own, so it may hold what must stay on one thread, such as an SQLite connection.
Coroutines all run on one event loop, so instances may share a client session.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

from headrace.base.threads import DaemonThreads
from headrace.data.schemas.kinds import Message
from headrace.errors import UserError, one_line

_THREAD = "headrace environment"
_NO_TOOLS = ("reset", "get_reward")


def tool_schemas(instance: Any) -> list[dict[str, Any]]:
    """The JSON schemas of an environment's tools, in the order of their names."""
    from transformers.utils import get_json_schema

    kind = type(instance)
    if not callable(getattr(instance, "reset", None)):
        raise UserError(f"The environment {kind.__name__} has no `reset`. Give it `def reset(self, **columns)`.")
    schemas = []
    for name, _ in inspect.getmembers(kind, inspect.isfunction):
        if name.startswith("_") or name in _NO_TOOLS:
            continue
        try:
            schema = get_json_schema(getattr(instance, name))
        except Exception as error:
            raise UserError(
                f"{kind.__name__}.{name} cannot be a tool ({one_line(error)}). Give it type hints and a docstring "
                "with `Args:`, or start its name with _ if it is no tool."
            ) from error
        schemas.append(schema | {"function": schema["function"] | {"name": name}})
    return schemas


def as_text(value: Any) -> str | None:
    """A string, or a list of text parts, as the model reads it. Anything else gives None."""
    if value and isinstance(value, list) and all(isinstance(x, dict) and x.get("type") == "text" for x in value):
        value = "".join(str(part.get("text")) for part in value)
    return value.encode(errors="replace").decode() if isinstance(value, str) else None  # without lone surrogates


def _printed(result: Any) -> str:
    text = as_text(result)
    return _printed(str(result)) if text is None else text


class _Overdue(Exception):
    """A coroutine has been cancelled at its time limit."""


async def _awaited(awaitable: Any, seconds: float | None) -> tuple[Any, BaseException | None]:
    """Its result, or else its error. A `SystemExit` that got out would end the event loop."""
    try:
        async with asyncio.timeout(seconds) as limit:
            return await awaitable, None
    except (Exception, SystemExit) as error:
        return None, _Overdue() if limit.expired() else error


class Instance:
    """One instance of an environment, which serves one rollout at a time. No method waits for it."""

    def __init__(
        self, factory: Callable[[], Any], start: Callable[[Awaitable[Any]], Future[Any]], tool_timeout: float
    ) -> None:
        """`start` starts a coroutine in the event loop."""
        self.is_sound = True  # False once a tool has been given up on, since that may still change the state.
        self._start = start
        self._tool_timeout = tool_timeout
        self._thread = DaemonThreads(1, _THREAD)
        self._timer = DaemonThreads(1, _THREAD)
        self.made: Future[Any] = self._thread.submit(factory)

    def reset(self, columns: Mapping[str, Any]) -> Future[Any]:
        return self._thread.submit(self._invoke, "reset", columns)

    def get_reward(self) -> Future[Any]:
        return self._thread.submit(self._invoke, "get_reward", {})

    def run(self, calls: Sequence[Message], tools: Sequence[str]) -> Future[list[tuple[Message, bool]]]:
        """Runs a turn's calls in order. Gives the message with each result, and whether that is an error."""
        return self._timer.submit(lambda: [self._result(call["function"], tools) for call in calls])

    def close(self) -> None:
        self._thread.shutdown()
        self._timer.shutdown()

    def _invoke(self, name: str, arguments: Any, seconds: float | None = None) -> Any:
        result = getattr(self.made.result(), name)(**arguments)
        if inspect.isawaitable(result):
            result, error = self._start(_awaited(result, seconds)).result()
            if error:
                raise error
        return result

    def _result(self, function: Message, tools: Sequence[str]) -> tuple[Message, bool]:
        name = function["name"]
        text, error = "", f"Tool {name} not found."
        if name in tools:
            text, error = self._outcome(name, function.get("arguments", {}))
        content = str({"error": error}) if error else text
        return {"role": "tool", "name": _printed(name), "content": _printed(content)}, bool(error)

    def _outcome(self, name: str, arguments: Any) -> tuple[str, str]:
        """A tool's result, or else its error."""
        future = self._thread.submit(lambda: _printed(self._invoke(name, arguments, self._tool_timeout)))
        if not wait([future], self._tool_timeout).done or isinstance(future.exception(), _Overdue):
            self.is_sound = False
            self._thread.shutdown()  # Python cannot stop a thread, so later calls get another.
            self._thread = DaemonThreads(1, _THREAD)
            return "", f"Tool {name} did not finish within {self._tool_timeout:g} seconds."
        if (error := future.exception()) is not None:
            return "", str(error) or type(error).__name__
        return future.result(), ""
