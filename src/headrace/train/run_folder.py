"""The output folder: run.yaml and metrics.jsonl."""

import json
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.config import Options
from headrace.errors import UserError

_RUN_FILES = ("run.yaml", "metrics.jsonl", "final", "adapter", "checkpoint-*")


def json_line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
    return json.dumps(finite)


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def _unwritable(folder: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write to {folder}: {error.strerror}. Check that disk, or choose another --output-dir.")


def check_usable(folder: Path) -> None:
    try:
        if found := [path.name for pattern in _RUN_FILES for path in folder.glob(pattern)]:
            raise UserError(f"{folder} already holds a run ({found[0]}). Choose another --output-dir.")
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError as error:
        raise _unwritable(folder, error) from error


def log_step(options: Options, record: Mapping[str, Any]) -> None:
    """The first step claims the folder, so a run that fails before it, in whatever way, can simply be tried again."""
    folder, first = Path(options.output_dir), record["step"] == 1
    try:
        if first:
            folder.mkdir(parents=True, exist_ok=True)
        with (folder / "metrics.jsonl").open("x" if first else "a") as metrics:  # Of two runs, one gets to create it.
            if first:
                (folder / "run.yaml").write_text(options.to_yaml(), encoding="utf-8")
            metrics.write(json_line(record) + "\n")
    except OSError as error:
        if isinstance(error, FileExistsError):
            check_usable(folder)
        raise _unwritable(folder, error) from error
