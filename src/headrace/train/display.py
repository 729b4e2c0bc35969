"""What the user sees of a run: progress bars on a terminal, plain lines elsewhere."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TextIO

import rich.progress
from rich.console import Console

from headrace.data import Rows

_SECONDS_BETWEEN_LINES = 2.0


def _print(message: str, stream: TextIO) -> None:
    try:
        print(message, file=stream, flush=True)
    except OSError:  # A closed pipe or terminal is no reason to lose a run.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Display:
    def __init__(self, rank: int) -> None:
        """Only the first rank shows anything."""
        self.visible = rank == 0
        self._bars = self.visible and sys.stdout.isatty()

    def say(self, message: str) -> None:
        if self.visible:
            _print(message, sys.stdout)

    def warn(self, message: str) -> None:
        if self.visible:
            _print(f"warning: {message}", sys.stderr)

    def rows(self, title: str, rows: Rows) -> None:
        self.say(f"{title}: {rows.summary}")
        for warning in rows.warnings:
            self.warn(warning)

    def track_evaluation(self, batches: range) -> Iterable[int]:
        return rich.progress.track(batches, "Evaluating", transient=True) if self._bars else batches

    @contextmanager
    def steps(self, steps: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
        """Yields the function that shows one step's metrics."""
        columns = (rich.progress.BarColumn(), rich.progress.TimeRemainingColumn(), "{task.description}")
        bar = rich.progress.Progress(
            *columns, console=Console(quiet=not self._bars), transient=True, disable=not self._bars
        )
        task = bar.add_task("", total=steps)
        last_line = -_SECONDS_BETWEEN_LINES

        def show(record: Mapping[str, Any]) -> None:
            nonlocal last_line
            step = record["step"]
            line = f"step {step}/{steps}  loss {record['loss']:.4f}  {record['tokens_per_s']:,.0f} tokens/s"
            bar.update(task, completed=step, description=line)
            if record["skipped"]:
                self.warn(f"step {step} changed nothing, because its gradients were not finite.")
            elif not math.isfinite(record["grad_norm"]):
                self.warn(f"step {step} had gradients that were not finite. The early update left those elements out.")
            if "eval_loss" in record:
                line += f"  eval loss {record['eval_loss']:.4f}"
            if step in (1, steps) or "eval_loss" in record or time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                self.say(line)

        with bar:
            yield show
