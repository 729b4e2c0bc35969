"""The step that --keep-best keeps and exports: the first with the lowest held-out loss."""

import math
from collections.abc import Mapping
from pathlib import Path

from headrace.checkpoint.formats.manifest import checkpoint_folder
from headrace.config import Options
from headrace.errors import UserError


def check_can_judge(options: Options) -> None:
    """Only once a resume has taken over the checkpoint's options."""
    if options.keep_best and not (options.eval_data or options.eval_split):
        again = " A resume needs the run's --eval-data again." if options.resume else ""
        raise UserError(f"--keep-best has no held-out loss to go by. Give --eval-data or --eval-split as well.{again}")


class Best:
    def __init__(self) -> None:
        self.step: int | None = None
        self.loss = math.inf

    def consider(self, record: Mapping[str, float]) -> None:
        """Takes a step's metrics. A loss that is not finite never wins."""
        if record.get("eval_loss", math.inf) < self.loss:
            self.step, self.loss = int(record["step"]), record["eval_loss"]


def best_so_far(records: list[dict[str, float]], run_folder: Path) -> tuple[Best, str | None]:
    """Of the earlier steps whose checkpoints are there, with a warning if a better one has been taken away."""
    present, ever = Best(), Best()
    for record in records:
        ever.consider(record)
        if "eval_loss" in record and checkpoint_folder(run_folder, int(record["step"])).exists():
            present.consider(record)
    lost = f"checkpoint-{ever.step} had the lowest eval loss and is gone, so --keep-best chooses among the others."
    return present, lost if ever.step != present.step else None
