"""The output folder as rank 0 keeps it: its lock, run.yaml, metrics.jsonl and what the report reads beside them."""

import fcntl
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from headrace.checkpoint.publish import tidy
from headrace.config import Options
from headrace.errors import UserError
from headrace.train.expert_load import ExpertLoad, windows_until

_RUN_FILES = ("run.yaml", "metrics.jsonl", "final", "adapter", "checkpoint-*")


def json_line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
    return json.dumps(finite)


def last_record(metrics: bytes) -> dict[str, float]:
    last = metrics.rstrip().rpartition(b"\n")[2]
    return {key: math.nan if x is None else x for key, x in json.loads(last or b"{}").items()}


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror}. Check that disk, or choose another --output-dir."
        ) from error


def check_unused(folder: Path) -> None:
    with _writing(folder):
        found = [path.name for pattern in _RUN_FILES for path in folder.glob(pattern)]
    if found:
        raise UserError(f"{folder} already holds a run ({found[0]}). Choose another --output-dir, or pass --resume.")


@contextmanager
def claim(folder: Path, resume: bool) -> Iterator[None]:
    """Locks the folder. The lock ends with the process, however that ends."""
    lock_file = folder / ".lock"
    with _writing(folder):
        created = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        lock = lock_file.open("a")
    with lock:
        with _writing(folder):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(lock.fileno()), lock_file.stat()):
                    raise BlockingIOError  # Its holder removed it meanwhile, and a third run has made a new one.
            except (BlockingIOError, FileNotFoundError):
                raise UserError(
                    f"{folder} is in use by another run. Stop that, or choose another --output-dir."
                ) from None
        try:
            if not resume:
                check_unused(folder)
            with _writing(folder):
                tidy(folder)
            yield
        finally:
            with suppress(OSError):
                lock_file.unlink()
                if created:
                    folder.rmdir()  # Only if it is still empty.


class RunLog:
    """Writes nothing before it has a step to log, so a run that fails earlier can simply be tried again."""

    def __init__(self, options: Options, earlier: bytes, done: int, load: ExpertLoad, plan: Mapping[str, Any]) -> None:
        """`earlier` is the metrics of the checkpoint that the run resumes, at step `done`. Later ones are dropped."""
        self.options, self.folder = options, Path(options.output_dir)
        self.metrics, self._begun = bytearray(earlier), False
        self._done, self._load, self._plan = done, load, plan

    def begin(self) -> None:
        if not self._begun:
            with _writing(self.folder):
                experts = self.folder / "experts.jsonl"
                for name, content in (
                    ("run.yaml", self.options.to_yaml().encode()),
                    ("metrics.jsonl", self.metrics),
                    (experts.name, windows_until(experts.read_bytes(), self._done) if experts.exists() else b""),
                    ("plan.json", json.dumps(self._plan, separators=(",", ":")).encode()),
                ):
                    (self.folder / f".{name}.partial").write_bytes(content)
                    (self.folder / f".{name}.partial").replace(self.folder / name)
        self._begun = True

    def add(self, record: Mapping[str, Any], assignments: np.ndarray | None) -> None:
        self.begin()
        line = (json_line(record) + "\n").encode()
        self.metrics += line
        self._append("metrics.jsonl", line)
        if assignments is not None:
            self._append("experts.jsonl", self._load.add(record["step"], assignments))

    def end(self) -> None:
        self._append("experts.jsonl", self._load.flush())

    def _append(self, name: str, line: bytes) -> None:
        if line:
            with _writing(self.folder), (self.folder / name).open("ab") as file:
                file.write(line)
