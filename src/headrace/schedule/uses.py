"""A step as the list of its uses: every forward, recompute and backward of every stage, in order."""

from dataclasses import dataclass
from typing import Literal

from headrace.schedule.outline import Outline


@dataclass(frozen=True)
class Use:
    stage: int
    micro_batch: int
    phase: Literal["forward", "recompute", "backward", "loss", "eval_loss"]  # "loss" is forward and backward in one.
    keeps: Literal["nothing", "inputs", "activations"] = "nothing"  # until the stage's next use on this micro-batch

    @property
    def differentiates(self) -> bool:
        """Whether it yields a gradient for each of its stage's weights."""
        return self.phase in ("backward", "loss")


def training_uses(outline: Outline, micro_batches: int, recompute: bool) -> list[Use]:
    *blocks, (head,) = outline.blocks
    rerun = blocks[1:] if recompute else []  # The embedding saves nothing.
    uses: list[Use] = []
    for batch in range(micro_batches):
        for block in blocks:
            if block in rerun:
                uses += [Use(stage, batch, "forward", "inputs" if stage == block[0] else "nothing") for stage in block]
            else:
                uses += [Use(stage, batch, "forward", "activations") for stage in block]
        uses.append(Use(head, batch, "loss"))
        for block in reversed(blocks):
            if block in rerun:
                last = max(stage for stage in block if outline.stages[stage].saves or stage == block[0])
                uses += [Use(stage, batch, "recompute", "activations") for stage in block if stage <= last]
            uses += [Use(stage, batch, "backward") for stage in reversed(block)]
    return uses


def evaluation_uses(outline: Outline) -> list[Use]:
    """One micro-batch, forward only."""
    head = len(outline.stages) - 1
    return [*(Use(stage, 0, "forward") for stage in range(head)), Use(head, 0, "eval_loss")]
