"""The watchdog: stops every rank when one fails or the job hangs, and sees to it that the failure is shown once.

A rank that waits in a collective, or for a graph that holds one, cannot be interrupted. So each has a thread that
watches a shared store, and ends the process from there.
"""

import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NoReturn

import torch
import torch.distributed as dist

from headrace.errors import UserError, one_line

_BEAT_SECONDS = 0.5
_SILENCE_SECONDS = 40.0
_GRACE_SECONDS = 3.0
_STALL = "HEADRACE_STALL_SECONDS"
_STALL_SECONDS = 600.0
_STALL_STEPS = 10  # A replayed step shows no progress until it ends, so long steps get this many times their length.
_BUSY = 0.05  # of a core. A progress bar takes less.


class Heartbeat:
    """Tells a rank that is slow from one that only waits. A job has stalled when all of its ranks only wait.

    The main thread says what it does, and the watchdog's thread polls. Time is counted in polls, so that it stands
    still while the job is suspended.
    """

    def __init__(self) -> None:
        self.longest_step = 0  # polls
        self._polls = 0
        self._doing: Literal["host work", "cpu step", "gpu step", "waiting"] = "host work"
        self._moved = False
        self._clocks = time.monotonic(), 0.0

    def advance(self) -> None:
        """Notes that something was completed, such as one operation of a plan."""
        self._moved = True

    @contextmanager
    def _while(self, doing: Literal["cpu step", "gpu step", "waiting"]) -> Iterator[None]:
        before = self._doing
        self._doing = doing
        try:
            yield
        finally:
            self._doing = before
            self.advance()

    @contextmanager
    def step(self, device: torch.device) -> Iterator[None]:
        """Marks code that issues a plan, or waits for the device to finish one."""
        began = self._polls
        with self._while("gpu step" if device.type == "cuda" else "cpu step"):
            yield
        self.longest_step = max(self.longest_step, self._polls - began)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for other ranks."""
        with self._while("waiting"):
            yield

    def poll(self) -> bool:
        """Whether the rank has got on since the last poll. Host work, such as a save or a callback, always does."""
        self._polls += 1
        moved = self._moved
        self._moved = False
        then, used_then = self._clocks
        now = time.monotonic()
        used = time.process_time() - time.thread_time()
        self._clocks = now, used
        # A thread that waits for a GPU spins, so only on a CPU does processor time mean work.
        computes = self._doing == "cpu step" and used - used_then > _BUSY * (now - then)
        return moved or computes or self._doing == "host work"


def _say(message: str) -> None:
    with suppress(OSError):  # The terminal may be gone.
        print(message, file=sys.stderr, flush=True)


def _exit(code: int, message: str = "") -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
    if message:
        _say(message)
    os._exit(code)


def stall_seconds() -> float:
    try:
        seconds = float(os.environ.get(_STALL, _STALL_SECONDS))
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise UserError(f"{_STALL} cannot be {os.environ[_STALL]!r}. Give a number of seconds above 0, or inf.")
    return seconds


class _Counter:
    """A counter in the store, and for how long it has stood still.

    That is counted in polls and not by the clock, since Ctrl-Z or a scheduler may suspend the whole job.
    """

    def __init__(self, store: dist.Store, key: str) -> None:
        self.store = store
        self.key = key
        self.value = 0
        self._unchanged = 0

    def poll(self, add: int = 0) -> float:
        """Returns the seconds since its last change."""
        before = self.value
        self.value = self.store.add(self.key, add)
        self._unchanged = self._unchanged + 1 if self.value == before else 0
        return self._unchanged * _BEAT_SECONDS


class Watchdog:
    """A thread on each rank that ends the process when any rank fails or falls silent, or none makes progress."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        node_size: int,
        follow_parent: bool,
        heartbeat: Heartbeat | None = None,
    ) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self.node_size = node_size
        # The launcher says who it is, since it may be gone already.
        self._parent = int(os.environ.get("HEADRACE_LAUNCHER", os.getppid())) if follow_parent else None
        self._heartbeat = heartbeat or Heartbeat()
        self._timeout = stall_seconds()
        self._neighbour = (rank + 1) % size
        self._beats = _Counter(store, f"beats/{self._neighbour}")
        self._progress = _Counter(store, "progress")
        self._warned = False
        store.add(f"beats/{rank}", 1)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="headrace watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def fail(self, error: BaseException) -> NoReturn:
        if isinstance(error, UserError):
            self._report(2, f"error: {error}" + (f" (on rank {self.rank})" if self.rank else ""))
        # This may be only the broken connection to a rank that was killed, which its launcher is about to report.
        time.sleep(_GRACE_SECONDS)
        self._report(1, f"Rank {self.rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")

    def _report(self, code: int, message: str) -> NoReturn:
        """Prints the job's first failure, and exits.

        Nobody exits before the message is out, since a launcher would then kill the rank that prints it.
        """
        try:
            if self.store.add("failures", 1) > 1:
                time.sleep(_SILENCE_SECONDS)  # The thread sees the first failure's verdict, and exits.
                _exit(code)
            _say(message)
            self.store.set("verdict", f"{self.rank} {code}")
        except RuntimeError:
            _exit(code, message)
        time.sleep(3 * _BEAT_SECONDS)  # This process may be the one that keeps the store up.
        _exit(code)

    def _watch(self) -> None:
        try:
            while not self._stopped.wait(_BEAT_SECONDS):
                if self._parent not in (None, os.getppid()):
                    _exit(1)
                if self.store.check(["verdict"]):
                    self._follow(*map(int, self.store.get("verdict").split()))
                self.store.add(f"beats/{self.rank}", 1)
                self._check_neighbour()
                self._check_progress()
        except RuntimeError as error:
            if not self._stopped.wait(_GRACE_SECONDS):
                lost = f"error: Lost the connection to the job's first node. Check its log. ({one_line(error)})"
                _exit(2, "" if self.rank % self.node_size else lost)

    def _check_neighbour(self) -> None:
        silence = self._beats.poll()
        if self._beats.value:
            if silence > _SILENCE_SECONDS:
                silent = f"Rank {self._neighbour} has given no sign of life for {_SILENCE_SECONDS:.0f} s."
                self._report(2, f"error: {silent} Check its node, and that node's log.")
            return
        # It may be importing from a slow disk, or its script may have work to do first.
        absent = f"Rank {self._neighbour} has not joined the job after"
        if silence > self._timeout:
            remedy = f"Check its node, and that node's log. If it only needs longer, raise {_STALL}."
            self._report(2, f"error: {absent} {self._timeout:.0f} s. {remedy}")
        if silence > _SILENCE_SECONDS and not self._warned:
            self._warned = True
            _say(f"warning: {absent} {_SILENCE_SECONDS:.0f} s. The others wait for up to {self._timeout:.0f} s.")

    def _check_progress(self) -> None:
        """Reports a hang. All ranks add to one counter, since a rank may rightly wait for another that is slow."""
        still = self._progress.poll(int(self._heartbeat.poll()))
        timeout = max(self._timeout, _STALL_STEPS * self._heartbeat.longest_step * _BEAT_SECONDS)
        if self.rank == 0 and still > timeout:
            self._report(
                2,
                f"error: No rank has made progress for {still:.0f} s, though all are alive. A collective or a kernel "
                f"hangs. Run again with --resume and NCCL_DEBUG=WARN. If a step only needs longer, raise {_STALL}.",
            )

    def _follow(self, failed: int, code: int) -> None:
        if failed == self.rank:
            return
        elsewhere = failed // self.node_size != self.rank // self.node_size
        if elsewhere and self.rank % self.node_size == 0:
            _exit(code, f"Stopping, because of a failure that rank {failed} reported on another node.")
        time.sleep(2 * _BEAT_SECONDS)
        _exit(code)
