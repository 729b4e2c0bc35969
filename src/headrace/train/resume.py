"""`--resume`: what the run folder holds, whether it is this run's, and what is left to do."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headrace.checkpoint.formats.manifest import (
    METRICS,
    STATE,
    Manifest,
    Progress,
    list_checkpoints,
    read_export,
    read_manifest,
)
from headrace.checkpoint.read.resume import verify_files
from headrace.config import FIXED, Options, lay_over, options_that_are
from headrace.data import Rows
from headrace.errors import UserError
from headrace.train.export import ADAPTER, FINAL
from headrace.train.fingerprint import TEACHER, differences
from headrace.train.init_from import check_options, conflicts, defaults_of, with_paths_of
from headrace.train.lineage import Lineage
from headrace.train.logs import run_files
from headrace.train.logs.display import Display
from headrace.train.logs.run_folder import read_metrics
from headrace.train.migrate import explain_other_rows, migrate
from headrace.train.run_config import RunConfig, RunData


@dataclass(frozen=True)
class SavedRun:
    """The newest checkpoint and the exports that earlier starts have left in the run folder."""

    checkpoint: Manifest | None
    progress: dict[Path, Progress]  # of the checkpoint, and then of each export, with migrated fingerprints

    @property
    def run(self) -> dict[str, Any] | None:
        """The fingerprint of the run, unless it has saved nothing."""
        return next((progress.run for progress in self.progress.values()), None)


@dataclass(frozen=True)
class Remaining:
    """The work that is left. A finished result is replaced only by one that is further along."""

    start: Manifest | None = None  # Where only the merge is left, it is adapter/, and lists no files.
    exports: Sequence[Path] = ()  # those that are still to be written
    result: Path | None = None  # of a finished run, which has nothing left to do


@dataclass(frozen=True)
class ResumePoint:
    """The point from which the training loop goes on. The defaults are those of a new run."""

    step: int = 0
    updates: int = 0  # the steps that were not skipped, with those of the lineage
    metrics: bytes = b""  # their lines of metrics.jsonl
    only_merge: bool = False  # True if only the merge is left, of an adapter that is chosen already.
    best_step: int | None = None  # that adapter's, with --keep-best
    lineage: Lineage = field(default_factory=Lineage)


def find_saved_run(folder: Path) -> SavedRun:
    checkpoints = list_checkpoints(folder)
    checkpoint = read_manifest(checkpoints[-1]) if checkpoints else None
    progress = {checkpoint.folder: checkpoint.progress} if checkpoint else {}
    progress |= {path: read_export(path) for path in (folder / FINAL, folder / ADAPTER) if path.exists()}
    return SavedRun(checkpoint, {path: replace(x, run=migrate(x.run, folder)) for path, x in progress.items()})


def inherit(options: Options, run: dict[str, Any]) -> Options:
    """The options, with the values of a stored run's migrated fingerprint for those that were not given."""
    stored = {**run["options"], "template_date": run["template_date"], **run["kept"]}
    given = options.given
    if given.get("warmup_ratio") == stored.get("warmup_ratio"):  # The warm-up keeps its length in a longer run.
        given.pop("warmup_ratio", None)
    if os.path.exists(os.path.expanduser(options.model)):
        stored.pop("revision", None)
    values = lay_over(stored, given)
    if not (values.get("eval_data") or values.get("eval_split") or options.eval_steps):
        values.pop("eval_steps", None)
    if "eval_data" not in values and not options.eval_fields:
        values.pop("eval_fields", None)
    return Options(**values)


def starting_from(checkpoint: Manifest, asked: Options) -> Options:
    """The options of a new run that starts from `checkpoint`. It refuses those that the checkpoint cannot serve."""
    check_options(asked, checkpoint)
    return inherit(with_paths_of(checkpoint, asked), defaults_of(checkpoint))


