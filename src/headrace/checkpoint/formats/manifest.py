"""The format of a checkpoint, which docs/checkpoints.md describes: its names, its state.json and its checksums."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from headrace.checkpoint.formats.hf_files import json_bytes
from headrace.errors import UserError

FORMAT_VERSION = 1
STATE = "trainer/state.json"
METRICS = "trainer/metrics.jsonl"
EXPORT = "headrace.json"
WEIGHTS = "trainer/weights/"
# The storage's kinds of optimizer state, by subfolder.
MOMENTS = {"trainer/mean/": "exp_avg", "trainer/variance/": "exp_avg_sq", "trainer/scales/": "scales"}


@dataclass(frozen=True)
class Progress:
    """The training progress that a checkpoint holds beside tensors.

    The step is also the position in the data and in the schedule.
    """

    step: int
    updates: int  # the steps that were not skipped
    run: dict[str, Any]  # what identifies the run
    metrics: bytes = b""
    best_step: int | None = None  # With --keep-best. An export has the weights of that step.
    only_as_best: bool = False  # Whether nothing else asked for this checkpoint, so that it goes once it is beaten.

    def as_json(self) -> dict[str, Any]:
        best = {} if self.best_step is None else {"best_step": self.best_step}
        reason = {"only_as_best": True} if self.only_as_best else {}
        return {"step": self.step, "updates": self.updates, "run": self.run, **best, **reason}

    @classmethod
    def from_json(cls, state: Mapping[str, Any]) -> Self:
        best = {name: state[name] for name in ("best_step", "only_as_best") if name in state}
        return cls(int(state["step"]), int(state["updates"]), dict(state["run"]), **best)


@dataclass(frozen=True)
class Manifest:
    folder: Path
    progress: Progress  # without its metrics, which are in a file of their own
    files: dict[str, dict[str, Any]]


def checkpoint_folder(run_folder: Path, step: int) -> Path:
    return run_folder / f"checkpoint-{step}"


def list_checkpoints(run_folder: Path) -> list[Path]:
    """A run's checkpoint folders, oldest first. A folder that the user has renamed is none."""
    folders = [path for path in run_folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(folders, key=lambda path: int(path.name.partition("-")[2]))


def checksum_file(path: Path) -> str:
    digest = xxhash.xxh3_64()
    buffer = memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def _checksum_state(state: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(state, sort_keys=True, separators=(",", ":")).encode())


def describe(
    progress: Progress, written: Mapping[str, tuple[int, str]], indexes: Mapping[str, bytes]
) -> dict[str, bytes]:
    """A checkpoint's state.json, metrics and indexes. `written` has the size and checksum of each tensor file."""
    small = {**indexes, METRICS: progress.metrics}
    files = {**written, **{name: (len(data), xxhash.xxh3_64_hexdigest(data)) for name, data in small.items()}}
    state = {
        "format_version": FORMAT_VERSION,
        **progress.as_json(),
        "files": {name: {"bytes": size, "xxh3_64": checksum} for name, (size, checksum) in sorted(files.items())},
    }
    return {**small, STATE: json_bytes({**state, "xxh3_64": _checksum_state(state)})}


def describe_export(progress: Progress) -> dict[str, bytes]:
    return {EXPORT: json_bytes(progress.as_json())}


def read_export(folder: Path) -> Progress:
    try:
        return Progress.from_json(json.loads((folder / EXPORT).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{folder / EXPORT} cannot be read, so {folder.name}/ may be another run's. Move it away to resume."
        ) from None


class DamagedCheckpoint(UserError):
    """A checkpoint with a missing or changed file. `fault` is the message without its remedy."""

    fault = ""


def damaged(folder: Path, name: str, how: str) -> DamagedCheckpoint:
    older = [path.name for path in list_checkpoints(folder.parent) if path != folder]
    start = f"resume from {older[-1]}" if older else "start afresh"
    fault = f"{folder / name} {how}"
    error = DamagedCheckpoint(f"{fault}. Restore the file, or move {folder.name} away to {start}.")
    error.fault = fault
    return error


def read_manifest(folder: Path) -> Manifest:
    try:
        state = json.loads((folder / STATE).read_bytes())
        version = int(state["format_version"])
    except FileNotFoundError:
        raise damaged(folder, STATE, "is missing") from None
    except (OSError, ValueError, KeyError, TypeError):
        raise damaged(folder, STATE, "cannot be read") from None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this headrace reads up to {FORMAT_VERSION}. Upgrade headrace."
        )
    if state.pop("xxh3_64", None) != _checksum_state(state):
        raise damaged(folder, STATE, "does not match its checksum")
    for name in state["files"]:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise damaged(folder, STATE, f"lists {name}, which is outside the checkpoint")
    return Manifest(folder, Progress.from_json(state), state["files"])
