"""The projections around experts that work in a narrower space than the residual stream, as in larger Nemotrons."""

from dataclasses import dataclass

from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.model.linear import Lows, dense, dense_backward
from headrace.model.part import Part, Site
from headrace.model.plain import Call, PlainStage
from headrace.model.product_costs import cost_of_products
from headrace.model.sizes import Sizes
from headrace.model.stage import Batch, Flow, Gradients, Stage, Tally, Tape, Weights, without
from headrace.model.weight import matrix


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

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        tape.saved = flow["normed"]
        latent = dense(self.weights["latent_in"], weights, flow["normed"], Lows(batch))
        return {**without(flow, "hidden"), "residual": flow["hidden"], "normed": latent}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        dnormed = dense_backward(
            self.weights["latent_in"], weights, gradients, dflow["normed"], tape.saved, Lows(batch)
        )
        return {**without(dflow, "residual"), "hidden": dflow["residual"], "normed": dnormed}

    def cost(self, sizes: Sizes) -> StageCost:
        products, latent = cost_of_products(self.weights.values(), sizes), sizes.of(self.weights["latent_in"].shape[0])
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


class _OutOf(PlainStage):
    kind = "out of latent"
    inputs, takes = ("residual", "hidden"), ("residual",)

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        residual, latent = inputs
        return residual + call.project("latent_out", latent)

    def cost(self, sizes: Sizes) -> StageCost:
        products, latent = cost_of_products(self.weights.values(), sizes), sizes.of(self.weights["latent_out"].shape[1])
        forward = Work(traffic=3 * sizes.hidden, kernels=2, transient=2 * sizes.hidden)
        backward = Work(kernels=2, transient=sizes.hidden + latent)
        return StageCost(products.forward + forward, products.backward + backward, saved=sizes.hidden + latent)
