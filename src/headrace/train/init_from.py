"""`--init-from`: a new run from a checkpoint's weights and optimizer state, with its own data, batch and schedule.

As in a resume, --model stays the model that the checkpoint's run started from. It gives the config, the tokenizer, the
tensors that are not trained and the base of adapters. So the new run needs the checkpoint only until it has saved one.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.checkpoint.formats.manifest import (
    STATE,
    DamagedCheckpoint,
    Manifest,
    list_checkpoints,
    read_manifest,
)
from headrace.checkpoint.formats.tensor_files import list_tensors
from headrace.checkpoint.read.fingerprint import weights_fingerprint
from headrace.checkpoint.read.resume import verify_files
from headrace.checkpoint.read.source import Source
from headrace.config import Options, flag, load_options
from headrace.errors import UserError
from headrace.model.parts.router import EXPERT_BIAS
from headrace.train.fingerprint import differences
from headrace.train.lineage import Lineage, checksum_of
from headrace.train.logs import run_files
from headrace.train.migrate import migrate
from headrace.train.run_config import RunConfig
from headrace.train.token_rows import AUTO

# They decide which tensors a checkpoint has, or what its moments mean.
_MUST_STAY = ["optimizer", "optimizer_state", "dtype", "objective", "freeze"]
_MUST_STAY += ["lora_rank", "lora_alpha", "lora_targets", "train_tokens"]
_PATHS = ("model", "tokenizer", "adapter", "chat_template", "teacher")


def check_outside(init_from: str, output_dir: Path) -> None:
    """Refuses a checkpoint of the output folder, which the new run would take for its own, and prune or replace."""
    source = Path(init_from).expanduser().resolve()
    if any(path.resolve() == source for path in list_checkpoints(output_dir)):
        raise UserError(
            f"--init-from starts a new run, and {init_from} belongs to the run in --output-dir. "
            "Choose another --output-dir."
        )


@contextmanager
def _named() -> Iterator[None]:
    try:
        yield
    except DamagedCheckpoint as error:
        raise UserError(f"{error.fault}. Restore the file, or give --init-from another checkpoint.") from None


def open_checkpoint(init_from: str) -> Manifest:
    """The checkpoint's manifest, with its fingerprint migrated."""
    folder = Path(init_from).expanduser().absolute()
    if not (folder / STATE).parent.is_dir():
        raise UserError(f"--init-from {init_from} {_instead_of(folder)}")
    with _named():
        checkpoint = read_manifest(folder)
    progress = checkpoint.progress
    return replace(checkpoint, progress=replace(progress, run=migrate(progress.run, folder.parent)))


def _instead_of(folder: Path) -> str:
    if not folder.exists():
        return "does not exist. Give a run's checkpoint-N."
    checkpoints = list_checkpoints(folder)
    if checkpoints:
        return f"is a run's folder. Give one of its checkpoints, such as {checkpoints[-1]}."
    return "has no optimizer state. Give a run's checkpoint-N, or give a model as --model and an adapter as --adapter."


def _needs_source(run: dict[str, Any]) -> bool:
    """True if a run computes with the weights that it started from: the base of adapters, or a reference."""
    options = run["options"]
    return bool(options["lora_rank"] or options["objective"] == "dpo" or options["kl_coef"])


