"""Imports and calls the code that the options name. Only options that the user gave for this start may reach it."""

import asyncio
import functools
import importlib
import importlib.util
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeVar

import xxhash

from headrace.errors import StepDataError, UserError, one_line

_Result = TypeVar("_Result")


class RolloutError(StepDataError):
    """A failure of a reward, an environment or a server."""


def name_of(code: Any) -> str:
    """The name of a function, a class or a callable object."""
    while isinstance(code, functools.partial):
        code = code.func
    return str(getattr(code, "__name__", type(code).__name__))


def spelled(code: Any) -> str:
    """The code as run.yaml names it, from any working folder. An object that no import gives is in angle brackets."""
    if not isinstance(code, str):
        module = str(getattr(code, "__module__", None))
        name = name_of(code)
        is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is code
        return f"{module}:{name}" if is_importable else f"<{name.strip('<>')}>"
    where, _, name = code.rpartition(":")
    return f"{Path(where).expanduser().absolute()}:{name}" if where.endswith(".py") else code


def describe_failure(error: BaseException) -> str:
    """The error, with the line that raised it."""
    text = f"{type(error).__name__}: {one_line(error)}"
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return f"{text} ({trace.tb_frame.f_code.co_filename}, line {trace.tb_lineno})" if trace else text


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _is_installed(module: str) -> bool:
    """False if it is not found, or is in a package that was imported from the current folder."""
    spec = importlib.util.find_spec(module.partition(".")[0])
    return spec is not None and Path.cwd() not in (Path(x).parent for x in spec.submodule_search_locations or ())


def _import_file(path: Path) -> ModuleType:
    """Runs a file as a module, which may import those beside it."""
    name = f"{path.stem}_{xxhash.xxh3_64_hexdigest(bytes(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # Dataclasses and process pools look for it there.
    with _importing_from(path.parent):
        spec.loader.exec_module(module)
    return module


class UserCode:
    """The user's code in one run. It imports each file once, and runs all coroutines in one event loop."""

    def __init__(self) -> None:
        self._files: dict[Path, ModuleType] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_lock = threading.Lock()  # Environments start coroutines from their own threads.
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def on_exit(self, callback: Callable[[], None]) -> None:
        """Calls it when the run ends, in whichever way."""
        self._cleanup.callback(callback)

    def load(self, option: str, code: Any) -> Any:
        """The object that FILE.py:NAME or MODULE:NAME names. Python callers may give the object itself."""
        if not isinstance(code, str):
            return code
        if code.startswith("<"):
            raise UserError(f"{code} stands for an object that was given in Python. Give {option} FILE.py:NAME.")
        where, _, name = code.rpartition(":")
        if not (where and name):
            raise UserError(f"{option} cannot be {code!r}. Give FILE.py:NAME or MODULE:NAME.")
        if where.endswith(".py") and not Path(where).expanduser().is_file():
            raise UserError(f"{option} names {where}, which is no file. Check the path.")
        try:
            module = self._import(where)
        except (Exception, SystemExit) as error:
            raise UserError(f"Cannot import {where} for {option}: {describe_failure(error)}. Correct it.") from error
        if not callable(getattr(module, name, None)):
            raise UserError(f"{where} has no function or class `{name}` for {option}. Check the name.")
        return getattr(module, name)

    def _import(self, where: str) -> ModuleType:
        if not where.endswith(".py"):
            # The current folder may be a model's, whose files must not stand in for what is installed.
            with nullcontext() if _is_installed(where) else _importing_from(Path.cwd()):
                return importlib.import_module(where)
        path = Path(where).expanduser().resolve()
        if path not in self._files:
            self._files[path] = _import_file(path)
        return self._files[path]

    def start(self, awaitable: Awaitable[_Result]) -> Future[_Result]:
        """Starts it in the run's event loop. That has a thread of its own, since a notebook's is running already."""
        with self._loop_lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_serve, args=(self._loop,), name="headrace async", daemon=True).start()

        async def wait() -> _Result:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), self._loop)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # It cancels what is left.
        loop.run_forever()
