"""What a run keeps of the checkpoint that it started from. It is in the fingerprint, so a resume needs no more."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from headrace.checkpoint.formats.manifest import STATE, Manifest, checksum_file
from headrace.data import steps_per_epoch
from headrace.train.logs.display import Display
from headrace.train.run_config import RunConfig, RunData

_KEY = "init_from"


@dataclass(frozen=True)
class Lineage:
    """The start that --init-from gave a run. The defaults are those of a run without it."""

    xxh3_64: str | None = None  # of the checkpoint's state.json, which has the checksums of all its tensors
    updates: int = 0  # the optimizer's count, from which bias correction, rounding and dropout go on
    first_batch: int = 0  # the place of step 1 in the data order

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
    options = config.options
    progress = checkpoint.progress
    before = progress.run
    same_seed = before["options"]["seed"] == options.seed
    first_batch = 0
    if same_seed and before["data"]["sha256"] == data.rows.digest:
        done = Lineage.of(before).first_batch + progress.step
        first_batch = _next_batch(done, before["options"]["global_batch_size"], config, len(data.rows))
        display.say(
            f"Data order: it goes on after {checkpoint.folder.name}, with the rows that its run read next or would "
            "have. Another --seed gives another order."
        )
    else:
        again = " and in the same order: give another --seed to avoid that" if same_seed else ""
        display.say(
            f"Data order: it starts anew, as the {'rows are' if same_seed else 'seed is'} not the checkpoint's. "
            f"Data that its run has read may come again{again}."
        )
        if options.eval_split:
            display.warn("--eval-split may now hold out examples that the checkpoint was trained on. Give --eval-data.")
    return Lineage(checksum_of(checkpoint.folder), progress.updates, first_batch)


def _next_batch(done: int, old_size: int, config: RunConfig, rows: int) -> int:
    """The first of this run's batches that lies wholly after `done` batches of `old_size` rows."""
    new_size = config.global_batch_size
    # An epoch's last batch is padded, but the sources of a blend run on.
    epoch, batches = (0, done) if config.options.data_shares else divmod(done, steps_per_epoch(rows, old_size))
    return epoch * steps_per_epoch(rows, new_size) + -(-batches * old_size // new_size)
