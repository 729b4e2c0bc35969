"""All that reads the checkpoints of earlier releases: `migrate` for their record, and a note on their data."""

import json
import re
from pathlib import Path
from typing import Any

from headrace.checkpoint.formats.manifest import Progress
from headrace.config import FIXED, KEPT, Options, load_options, options_that_are
from headrace.data import Rows
from headrace.errors import UserError
from headrace.model.families.quantization import quantization_of
from headrace.train.fingerprint import DATA_VERSION
from headrace.train.logs import run_files

_FIRST_LORA_DEFAULTS = {"lora_targets": ["attention", "experts"], "train_tokens": ["none"]}  # before these were options
# The notes that can tell of a change since reading 2. Any other describes what that did too.
_NEW_IN_READING_3 = re.compile(r"Left out|Skipped \S+ invalid|Read the (prompt|system|text)|Read JSON|Split|Turned")


def migrate(run: dict[str, Any], folder: Path | None = None) -> dict[str, Any]:
    """The fingerprint of a stored run, with its options as this release records them. `folder` is the run's."""
    kept = run["kept"] if "kept" in run else _kept_in_run_file(run, folder)
    return run | {"options": _fixed_options(run), "kept": kept}


def _fixed_options(run: dict[str, Any]) -> dict[str, Any]:
    """An option that is younger than the checkpoint stands for its default there."""
    defaults = json.loads(json.dumps({name: getattr(Options, name) for name in options_that_are(FIXED)}))
    defaults["share_prefixes"] = False  # Its sequences were flat.
    if run["options"].get("lora_rank"):
        defaults |= _FIRST_LORA_DEFAULTS
    fixed = {name: run["options"].get(name, default) for name, default in defaults.items()}
    # The release that stored no "kept" drew a bare config's weights unquantised, whatever that config said.
    unquantized = "kept" not in run and run["weights"] is None and quantization_of(run["config"])
    if unquantized and fixed["weight_format"] == "native":
        fixed["weight_format"] = "plain"
    return fixed


def _kept_in_run_file(run: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    """The first release recorded the kept options only in run.yaml, which counts if it agrees with the checkpoint."""
    if folder is None:
        return {}
    try:
        written = load_options(run_files.find(folder, run_files.OPTIONS), {})
    except UserError:
        return {}
    if any(getattr(written, name, None) != value for name, value in run["options"].items()):
        return {}
    return {name: value for name, value in written.given.items() if name in options_that_are(KEPT)}


def explain_other_rows(progress: Progress, rows: Rows) -> str | None:
    """A warning if the packed data differs from a stored run's because its release read such data otherwise."""
    before = progress.run["data"]
    reading = before.get("reading", 1)
    changes = [
        note for note in rows.report.notes if reading == 1 or _NEW_IN_READING_3.match(note)
    ] + rows.report.conversions
    if before["sha256"] == rows.digest or reading == DATA_VERSION or not changes:
        return None
    return (
        f"The release that began this run read its data differently. This one does as follows. {' '.join(changes)} "
        f"The data was {before['summary']}, and is {rows.summary}. The run goes on from step {progress.step} with its "
        "weights and optimizer state, on the new rows. This epoch may repeat some examples and miss others."
    )
