"""What the user sees of a run: progress bars on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import rich.progress
from rich.console import Console

from headrace.data import Rows

_SECONDS_BETWEEN_LINES = 2.0


def say(message: str) -> None:
    print(message, flush=True)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def show_rows(title: str, rows: Rows) -> None:
    say(f"{title}: {rows.summary}")
    for warning in rows.warnings:
        warn(warning)


def track_evaluation(batches: range) -> Iterable[int]:
    return rich.progress.track(batches, "Evaluating", transient=True, disable=not sys.stdout.isatty())


@contextmanager
def step_progress(steps: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields the function that shows one step's metrics."""
    columns = (rich.progress.BarColumn(), rich.progress.TimeRemainingColumn(), "{task.description}")
    bar = rich.progress.Progress(*columns, console=Console(), transient=True, disable=not sys.stdout.isatty())
    task = bar.add_task("", total=steps)
    last_line = -_SECONDS_BETWEEN_LINES

    def show(record: Mapping[str, Any]) -> None:
        nonlocal last_line
        step = record["step"]
        line = f"step {step}/{steps}  loss {record['loss']:.4f}  {record['tokens_per_s']:,.0f} tokens/s"
        bar.update(task, completed=step, description=line)
        if record["skipped"]:
            warn(f"step {step} changed nothing, because its gradients were not finite.")
        if "eval_loss" in record:
            line += f"  eval loss {record['eval_loss']:.4f}"
        if step in (1, steps) or "eval_loss" in record or time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(line)

    with bar:
        yield show
