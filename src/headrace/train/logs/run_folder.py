"""The output folder as rank 0 keeps it: its lock, run.yaml, metrics.jsonl and what the report reads beside them."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from headrace.base.fs import Lock
from headrace.checkpoint.write.publish import check_can_publish, recover_drafts
from headrace.config import Options
from headrace.errors import UserError
from headrace.model.spec import Spec
from headrace.train.logs import run_files
from headrace.train.logs.run_files import ANSWERS, EVALUATIONS, EXPERTS, METRICS, OPTIONS, PLAN, IsOurs

_WINDOWS = 100


class ExpertLoad:
    """The experts' tokens, summed over windows of steps, so that any run has about a hundred lines of them."""

    def __init__(self, spec: Spec, steps: int) -> None:
        self._layers = [layer for layer, router in spec.routers.items() if router.chooses_by != "table"]
        self._top_k = spec.top_k
        self._longest = math.ceil(steps / _WINDOWS)
        self._counts = np.zeros((len(spec.trained_blocks), spec.experts), dtype=np.int64)
        self._first = self._last = 0

    def add(self, step: int, tokens_per_expert: np.ndarray) -> bytes:
        """Returns the window's line if this step fills it. Early windows are short, so a young run has some."""
        self._first = self._first or step
        self._last = step
        self._counts += tokens_per_expert.astype(np.int64)
        return self.flush() if step - self._first + 1 >= min(step // 4, self._longest) else b""

    def flush(self) -> bytes:
        if not (self._first and self._layers):
            return b""
        window = {"first": self._first, "last": self._last, "top_k": self._top_k, "layers": self._layers}
        line = json.dumps({**window, "counts": self._counts[self._layers].tolist()}, separators=(",", ":"))
        self._counts[:] = 0
        self._first = 0
        return line.encode() + b"\n"


_RUN_FOLDERS = ("final", "adapter", "checkpoint-*")
_IS_METRICS = run_files.is_log_of("step", ("loss", "grad_norm", "lr", "tokens", "tokens_per_s"))
_IS_EXPERTS = run_files.is_log_of("first", ("last", "layers", "counts"))
_IS_EVALUATIONS = run_files.is_log_of("step", ("loss", "accuracy", "sources", "worst_tokens"))
_IS_ANSWERS = run_files.is_log_of("step", ("best", "worst"))


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(record: Mapping[str, Any]) -> str:
    """A record as one line of JSON. That has no NaN or infinity, so they become null."""
    return json.dumps(_finite(record))


def last_record(metrics: bytes) -> dict[str, float]:
    last = metrics.rstrip().rpartition(b"\n")[2]
    return {key: math.nan if x is None else x for key, x in json.loads(last or b"{}").items()}


def read_metrics(folder: Path) -> bytes:
    """The whole lines that earlier starts have logged."""
    with _writing(folder):
        path = run_files.place(folder, METRICS, _IS_METRICS)
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return b"".join(line for line in lines if line.endswith(b"\n") and b"\0" not in line)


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
        existing = [path.name for pattern in _RUN_FOLDERS for path in folder.glob(pattern)]
        if not existing and run_files.place(folder, METRICS, _IS_METRICS).exists():
            existing = [METRICS]
    if existing:
        raise UserError(f"{folder} already holds a run ({existing[0]}). Choose another --output-dir, or pass --resume.")


def _check_links(folder: Path) -> None:
    for path in (folder / "final", folder / "adapter"):
        if path.is_symlink() and not path.exists():
            raise UserError(f"{path} is a link to nothing, in the place of the run's result. Remove it.")


@contextmanager
def claim(folder: Path, resume: bool) -> Iterator[None]:
    """Locks the folder, puts it in order, and tries whether a model can be published in it."""

    def refuse(_: int) -> None:
        raise UserError(f"{folder} is in use by another run. Stop that, or choose another --output-dir.")

    lock = Lock(folder / ".lock")
    with _writing(folder):
        created = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(refuse)
    try:
        with _writing(folder):
            _check_links(folder)
            recover_drafts(folder)
        if not resume:
            check_unused(folder)
        check_can_publish(folder, "Choose an --output-dir on another disk, and copy the result from there.")
        yield
    finally:
        lock.release()
        if created:
            with suppress(OSError):
                folder.rmdir()  # Only if it is still empty.


class RunLog:
    """A run's log files. None is written before the first step, so a run that fails earlier can be rerun."""

    def __init__(self, options: Options, earlier: bytes, done: int, load: ExpertLoad, plan: Mapping[str, Any]) -> None:
        """`earlier` is the metrics of the checkpoint that the run resumes, at step `done`. Later ones are dropped."""
        self.options = options
        self.folder = Path(options.output_dir)
        self.metrics = bytearray(earlier)
        self._begun = False
        self._done = done
        self._load = load
        self._checks: dict[str, IsOurs] = {}
        self._contents: dict[str, bytes] = {}
        self._paths: dict[str, Path] = {}
        self._add_file(OPTIONS, run_files.stamp(options.to_yaml().encode()), run_files.is_stamped)
        self._add_file(METRICS, earlier, _IS_METRICS)
        self._add_file(EXPERTS, b"", _IS_EXPERTS)
        evaluated = b'"eval_loss"' in earlier  # A resume may go on without held-out data.
        if options.objective == "grpo":
            self._add_file(ANSWERS, b"", _IS_ANSWERS)
        elif options.eval_data or options.eval_split or evaluated:
            self._add_file(EVALUATIONS, b"", _IS_EVALUATIONS)
        self.add_json(PLAN, plan)

    def add_json(self, name: str, content: Mapping[str, Any]) -> None:
        """Adds a file to write when the log begins. It replaces only one with the same keys, so never vary them."""
        self._add_file(name, run_files.compact(content), run_files.is_json_like(content))

    def _add_file(self, name: str, content: bytes, is_ours: IsOurs) -> None:
        assert not self._begun
        self._contents[name] = content
        self._checks[name] = is_ours

    def _place(self) -> dict[str, Path]:
        with _writing(self.folder):
            return {name: run_files.place(self.folder, name, is_ours) for name, is_ours in self._checks.items()}

    @property
    def notes(self) -> list[str]:
        """A message for each file that takes another name."""
        moved = {name: path for name, path in self._place().items() if path.name != name}
        return [f"{self.folder / name} stays as it is, and this run's is {path.name}" for name, path in moved.items()]

    def begin(self) -> None:
        if self._begun:
            return
        self._paths = self._place()
        with _writing(self.folder):
            for name, key in ((EXPERTS, "last"), (EVALUATIONS, "step"), (ANSWERS, "step")):
                if self._done and name in self._paths and self._paths[name].exists():
                    self._contents[name] = run_files.lines_until(self._paths[name].read_bytes(), key, self._done)
            for name, content in self._contents.items():
                run_files.replace(self._paths[name], content)
        self._begun = True

    def add(self, record: Mapping[str, Any], tokens_per_expert: np.ndarray | None) -> None:
        self.begin()
        line = (json_line(record) + "\n").encode()
        self.metrics += line
        self._append(METRICS, line)
        if tokens_per_expert is not None:
            self._append(EXPERTS, self._load.add(record["step"], tokens_per_expert))

    def replace_last(self, record: Mapping[str, Any]) -> None:
        """Replaces the line of the step that the run resumes from."""
        self.metrics[self.metrics.rstrip().rfind(b"\n") + 1 :] = (json_line(record) + "\n").encode()
        with _writing(self.folder):
            run_files.replace(self._paths[METRICS], bytes(self.metrics))

    def add_evaluation(self, record: Mapping[str, Any]) -> None:
        line = (json_line(record) + "\n").encode()
        if self._begun:
            self._append(EVALUATIONS, line)
        else:
            self._contents[EVALUATIONS] += line

    def add_answers(self, record: Mapping[str, Any]) -> None:
        """Adds the best and the worst answer of the RL step that was added last."""
        self._append(ANSWERS, (json_line(record) + "\n").encode())

    def end(self) -> None:
        self._append(EXPERTS, self._load.flush())

    def _append(self, name: str, line: bytes) -> None:
        if line:
            with _writing(self.folder), self._paths[name].open("ab") as file:
                file.write(line)
