"""What `--resume` has left to do. A finished result is replaced only by one that is further along."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.checkpoint.formats.manifest import Manifest, Progress
from headrace.errors import UserError
from headrace.train.export import ADAPTER, FINAL
from headrace.train.logs import run_files


@dataclass(frozen=True)
class Remaining:
    start: Manifest | None = None  # Where only the merge is left, it is adapter/, and lists no files.
    exports: Sequence[Path] = ()  # those that are still to be written
    result: Path | None = None  # of a finished run, which has nothing left to do


def _planned_steps(folder: Path) -> int | None:
    try:
        return int(json.loads(run_files.find(folder, run_files.PLAN).read_bytes())["steps"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def what_remains(
    folder: Path,
    exports: Sequence[Path],
    earlier: Mapping[Path, Progress],
    checkpoint: Manifest | None,
    steps: int,
    saves_checkpoints: bool,
) -> Remaining:
    """`earlier` has the exports that are there. They are known to be this run's, and not past its `steps`."""
    adapter, final = folder / ADAPTER, folder / FINAL
    results = {path: earlier[path].step for path in (final, adapter) if path in earlier}
    if not results:
        return Remaining(checkpoint, exports)
    furthest = max(results, key=lambda path: results[path])
    reached = results[furthest]
    if reached < steps and checkpoint:
        return Remaining(checkpoint, exports)
    missing = [path for path in exports if results.get(path) != reached]
    if reached < steps:
        if not missing and _planned_steps(folder) == steps:  # A callback ended it.
            return Remaining(result=furthest)
        instead = f"--model {final}" if results.get(final) == reached else "--save-steps"
        raise UserError(
            f"{furthest} is the finished result of {reached} steps, and there is no checkpoint to go on from it to "
            f"{steps}. Start a new run in another --output-dir, with {instead}, or give --max-steps {reached}."
        )
    if checkpoint and checkpoint.progress.step == steps:
        return Remaining(checkpoint, missing) if missing else Remaining(result=furthest)
    if final in missing:
        return Remaining(Manifest(adapter, earlier[adapter], {}), [final])
    if checkpoint and saves_checkpoints:  # The last checkpoint has been taken away, and is made again.
        return Remaining(checkpoint, missing)
    return Remaining(result=furthest)
