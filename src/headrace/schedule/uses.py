"""A step as the list of its uses: every forward, recompute and backward of every stage, in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Outline = Sequence[Sequence[Sequence[str]]]
"""A model as blocks of stages of weight names. The head is the last block. Stage numbers run through all blocks."""


@dataclass(frozen=True)
class Use:
    stage: int
    micro_batch: int
    phase: Literal["forward", "recompute", "backward", "loss", "eval_loss"]
    keeps: Literal["nothing", "inputs", "activations"] = "nothing"  # until the stage's next use on this micro-batch
    overwrites: frozenset[str] = frozenset()  # Weights whose gradient starts here. Later uses add to it.


def _numbered(outline: Outline) -> list[range]:
    blocks, first = [], 0
    for block in outline:
        blocks.append(range(first, first + len(block)))
        first += len(block)
    return blocks


def training_uses(outline: Outline, micro_batches: int, recompute: bool) -> list[Use]:
    weights = [stage for block in outline for stage in block]
    *blocks, (head,) = _numbered(outline)
    rerun = blocks[1:] if recompute else []  # The embedding saves nothing.
    uses: list[Use] = []
    started: set[str] = set()

    def differentiate(stage: int, micro_batch: int, phase: Literal["backward", "loss"]) -> None:
        uses.append(Use(stage, micro_batch, phase, overwrites=frozenset(weights[stage]) - started))
        started.update(weights[stage])

    for micro_batch in range(micro_batches):
        for block in blocks:
            if block in rerun:
                uses += [
                    Use(stage, micro_batch, "forward", "inputs" if stage == block[0] else "nothing") for stage in block
                ]
            else:
                uses += [Use(stage, micro_batch, "forward", "activations") for stage in block]
        differentiate(head, micro_batch, "loss")
        for block in reversed(blocks):
            if block in rerun:
                uses += [Use(stage, micro_batch, "recompute", "activations") for stage in block]
            for stage in reversed(block):
                differentiate(stage, micro_batch, "backward")
    return uses


def evaluation_uses(outline: Outline) -> list[Use]:
    """One micro-batch, forward only."""
    (head,) = _numbered(outline)[-1]
    return [*(Use(stage, 0, "forward") for stage in range(head)), Use(head, 0, "eval_loss")]
