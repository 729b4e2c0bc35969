"""A run's console output: progress bars on a terminal, plain lines elsewhere."""

import functools
import math
import os
import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

import rich.progress
from rich.console import Console

from headrace.data import Rows
from headrace.errors import printable
from headrace.planner.advice import format_size
from headrace.train.logs.metrics import is_evaluated

_SECONDS_BETWEEN_LINES = 2.0
_SECONDS_BETWEEN_REMINDERS = 15.0
_STEPS_OF_PACE = 1000  # Time left goes by so many of the last steps, with their pauses.
_EARLY_UPDATE_SKIPS = "The early update left those elements out."


def _print(message: str, stream: TextIO) -> None:
    try:
        print(message, file=stream, flush=True)
    except OSError:  # A closed pipe or terminal is no reason to lose a run.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _describe_training(record: Mapping[str, Any]) -> Iterator[str]:
    yield f"loss {record['loss']:.4f}"
    if "reward_margin" in record:
        yield f"margin {record['reward_margin']:.3f}"
    yield f"{record['tokens_per_s']:,.0f} tokens/s"
    if "mfu" in record:
        yield f"MFU {record['mfu']:.1%}"


def _describe_rollouts(record: Mapping[str, Any]) -> Iterator[str]:
    """An RL step. Its loss is left out, since that is near 0 however well the run goes."""
    yield f"reward {record['reward']:.3f}"
    yield f"signal {record['signal_share']:.0%}"
    yield f"length {record['completion_length']:,.0f}"
    yield f"cut {record['cut_share']:.0%}"
    yield f"{record['new_tokens_per_s']:,.0f} new tokens/s"


def describe_step(record: Mapping[str, Any], steps: int, seconds_left: float) -> str:
    describe = _describe_rollouts if "signal_share" in record else _describe_training
    parts = [f"step {record['step']}/{steps}", *describe(record)]
    parts.append(format_size(record["peak_memory"] if "peak_memory" in record else _peak_host_memory()))
    if record["step"] < steps:
        parts.append(f"{_clock(seconds_left)} left")
    return "  ".join(parts)


def describe_scores(record: Mapping[str, Any]) -> str:
    if "eval_loss" not in record:
        return f"eval reward {record['eval_reward']:.4f}"
    if "eval_reward_accuracy" in record:
        return f"eval loss {record['eval_loss']:.4f}  preferred {record['eval_reward_accuracy']:.1%}"
    return f"eval loss {record['eval_loss']:.4f}  accuracy {record['eval_accuracy']:.1%}"


def _peak_host_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Display:
    """Messages, warnings and progress. Only the first rank shows anything."""

    def __init__(self, rank: int) -> None:
        self.visible = rank == 0
        self._bars = self.visible and sys.stdout.isatty() and Console().is_interactive
        self._live: rich.progress.Progress | None = None

    def say(self, message: str) -> None:
        if self.visible:
            _print(printable(message), sys.stdout)

    def warn(self, message: str) -> None:
        if self.visible:
            _print(f"warning: {printable(message)}", sys.stderr)

    def rows(self, title: str, rows: Rows) -> None:
        self.say(f"{title}: {rows.summary}")
        for share in rows.report.shares:
            self.say(f"  {share}")
        for warning in rows.report.warnings:
            self.warn(warning)

    @contextmanager
    def _bar(self, title: str) -> Iterator[Callable[..., None]]:
        """Yields the function that updates a new progress bar. Bars within others are drawn below them."""
        if not self._bars:
            yield lambda **_: None
            return
        with ExitStack() as stack:
            if self._live is None:
                columns = rich.progress.BarColumn(12), "{task.description}"
                self._live = rich.progress.Progress(
                    *columns,
                    console=Console(),
                    transient=True,
                    refresh_per_second=4,
                    redirect_stderr=sys.stderr.isatty(),
                )
                stack.callback(setattr, self, "_live", None)
                stack.enter_context(self._live)
            task = self._live.add_task(title, total=None)
            stack.callback(self._live.remove_task, task)
            yield functools.partial(self._live.update, task)

    @contextmanager
    def phase(self, title: str, announce: bool = True, bar: bool = True) -> Iterator[Callable[..., None]]:
        """Shows that work goes on, and for how long it has. Work may call `(done, total)`, or `(examples)`.

        Off a terminal, one that is not announced shows only if it lasts.
        """
        if self._bars and not bar:
            self.say(title)
            yield lambda *_: None
            return
        began = time.monotonic()
        ended = threading.Event()
        how_far = ""

        def advance(done: int, total: int | None = None) -> None:
            nonlocal how_far
            how_far = f", {done / total:.0%}" if total else f", {done:,} examples"
            update(completed=done, total=total)

        def remind() -> None:
            while self.visible and not ended.wait(1 if self._bars else _SECONDS_BETWEEN_REMINDERS):
                line = f"{title}: {_clock(time.monotonic() - began)}{how_far}"
                if self._bars:
                    update(description=line)
                else:
                    self.say(line)

        if announce and not self._bars:
            self.say(title)
        with self._bar(title) as update:
            reminder = threading.Thread(target=remind, name="headrace progress", daemon=True)
            reminder.start()
            try:
                yield advance
            finally:
                ended.set()
                reminder.join()

    @contextmanager
    def steps(self, done: int, steps: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
        """Yields the function that shows one step's metrics."""
        last_line = -math.inf
        ends = deque([0.0], maxlen=_STEPS_OF_PACE)

        def show(record: Mapping[str, Any]) -> None:
            nonlocal last_line
            step = record["step"]
            ends.append(record["seconds"])
            line = describe_step(record, steps, (steps - step) * (ends[-1] - ends[0]) / (len(ends) - 1))
            update(completed=step, description=line)
            left_out = "Those updates were left out." if "sampler_kl" in record else _EARLY_UPDATE_SKIPS
            is_finite = math.isfinite(record["grad_norm"])
            if record["skipped"] and not is_finite:
                self.warn(f"step {step} changed nothing, because its gradients were not finite.")
            elif not is_finite:
                self.warn(f"step {step} had gradients that were not finite. {left_out}")
            if is_evaluated(record):
                line += f"  {describe_scores(record)}"
            if step in (1, steps) or is_evaluated(record) or time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                self.say(line)

        with self._bar("Training") as update:
            update(completed=done, total=steps)
            yield show