def conflicts(before: dict[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The options among `now` that the checkpoint of the run `before` cannot go on under."""
    stored = before["options"]
    names = list(_MUST_STAY)
    if before["weights"] is None and _needs_source(before):
        names.append("seed")  # It draws a bare config's weights.
    if bool(now.get("mtp_loss_weight")) != bool(stored["mtp_loss_weight"]):
        names.append("mtp_loss_weight")
    changed = (name for name in names if name in now and _spelled(now[name]) != _spelled(stored[name]))
    return [f"{flag(name)} was {_spelled(stored[name])} and is now {_spelled(now[name])}" for name in changed]


def _spelled(value: Any) -> Any:
    if isinstance(value, list | tuple):
        value = " ".join(sorted(set(value))) or None
    return "unset" if value is None else value


def _given(asked: Options) -> dict[str, Any]:
    """The options that were given. `--train-tokens auto` stands for the tokens that the first run found."""
    return {name: value for name, value in asked.given.items() if (name, value) != ("train_tokens", AUTO)}


def check_options(asked: Options, checkpoint: Manifest) -> None:
    """Refuses options that do not suit the checkpoint's tensors, and a tokenizer with other ids than its own."""
    before = checkpoint.progress.run
    folder = checkpoint.folder
    has_adapters = bool(before["options"]["lora_rank"])
    changes = conflicts(before, _given(asked))
    if changes:
        merge = f"merge it with `headrace convert BASE DST --adapter {folder}`, and give that as --model"
        raise UserError(
            f"--init-from {folder} has state that this run cannot use: {'; '.join(changes)}. Keep the checkpoint's "
            "options. Or leave out --init-from to start from its weights alone: "
            f"{merge if has_adapters else f'give --model {folder}'}."
        )
    if asked.tokenizer and not has_adapters:
        _ = Source(str(folder), asked.tokenizer).tokenizer


def defaults_of(checkpoint: Manifest) -> dict[str, Any]:
    """The checkpoint's fingerprint, with only the options that the new run inherits. Its moments need no warm-up."""
    run = checkpoint.progress.run
    kept = {name: run["kept"].get(name) for name in ("revision", "chat_template_kwargs")}
    return run | {"options": run["options"] | {"warmup_steps": 0, "keep_best": False}, "kept": kept}


def _paths_in(run_folder: Path, run: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """These paths from a folder's run.yaml, if that describes `run`."""
    try:
        written = load_options(run_files.find(run_folder, run_files.OPTIONS), {})
    except UserError:
        return {}
    options = json.loads(json.dumps(written.given, default=str))
    if any(options[name] != value for name, value in run["options"].items() if name in options):
        return {}
    return {name: options[name] for name in names if name in options}


def with_paths_of(checkpoint: Manifest, asked: Options) -> Options:
    """The options of a new run, with the paths of the checkpoint's run. Without its model, the checkpoint is that."""
    run = checkpoint.progress.run
    paths = _paths_in(checkpoint.folder.parent, run, _PATHS)
    model = Path(paths.get("model", ""))
    is_lost = not paths or (model.is_absolute() and not model.exists())
    if is_lost and not (asked.model or _needs_source(run)):
        paths = {"model": str(checkpoint.folder)}
    return Options(**paths | _given(asked))


def with_own_paths(folder: Path, run: dict[str, Any], asked: Options) -> Options:
    """The options of a resume, with the paths that --init-from gave the run. It refuses another checkpoint."""
    started_from = Lineage.of(run).xxh3_64
    if asked.init_from:
        source = Path(asked.init_from).expanduser()
        if not started_from or ((source / STATE).is_file() and checksum_of(source) != started_from):
            raise UserError(
                f"{folder} holds a run that did not start from {asked.init_from}. "
                "Leave out --init-from to resume that run, or choose another --output-dir."
            )
    return Options(**_paths_in(folder, run, (*_PATHS, "init_from")) | _given(asked)) if started_from else asked


def check_model(checkpoint: Manifest, config: RunConfig, fingerprint: dict[str, Any]) -> None:
    """Refuses damaged files, and a --model that is neither the checkpoint's source nor a copy of its own weights."""
    before = checkpoint.progress.run
    folder = checkpoint.folder
    config.world.check_same({"--init-from": checksum_of(folder)})
    with _named():
        verify_files(checkpoint, config.world)
    changes = differences(before, fingerprint, ())
    can_be_model = not _needs_source(before)
    if changes and not (can_be_model and config.weights.fingerprint == weights_fingerprint(list_tensors(folder))):
        itself = f", or --model {folder}" if can_be_model else ""
        raise UserError(
            f"--init-from {folder} is of another model: {'; '.join(changes)}. "
            f"Give the --model that its run started from{itself}."
        )
    biases = (x.entry for x in config.weights.layout.segments.values() if x.weight.role == EXPERT_BIAS)
    if before["options"]["router_bias_rate"] and any(entry.dtype != "F32" for entry in biases):
        raise UserError(
            "Without --router-bias-rate, the routers' trained biases would be saved in the 16 bits that "
            f"{config.options.model} has for them. Keep the rate, or give --model {folder}, which has fp32."
        )
