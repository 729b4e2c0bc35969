"""Stops every rank when one fails, and sees to it that the failure is shown once.

A rank that waits in a collective, or for a graph that holds one, cannot be interrupted. So each has a thread that
watches a shared store, and ends the process from there.
"""

import os
import sys
import threading
import time
import traceback
from typing import NoReturn

import torch.distributed as dist

from headrace.errors import UserError, one_line

_BEAT_SECONDS = 0.5
_SILENCE_SECONDS = 40.0
_GRACE_SECONDS = 3.0


def _exit(code: int, message: str = "") -> NoReturn:
    sys.stdout.flush()
    print(message, end="\n" if message else "", file=sys.stderr, flush=True)
    os._exit(code)


class Watchdog:
    def __init__(self, store: dist.Store, rank: int, size: int, node_size: int, follow_parent: bool) -> None:
        self.store, self.rank, self.size, self.node_size = store, rank, size, node_size
        self._parent = os.getppid() if follow_parent else None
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
        """Nobody exits before the message is out, since a launcher would then kill the rank that prints it."""
        try:
            if self.store.add("failures", 1) > 1:
                time.sleep(_SILENCE_SECONDS)  # The thread sees the first failure's verdict, and exits.
                _exit(code)
            print(message, file=sys.stderr, flush=True)
            self.store.set("verdict", f"{self.rank} {code}")
        except RuntimeError:
            _exit(code, message)
        time.sleep(3 * _BEAT_SECONDS)  # This process may be the one that keeps the store up.
        _exit(code)

    def _watch(self) -> None:
        # Silence is counted in polls and not by the clock, since a scheduler may suspend the whole job.
        neighbour, heard, unchanged = (self.rank + 1) % self.size, 0, 0
        try:
            while not self._stopped.wait(_BEAT_SECONDS):
                if self._parent not in (None, os.getppid()):
                    _exit(1)
                if self.store.check(["verdict"]):
                    self._follow(*map(int, self.store.get("verdict").split()))
                self.store.add(f"beats/{self.rank}", 1)
                beats = self.store.add(f"beats/{neighbour}", 0)
                heard, unchanged = beats, unchanged + 1 if beats == heard else 0
                if unchanged > _SILENCE_SECONDS / _BEAT_SECONDS:
                    silent = f"Rank {neighbour} has given no sign of life for {_SILENCE_SECONDS:.0f} s."
                    self._report(2, f"error: {silent} Check its node, and that node's log.")
        except RuntimeError as error:
            if not self._stopped.wait(_GRACE_SECONDS):
                lost = f"error: Lost the connection to the job's first node. Check its log. ({one_line(error)})"
                _exit(2, "" if self.rank % self.node_size else lost)

    def _follow(self, failed: int, code: int) -> None:
        if failed == self.rank:
            return
        elsewhere = failed // self.node_size != self.rank // self.node_size
        if elsewhere and self.rank % self.node_size == 0:
            _exit(code, f"Stopping, because of a failure that rank {failed} reported on another node.")
        time.sleep(2 * _BEAT_SECONDS)
        _exit(code)
