"""The output folder: run.yaml and metrics.jsonl."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from headrace.config import Options
from headrace.errors import UserError

_RUN_FILES = ("run.yaml", "metrics.jsonl", "final", "adapter", "checkpoint-*")


def json_line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
    return json.dumps(finite)


def check_unused(folder: Path) -> None:
    if found := [path.name for pattern in _RUN_FILES for path in folder.glob(pattern)]:
        raise UserError(f"{folder} already holds a run ({found[0]}). Choose another --output-dir, or delete this one.")


@contextmanager
def open_run(options: Options) -> Iterator[IO[str]]:
    """Claims the folder, and yields metrics.jsonl. A run that ends before its first step leaves the folder free."""
    folder = Path(options.output_dir)
    run_file, metrics_file = folder / "run.yaml", folder / "metrics.jsonl"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        metrics = metrics_file.open("x", buffering=1)  # Of two runs that start together, only one gets it.
    except OSError as error:
        check_unused(folder)
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output-dir.") from error
    try:
        with metrics:
            run_file.write_text(options.to_yaml(), encoding="utf-8")
            yield metrics
    except BaseException:
        if metrics_file.is_file() and metrics_file.stat().st_size == 0:
            run_file.unlink(missing_ok=True)
            metrics_file.unlink()
        raise
