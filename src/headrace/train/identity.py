"""What makes two runs the same run: ranks compare it at the start, and `--resume` compares it with the checkpoint's."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headrace.checkpoint.formats.manifest import Progress
from headrace.config import FIXED, KEPT, Options, flag, lay_over, load_options, options_that_are
from headrace.data import Rows
from headrace.errors import UserError
from headrace.model.families.quantization import quantization_of
from headrace.train.logs import run_files
from headrace.train.setup import Setup

_PATHS = ("model", "adapter", "teacher", "tokenizer", "data", "eval_data", "output_dir", "chat_template", "data_cache")
_INCIDENTAL_CONFIG = ("transformers_version", "_name_or_path")
TEACHER = "teacher_xxh3_128"
_READING = 3  # It rises whenever a release turns some data into other rows than the release before.
# The notes that can tell of such a change since reading 2. Any other describes what that did too.
_NEW_IN_READING_3 = re.compile(r"Left out|Skipped \S+ invalid|Read the prompt once|Read JSON|Split|Turned")
_FIRST_ADAPTERS = {"lora_targets": ["attention", "experts"], "train_tokens": ["none"]}  # before these were options


def describe_run(
    setup: Setup, rows: Rows | None, weights_hash: str | None, eval_rows: Rows | None = None
) -> dict[str, Any]:
    """It is published with the model, so it holds no path. A `Session` has no `rows`."""
    digest, summary = (rows.digest, rows.summary) if rows else (None, "the examples of a Session")
    run = {
        "options": {name: getattr(setup.options, name) for name in options_that_are(FIXED)},
        "kept": {name: getattr(setup.options, name) for name in options_that_are(KEPT)},
        "template_date": setup.options.template_date,
        "config": {key: value for key, value in setup.source.config.items() if key not in _INCIDENTAL_CONFIG},
        "weights": setup.weights.fingerprint,
        "weights_xxh3_128": weights_hash,
        **({"adapter_xxh3_64": setup.adapter.folder.checksum} if setup.adapter else {}),
        "data": {"sha256": digest, "summary": summary, "reading": _READING},
    }
    if setup.options.keep_best and eval_rows is not None:
        run["held_out"] = eval_rows.digest
    return dict(json.loads(json.dumps(run, default=str)))


def fixed_options(run: dict[str, Any]) -> dict[str, Any]:
    """An option that is younger than the checkpoint stands for its default there."""
    defaults = json.loads(json.dumps({name: getattr(Options, name) for name in options_that_are(FIXED)}))
    defaults |= _FIRST_ADAPTERS if run["options"].get("lora_rank") else {}
    fixed = {name: run["options"].get(name, default) for name, default in defaults.items()}
    # The release that stored no "kept" drew a bare config's weights unquantised, whatever that config said.
    unquantized = "kept" not in run and run["weights"] is None and quantization_of(run["config"])
    return fixed | {"weight_format": "plain"} if unquantized and fixed["weight_format"] == "native" else fixed


def _kept_options(run: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The first release recorded them only in run.yaml, which counts if it agrees with the checkpoint."""
    if "kept" in run:
        return dict(run["kept"])
    try:
        written = load_options(run_files.find(folder, run_files.OPTIONS), {})
    except UserError:
        return {}
    if any(getattr(written, name, None) != value for name, value in run["options"].items()):
        return {}
    return {name: value for name, value in written.given.items() if name in options_that_are(KEPT)}


def inherit(options: Options, run: dict[str, Any], folder: Path) -> Options:
    """`options`, with the values of the `run` that is stored in `folder` for those that were not given."""
    stored = {**fixed_options(run), "template_date": run["template_date"], **_kept_options(run, folder)}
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


def check_ranks_agree(setup: Setup, *data: Rows | None) -> None:
    """Only paths may differ between nodes."""
    if setup.world.size > 1:
        facts = {flag(name): value for name, value in dataclasses.asdict(setup.options).items() if name not in _PATHS}
        facts |= {"the model's config": setup.source.config, "the model's weights": setup.weights.fingerprint}
        facts |= {"the adapter": setup.adapter and setup.adapter.folder.checksum}
        setup.world.agree(facts | {"the data": [rows and rows.digest for rows in data]})


def _changes(before: dict[str, Any], now: dict[str, Any], label: str = "{}") -> list[str]:
    keys = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    return [f"{label.format(key)} was {before.get(key)} and is now {now.get(key)}" for key in keys]


def _other_adapter(before: dict[str, Any], now: dict[str, Any]) -> str:
    if "adapter_xxh3_64" not in before:
        return "it started without an --adapter"
    return f"it started from an --adapter, {'which was another' if 'adapter_xxh3_64' in now else 'and needs it again'}"


def explain_other_rows(progress: Progress, rows: Rows) -> str | None:
    """Why the rows are not those of a stored run, where the reason is that its release read such data otherwise."""
    before = progress.run["data"]
    reading = before.get("reading", 1)
    changes = [note for note in rows.notes if reading == 1 or _NEW_IN_READING_3.match(note)] + rows.conversions
    if before["sha256"] == rows.digest or reading == _READING or not changes:
        return None
    return (
        f"The release that began this run read its data differently. This one does as follows. {' '.join(changes)} "
        f"The data was {before['summary']}, and is {rows.summary}. The run goes on from step {progress.step} with its "
        "weights and optimizer state, on the new rows. This epoch may repeat some examples and miss others."
    )


def other_start(before: dict[str, Any], now: dict[str, Any], options: Sequence[str]) -> list[str]:
    """How two runs differ in these of their fixed options, and in the weights that they start from."""
    was, is_now = ({flag(x): fixed_options(run)[x] for x in options} for run in (before, now))
    changes = _changes(was, is_now)
    changes += _changes(before["config"], now["config"], "`{}` in the model's config")
    if any(before[key] != now[key] for key in before.keys() & {"weights", "weights_xxh3_128"}):
        changes.append("--model has other weights than it started from")
    if before.get("adapter_xxh3_64") != now.get("adapter_xxh3_64"):
        changes.append(_other_adapter(before, now))
    return changes


def check_continues(folder: Path, progress: Progress, now: dict[str, Any], rows: Rows, steps: int) -> None:
    """What `--resume` builds on or replaces must be this very run, and no further along than it will get."""
    before = progress.run
    changes = other_start(before, now, options_that_are(FIXED))
    if before.get(TEACHER) != now.get(TEACHER) and not changes:
        changes.append("--teacher has other weights")
    other_data = before["data"]["sha256"] != rows.digest and not explain_other_rows(progress, rows)
    if other_data and not changes:  # The seed and --seq-len change the rows too.
        changes.append(f"the data differs (it was {before['data']['summary']}, and is now {rows.summary})")
    if before.get("held_out") != now.get("held_out") and not (changes or explain_other_rows(progress, rows)):
        changes.append("the held-out data differs, on which --keep-best compares the steps")
    if changes:
        raise UserError(
            f"{folder} belongs to another run: {'; '.join(changes)}. "
            "Resume with the same model, data and options, or choose another --output-dir."
        )
    if steps < progress.step:
        raise UserError(f"{folder} is past the run's {steps} steps. Give --max-steps {progress.step} or more.")
