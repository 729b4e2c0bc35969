"""What a run keeps of the checkpoint that it started from. It is in the fingerprint, so a resume needs no more."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from headrace.checkpoint.formats.manifest import METRICS, STATE, Manifest, checksum_file
from headrace.data import steps_per_epoch
from headrace.data.packing.order import BlendOrder, Source, Taken
from headrace.train.logs.display import Display
from headrace.train.logs.run_folder import last_record
from headrace.train.lr_schedule import learning_rate
from headrace.train.run_config import RunConfig, RunData

_KEY = "init_from"
_LARGEST_RISE = 1.5  # of the learning rate from one phase to the next, that needs no warning


@dataclass(frozen=True)
class Lineage:
    """The start that --init-from gave a run. The defaults are those of a run without it."""

    xxh3_64: str | None = None  # of the checkpoint's state.json, which has the checksums of all its tensors
    updates: int = 0  # the optimizer's count, from which bias correction, rounding and dropout go on
    first_batch: int = 0  # the place of step 1 in the data order
    taken: Taken = field(default_factory=dict)  # the rows that each source had given before that order begins

    @classmethod
    def of(cls, run: dict[str, Any]) -> Self:
        return cls(**run.get(_KEY, {}))

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {_KEY: asdict(self)} if self.xxh3_64 else {}


def checksum_of(checkpoint: Path) -> str:
    return checksum_file(checkpoint / STATE)


def follow(checkpoint: Manifest, config: RunConfig, data: RunData, display: Display) -> Lineage:
    """The lineage of a new run that starts from `checkpoint`. It says what becomes of the data order."""
    _warn_of_rising_rate(checkpoint, learning_rate(config.options, 1, data.steps), display)
    options = config.options
    name = checkpoint.folder.name
    before = checkpoint.progress.run
    earlier = Lineage.of(before)
    done = earlier.first_batch + checkpoint.progress.step
    lineage = Lineage(checksum_of(checkpoint.folder), checkpoint.progress.updates)
    same_seed = before["options"]["seed"] == options.seed
    if same_seed and before["data"]["sha256"] == data.rows.digest:
        display.say(
            f"Data order: it goes on after {name}, with the rows that its run read next or would have. "
            "Another --seed gives another order."
        )
        first_batch = _next_batch(done, _step_rows(before), config, len(data.rows))
        return replace(lineage, first_batch=first_batch, taken=earlier.taken)

    taken = _taken_by(before, done) if same_seed else {}
    keys = {source.key for source in data.rows.turn_takers}
    known = keys & taken.keys()
    if not known:
        again = " and in the same order: give another --seed to avoid that" if same_seed else ""
        display.say(
            f"Data order: it starts anew, as the {'rows are' if same_seed else 'seed is'} not the checkpoint's. "
            f"Data that its run has read may come again{again}."
        )
    elif known == keys:
        display.say(f"Data order: each source goes on where it stood at {name}.")
    else:
        display.say(
            f"Data order: it goes on where it stood at {name} for {len(known)} of the {len(keys)} sources. "
            "The others have rows that no earlier phase had, and start anew."
        )
    # Where rows are gone and others are new, the new ones may be the same data under another split.
    if options.eval_split and not (known and known in (keys, taken.keys())):
        display.warn("--eval-split may now hold out examples that the checkpoint was trained on. Give --eval-data.")
    return replace(lineage, taken=taken)


def _warn_of_rising_rate(checkpoint: Manifest, first: float, display: Display) -> None:
    """A new run inherits the peak rate and no warm-up, also from a checkpoint whose rate has decayed."""
    metrics = (checkpoint.folder / METRICS).read_bytes() if METRICS in checkpoint.files else b""
    last = last_record(metrics).get("lr", first)
    if first > _LARGEST_RISE * last:
        display.warn(
            f"The learning rate jumps from {last:.3g} at {checkpoint.folder.name} to {first:.3g}. "
            f"To go on smoothly, give --learning-rate {last:.3g}, or --warmup-steps."
        )


def _step_rows(run: dict[str, Any]) -> int:
    options = run["options"]
    return int(options["prompts_per_step" if options["objective"] == "grpo" else "global_batch_size"])


def _taken_by(run: dict[str, Any], batches: int) -> Taken:
    """The rows that each source has given after so many batches of a run's order, also in the phases before it."""
    sources = [Source(**source) for source in run["data"].get("sources", ())]
    if not sources:
        return {}
    options = run["options"]
    pads = not run["kept"].get("data_shares")
    return BlendOrder(sources, _step_rows(run), options["seed"], pads, Lineage.of(run).taken).taken(batches)


def _next_batch(done: int, old_size: int, config: RunConfig, rows: int) -> int:
    """The first of this run's batches that lies wholly after `done` batches of `old_size` rows."""
    new_size = config.options.step_rows
    # An epoch's last batch is padded, but the sources of a blend run on.
    epoch, batches = (0, done) if config.options.data_shares else divmod(done, steps_per_epoch(rows, old_size))
    return epoch * steps_per_epoch(rows, new_size) + -(-batches * old_size // new_size)
