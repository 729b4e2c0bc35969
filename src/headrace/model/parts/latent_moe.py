"""The projections around experts that work in a narrower space than the residual stream, as in larger Nemotrons."""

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
class IntoLatent(Part):
    """Narrows "normed", and sets the residual stream aside, so that the experts start "hidden" anew."""

    size: int

    @property
    def reads(self) -> tuple[str, ...]:
        return ("hidden", "normed")

    @property
    def writes(self) -> tuple[str, ...]:
        return ("normed", "residual")

    @property
    def takes(self) -> tuple[str, ...]:
        return ("hidden",)

    def stages(self, site: Site) -> list[Stage]:
        return [_Into(matrix("latent_in", site.layer, self.size, site.hidden_size))]


class _Into(Stage):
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
        products, latent = matmul_cost(self.weights.values(), sizes), sizes.of(self.weights["latent_in"].shape[0])
        backward = Work(kernels=2, transient=2 * sizes.hidden + latent)
        return StageCost(products.forward + Work(kernels=1), products.backward + backward, saved=latent)


@dataclass(frozen=True)
class OutOfLatent(Part):
    """Widens the experts' result, and adds it to the residual stream."""

    size: int

    @property
    def reads(self) -> tuple[str, ...]:
        return ("residual", "hidden")

    @property
    def takes(self) -> tuple[str, ...]:
        return ("residual",)

    def stages(self, site: Site) -> list[Stage]:
        return [_OutOf(matrix("latent_out", site.layer, site.hidden_size, self.size))]


class _OutOf(AutogradStage):
    kind = "out of latent"
    inputs, takes = ("residual", "hidden"), ("residual",)

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        residual, latent = inputs
        return residual + call.project("latent_out", latent)

    def cost(self, sizes: Sizes) -> StageCost:
        products, latent = matmul_cost(self.weights.values(), sizes), sizes.of(self.weights["latent_out"].shape[1])
        forward = Work(traffic=3 * sizes.hidden, kernels=2, transient=2 * sizes.hidden)
        backward = Work(kernels=2, transient=sizes.hidden + latent)
        return StageCost(products.forward + forward, products.backward + backward, saved=sizes.hidden + latent)
