"""Turns SIGTERM, SIGHUP and the first Ctrl-C into a request to stop."""

import os
import select
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from headrace.errors import StepDataError

STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


@dataclass
class StopRequest:
    signal: int = 0  # the first that came


class Interrupted(StepDataError):
    """A stop signal came while a step's data was made. It may have killed the processes that made it, too."""

    def __init__(self, number: int) -> None:
        super().__init__(f"{signal.Signals(number).name} interrupted the step.")
        self.signal = number


@contextmanager
def handling(numbers: Iterable[int], handle: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Installs `handle` for these signals while it lasts. Outside the main thread, no signal can be caught."""
    caught = numbers if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in caught}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _discard_lost_output() -> None:
    """A write to a terminal or a pipe that is gone fails, and would end the run before it has saved."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLOUT)
    for descriptor, events in outputs.poll(0):
        if events & (select.POLLERR | select.POLLHUP):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)


@contextmanager
def catch_stop_signals(
    notify: Callable[[], None] = lambda: None, request: StopRequest | None = None
) -> Iterator[StopRequest]:
    """Yields the request that a signal sets. Ctrl-C after it interrupts as usual. Under nohup, SIGHUP stays ignored."""
    request = request or StopRequest()

    def handle(number: int, _frame: object) -> None:
        _discard_lost_output()
        if request.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not request.signal:
            request.signal = number
            notify()

    ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
    with handling(set(STOP_SIGNALS) - ignored, handle):
        yield request
