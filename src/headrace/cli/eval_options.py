"""Chooses the model and data that `headrace eval` scores, from a run file and flags. It imports no torch."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from headrace.config import Options, load_options
from headrace.errors import UserError
from headrace.train.logs import run_files

_MIXING = ("data_weights", "data_shares", "data_samples", "data_fields")
# A server has the export's own weights, tokenizer and template, whatever the run held or was given.
_AS_SERVED = ("weight_format", "matmul", "tokenizer", "chat_template")


def options_to_score(run_file: Path | None, flags: Mapping[str, Any]) -> Options:
    """The options of the evaluation: the run's result on what the run held out, unless a flag says otherwise."""
    if "data" in flags and "eval_data" in flags:
        raise UserError("`headrace eval` scores one set of files. Give either --data or --eval-data.")
    options = load_options(run_file, flags)
    folder = _run_folder(run_file, options, "output_dir" in flags) if run_file else None
    trained = _as_trained(folder) if folder else None
    described = [x for x in (run_file and load_options(run_file, {}), trained) if x]
    changes: dict[str, Any] = {"eval_data": (), "eval_fields": (), "eval_steps": None, "output_dir": ""}
    changes["init_from"] = None
    if trained:
        changes["template_date"] = options.template_date or trained.template_date
    if "data" in flags:
        changes["eval_split"] = flags.get("eval_split")
        changes |= _as_in_the_run(options.data, described, "eval_split" in flags)
        changes |= {name: flags[name] for name in _MIXING if name in flags}
    elif options.eval_data:
        changes |= _whole(options.eval_data, options.eval_fields)
        if "eval_data" in flags and "eval_fields" not in flags:
            changes |= _as_in_the_run(options.eval_data, described, splits=False)
    elif folder and not flags.keys() & {"eval_split", "seed"}:
        changes |= _held_out(options, trained or options, folder)
    if "model" in flags and "adapter" not in flags:  # The file's adapter is for the file's model.
        changes["adapter"] = None
    elif folder and "adapter" not in flags:
        changes |= {"model": str(_result(folder)), "revision": None, "adapter": None}
    elif options.init_from and "adapter" not in flags:  # The run will start from that, and not from its model.
        is_whole = Path(options.init_from, "config.json").expanduser().exists()
        changes |= {"model": options.init_from, "revision": None} if is_whole else {"adapter": options.init_from}
    scored = options.given | changes
    if folder and not scored.get("adapter") and Path(_absolute(scored["model"])).resolve().parent == folder.resolve():
        scored |= {name: flags.get(name, getattr(Options, name)) for name in _AS_SERVED}
    return Options(**scored)


def _whole(names: Sequence[str], fields: Sequence[str]) -> dict[str, Any]:
    return {"data": names, "data_fields": fields, "data_weights": (), "data_shares": (), "data_samples": ()}


def _as_in_the_run(names: Sequence[str], described: Sequence[Options], splits: bool) -> dict[str, Any]:
    """The data options for `names`. A file of the run keeps its fields and, as a split depends on it, its sample."""
    fields: dict[str, str] = {}
    samples: dict[str, int | str] = {}
    for run in described:
        fields |= zip(map(_absolute, run.data), run.data_fields, strict=False)
        fields |= zip(map(_absolute, run.eval_data), run.eval_fields, strict=False)
        samples |= zip(map(_absolute, run.data), run.data_samples if splits else (), strict=False)
    changes = _whole(names, [fields.get(_absolute(name), "auto") for name in names] if fields else ())
    if splits and any(run.data_shares for run in described):  # With shares, each source is split by itself.
        changes["data_shares"] = [1] * len(names)
    return changes | {"data_samples": [samples.get(_absolute(name), "all") for name in names] if samples else ()}


def _absolute(name: str) -> str:
    return os.path.abspath(os.path.expanduser(name))


def _run_folder(run_file: Path, options: Options, named_by_a_flag: bool) -> Path | None:
    """The output folder of the run which the file describes, if it has begun. A folder may have been moved since."""
    beside = run_file.parent
    named = Path(options.output_dir).expanduser()
    written_by_a_run = run_file == run_files.find(beside, run_files.OPTIONS) and named.is_absolute()
    if written_by_a_run and not named_by_a_flag and _has_begun(beside):
        return beside
    return named if options.output_dir and _has_begun(named) else None


def _has_begun(folder: Path) -> bool:
    return run_files.find(folder, run_files.METRICS).exists() or (folder / "final").exists()


def _as_trained(folder: Path) -> Options | None:
    written = run_files.find(folder, run_files.OPTIONS)
    return load_options(written, {}) if written.exists() else None


def _held_out(options: Options, trained: Options, folder: Path) -> dict[str, Any]:
    """The data that the run really held out. Its file may name other data, which a flag of `train` overrode."""
    if trained.eval_data:
        return _whole(trained.eval_data, trained.eval_fields) | {"eval_split": None}
    if options.eval_split and not trained.eval_split:
        raise UserError(
            f"The run in {folder} had no --eval-split, so it trained on all its data. Give --data to score."
        )
    split = {"data": options.data or trained.data, "eval_split": trained.eval_split, "seed": trained.seed}
    split |= {name: getattr(trained, name) for name in _MIXING}
    return split | {"output_dir": str(folder)}  # With that, the packed sequences are compared with the run's.


def _step_of(path: Path) -> int | None:
    """The step in the last line of the metrics, or in an export's description."""
    try:
        text = path.read_bytes()
        return int(json.loads(text.splitlines()[-1] if path.suffix == ".jsonl" else text)["step"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _result(folder: Path) -> Path:
    """The model of the run's last step."""
    last = _step_of(run_files.find(folder, run_files.METRICS))
    final = folder / "final"
    checkpoint = folder / f"checkpoint-{last}"
    if final.exists() and last in (None, _step_of(final / "headrace.json")):
        return final
    if (checkpoint / "config.json").exists():
        return checkpoint
    raise UserError(
        f"The run in {folder} has no model of its last step. Finish it with `headrace train --resume` and without "
        "--no-export, or give the --model or --adapter to score."
    )
