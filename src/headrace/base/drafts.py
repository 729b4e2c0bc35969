"""Drafts: temporary folders that are cleaned up later if their process is killed.

Each has a lock file beside it for as long as it is in use. SIGTERM and SIGHUP remove both at once. After SIGKILL or a
crash, the next draft in the same parent folder removes them.
"""

import os
import re
import shutil
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType

from headrace.base.fs import Lock

_LOCK = re.compile(r"\..+\.[0-9a-f]{8}\.partial\.lock")


@dataclass(frozen=True)
class _CleanUpAndExit:
    """A handler for a signal that would have ended the process."""

    clean_ups: tuple[Callable[[], None], ...]

    def __call__(self, number: int, _frame: FrameType | None) -> None:
        # An exception would first wait for the writer threads to finish their files.
        for clean_up in self.clean_ups:
            clean_up()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # A container's first process ignores the default action.


@contextmanager
def _on_termination(clean_up: Callable[[], None]) -> Iterator[None]:
    """A signal that the program handles or ignores stays its own."""
    replaced = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            handler = signal.getsignal(number)
            if isinstance(handler, _CleanUpAndExit):
                replaced[number] = signal.signal(number, _CleanUpAndExit((clean_up, *handler.clean_ups)))
            elif handler == signal.SIG_DFL:
                replaced[number] = signal.signal(number, _CleanUpAndExit((clean_up,)))
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)


def _remove_abandoned(parent: Path) -> None:
    for path in parent.glob(".*.partial.lock"):
        with suppress(OSError):
            if _LOCK.fullmatch(path.name):
                Lock(path).clear_if_abandoned(partial(shutil.rmtree, path.with_suffix(""), ignore_errors=True))


@contextmanager
def locked_draft(parent: Path, name: str, mode: int = 0o777) -> Iterator[Path]:
    """A new hidden folder in `parent`, which an exception removes. What the caller leaves there otherwise is kept."""
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(parent)
    draft = parent / f".{name}.{uuid.uuid4().hex[:8]}.partial"
    lock = Lock(Path(f"{draft}.lock"))

    def discard() -> None:
        shutil.rmtree(draft, ignore_errors=True)
        lock.release()

    lock.acquire(lambda _: None)
    with _on_termination(discard):
        try:
            draft.mkdir(mode)
            yield draft
        except BaseException:
            discard()
            raise
        lock.release()


@contextmanager
def scratch_folder(parent: Path, name: str, mode: int = 0o777) -> Iterator[Path]:
    """A locked draft that is removed in the end, unless the caller has renamed it."""
    with locked_draft(parent, name, mode) as draft:
        yield draft
        shutil.rmtree(draft, ignore_errors=True)
