"""Tells a rank that is slow from one that only waits. A job has stalled when all of its ranks only wait."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

_BUSY = 0.05  # of a core. A progress bar takes less.


class Pulse:
    """The main thread says what it does, and the watchdog's thread polls.

    Time is counted in polls, so that it stands still while the job is suspended.
    """

    def __init__(self) -> None:
        self.longest_step = 0  # polls
        self._polls = 0
        self._doing: Literal["host work", "cpu step", "gpu step", "waiting"] = "host work"
        self._moved = False
        self._clocks = time.monotonic(), 0.0

    def advance(self) -> None:
        """Something was completed, such as one operation of a plan."""
        self._moved = True

    @contextmanager
    def _while(self, doing: Literal["cpu step", "gpu step", "waiting"]) -> Iterator[None]:
        before, self._doing = self._doing, doing
        try:
            yield
        finally:
            self._doing = before
            self.advance()

    @contextmanager
    def step(self, device: torch.device) -> Iterator[None]:
        """Around whatever issues a plan, or waits for the device to finish one."""
        began = self._polls
        with self._while("gpu step" if device.type == "cuda" else "cpu step"):
            yield
        self.longest_step = max(self.longest_step, self._polls - began)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for other ranks."""
        with self._while("waiting"):
            yield

    def poll(self) -> bool:
        """Whether the rank has got on since the last poll. Host work, such as a save or a callback, always does."""
        self._polls += 1
        moved, self._moved = self._moved, False
        then, used_then = self._clocks
        self._clocks = now, used = time.monotonic(), time.process_time() - time.thread_time()
        # A thread that waits for a GPU spins, so only on a CPU does processor time mean work.
        computes = self._doing == "cpu step" and used - used_then > _BUSY * (now - then)
        return moved or computes or self._doing == "host work"