def count_steps_again(config: RunConfig, data: RunData, saved: SavedRun) -> RunData:
    """The data with the run's length. Sequences that have become fewer do not put a run behind its checkpoint."""
    checkpoint = saved.checkpoint
    if checkpoint and explain_other_rows(checkpoint.progress, data.rows) and not config.options.max_steps:
        return replace(data, steps=max(data.steps, checkpoint.progress.step))
    return data


def _how_it_differs(summary: str, rows: Rows) -> str:
    if summary != rows.summary:
        return f"(it was {summary}, and is now {rows.summary})"
    return f"in its {'images or records' if rows.largest_image else 'records'}, though not in its size"


def check_continues(folder: Path, progress: Progress, now: dict[str, Any], rows: Rows, steps: int) -> None:
    """Refuses to build on or replace a folder that is another run's, or further along than this run will get."""
    before = progress.run
    changes = differences(before, now, options_that_are(FIXED))
    if before.get(TEACHER) != now.get(TEACHER) and not changes:
        changes.append("--teacher has other weights")
    other_data = before["data"]["sha256"] != rows.digest and not explain_other_rows(progress, rows)
    if other_data and not changes:  # The seed and --seq-len change the sequences too.
        changes.append(f"the data differs {_how_it_differs(before['data']['summary'], rows)}")
    if before.get("held_out") != now.get("held_out") and not (changes or explain_other_rows(progress, rows)):
        changes.append("the held-out data differs, on which --keep-best compares the steps")
    if changes:
        has_state = (folder / STATE).is_file()
        suits = has_state and not differences(before, now, ()) and not conflicts(before, now["options"])
        follow = f" To start there from its weights and optimizer state, add --init-from {folder}." if suits else ""
        raise UserError(
            f"{folder} belongs to another run: {'; '.join(changes)}. "
            f"Resume with the same model, data and options, or choose another --output-dir.{follow}"
        )
    if steps < progress.step:
        raise UserError(f"{folder} is past the run's {steps} steps. Give --max-steps {progress.step} or more.")


def _planned_steps(folder: Path) -> int | None:
    try:
        return int(json.loads(run_files.find(folder, run_files.PLAN).read_bytes())["steps"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def what_remains(config: RunConfig, saved: SavedRun, exports: Sequence[Path], steps: int) -> Remaining:
    """The work that `saved` leaves. It is known to be this run's, and not past its `steps`."""
    folder = Path(config.options.output_dir)
    adapter = folder / ADAPTER
    final = folder / FINAL
    checkpoint = saved.checkpoint
    results = {path: saved.progress[path].step for path in (final, adapter) if path in saved.progress}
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
        return Remaining(Manifest(adapter, saved.progress[adapter], {}), [final])
    if checkpoint and config.options.save_steps:  # The last checkpoint has been taken away, and is made again.
        return Remaining(checkpoint, missing)
    return Remaining(result=furthest)


def read_resume_point(
    start: Manifest | None, lineage: Lineage, config: RunConfig, data: RunData, display: Display
) -> ResumePoint:
    """Reads the progress and the metrics of `start`, once its files have proved whole."""
    folder = Path(config.options.output_dir)
    if start is None:
        if config.options.resume:
            how = "from --init-from" if config.options.init_from else "afresh"
            display.say(f"There is no checkpoint in {folder}, so the run starts {how}")
        return ResumePoint(updates=lineage.updates, lineage=lineage)
    with display.phase(f"Checking {start.folder.name}"):
        verify_files(start, config.world)
    progress = start.progress
    change = explain_other_rows(progress, data.rows)
    if change:
        display.warn(change)
    display.say(f"Resuming from {start.folder}")
    point = ResumePoint(progress.step, progress.updates, lineage=lineage)
    if start.files:
        return replace(point, metrics=(start.folder / METRICS).read_bytes())
    return replace(point, metrics=read_metrics(folder), only_merge=True, best_step=progress.best_step)
