"""Turns SIGTERM, and the first Ctrl-C, into a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
    signal: int = 0  # the first that came


@contextmanager
def catch_stop_signals(notify: Callable[[], None] = lambda: None) -> Iterator[StopRequest]:
    """Ctrl-C after a request interrupts as usual. Outside the main thread, no signal can be caught."""
    request = StopRequest()

    def handle(number: int, _frame: object) -> None:
        if request.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not request.signal:
            request.signal = number
            notify()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
