"""LatentMoE: projections around experts that are smaller than the residual stream, as in the larger Nemotrons."""

from dataclasses import dataclass

from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.model.core.autograd_stage import AutogradStage, Call
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import Sizes, matmul_cost
from headrace.model.core.linear import linear, linear_backward
from headrace.model.core.lora import LoraSaved
from headrace.model.core.part import Part, Site
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, without
from headrace.model.core.weight import matrix


@dataclass(frozen=True)
class LatentDown(Part):
    """The down-projection of "normed". It sets the residual stream aside, so that the experts start "hidden" anew."""

    size: int

    reads = ("hidden", "normed")
    writes = ("normed", "residual")
    takes = ("hidden",)

    def stages(self, site: Site) -> list[Stage]:
        return [_DownStage(matrix("latent_in", site.layer, self.size, site.hidden_size))]


class _DownStage(Stage):
    kind = "into latent"

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        tape.saved = flow["normed"]
        latent = linear(self.weights["latent_in"], weights, flow["normed"], LoraSaved(batch))
        return {**without(flow, "hidden"), "residual": flow["hidden"], "normed": latent}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        dnormed = linear_backward(
            self.weights["latent_in"], weights, gradients, dflow["normed"], tape.saved, LoraSaved(batch)
        )
        return {**without(dflow, "residual"), "hidden": dflow["residual"], "normed": dnormed}

    def cost(self, sizes: Sizes) -> StageCost:
        matmuls = matmul_cost(self.weights.values(), sizes)
        latent = sizes.of(self.weights["latent_in"].shape[0])
        backward = Work(kernels=2, transient=2 * sizes.hidden + latent)
        return StageCost(matmuls.forward + Work(kernels=1), matmuls.backward + backward, saved=latent)


@dataclass(frozen=True)
class LatentUp(Part):
    """The up-projection of the experts' output, which it adds to the residual stream."""

    size: int

    reads = ("residual", "hidden")
    takes = ("residual",)

    def stages(self, site: Site) -> list[Stage]:
        return [_UpStage(matrix("latent_out", site.layer, site.hidden_size, self.size))]


class _UpStage(AutogradStage):
    kind = "out of latent"
    inputs = ("residual", "hidden")
    takes = ("residual",)

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        residual, latent = inputs
        return residual + call.project("latent_out", latent)

    def cost(self, sizes: Sizes) -> StageCost:
        matmuls = matmul_cost(self.weights.values(), sizes)
        latent = sizes.of(self.weights["latent_out"].shape[1])
        forward = Work(traffic=3 * sizes.hidden, kernels=2, transient=2 * sizes.hidden)
        backward = Work(kernels=2, transient=sizes.hidden + latent)
        return StageCost(matmuls.forward + forward, matmuls.backward + backward, saved=sizes.hidden + latent)
