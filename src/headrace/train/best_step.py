"""The step that --keep-best keeps and exports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from headrace.checkpoint.formats.manifest import checkpoint_folder


@dataclass
class BestStep:
    """The first step with the lowest eval loss, or the highest eval reward."""

    metric: str
    step: int | None = None
    value: float = math.nan

    def consider(self, record: Mapping[str, float]) -> None:
        """Takes a step's metrics. A value that is not finite never wins."""
        value = record.get(self.metric, math.nan)
        is_no_better = value >= self.value if self.metric == "eval_loss" else value <= self.value
        if math.isfinite(value) and not is_no_better:
            self.step = int(record["step"])
            self.value = value

    @property
    def title(self) -> str:
        return self.metric.replace("_", " ")


def best_so_far(metric: str, records: list[dict[str, float]], run_folder: Path) -> tuple[BestStep, str | None]:
    """The best earlier step whose checkpoint is there, with a warning if a better one has been taken away."""
    present = BestStep(metric)
    ever = BestStep(metric)
    for record in records:
        ever.consider(record)
        if metric in record and checkpoint_folder(run_folder, int(record["step"])).exists():
            present.consider(record)
    best = f"the {'lowest' if metric == 'eval_loss' else 'highest'} {ever.title}"
    lost = f"checkpoint-{ever.step} had {best} and is gone, so --keep-best chooses among the others."
    return present, lost if ever.step != present.step else None
