"""DeepStack (Meng et al., 2024): features of the tower's inner layers join the residual stream at an image's tokens."""

from dataclasses import dataclass

import torch

from headrace.base.cost import StageCost, Work
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import Sizes
from headrace.model.core.part import Block, Part, Site
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights


@dataclass(frozen=True)
class DeepStack(Part):
    level: int  # of the batch's features. Level 0 is the embedding's.

    def stages(self, site: Site) -> list[Stage]:
        return [DeepStackStage(self.level)]


def with_deepstack(blocks: tuple[Block, ...], layers: int) -> tuple[Block, ...]:
    """The blocks with features added after each of the first `layers`.

    An addition starts the next block where there is one, since recompute can then still skip a block's last GEMM.
    """
    *others, last = ((DeepStack(n), *block) if 0 < n <= layers else block for n, block in enumerate(blocks))
    return (*others, (*last, DeepStack(layers)) if layers == len(blocks) else last)


class DeepStackStage(Stage):
    """It launches nothing on text. The planner counts its work with the tower's."""

    kind = "deepstack"

    def __init__(self, level: int) -> None:
        self.level = level
        super().__init__()

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        images = batch.images
        if images is None or images.features is None or images.is_feature is None:
            return flow
        added = flow["hidden"] + images.features[self.level]
        return {**flow, "hidden": torch.where(images.is_feature, added, flow["hidden"], out=added)}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        return dflow

    def cost(self, sizes: Sizes) -> StageCost:
        return StageCost(Work(), Work(), sweeps=0)
