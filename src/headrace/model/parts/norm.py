"""An RMSNorm of the residual stream that several parts read, as "normed"."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.norm import rms_norm, rms_norm_backward, rms_norm_into, sum_rows
from headrace.kernels.quant.fp8 import Operand
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import Sizes
from headrace.model.core.part import Part, Site
from headrace.model.core.quant import empty_operand
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, without
from headrace.model.core.weight import Section, Weight, norm_weight


def norm_for_linear(weight: Weight, x: Tensor, scale: Tensor, eps: float) -> Operand:
    """The RMSNorm of x, in the forms that `weight`'s GEMM takes, which must be its only reader."""
    normed = empty_operand(weight, x, x.shape)
    rms_norm_into(x, scale, eps, normed)
    return normed


def mixer_input(projection: Weight, weights: Weights, hidden: Tensor, eps: float) -> Operand:
    """The input of a token mixer's projection: `hidden` after the mixer's norm, or as it is if the mixer is bare."""
    if "attention_norm" not in weights:
        return Operand(hidden)
    return norm_for_linear(projection, hidden, weights["attention_norm"], eps)


def mixer_input_backward(
    weights: Weights, gradients: Gradients, dx: Tensor, hidden: Tensor, eps: float, dresult: Tensor
) -> Tensor:
    """The gradient of `hidden`, from that of `mixer_input`, and that of the result through the residual connection."""
    if "attention_norm" not in weights:
        return dx
    return norm_backward("attention_norm", weights, gradients, dx, hidden, eps, dresult)


def norm_backward(
    role: str, weights: Weights, gradients: Gradients, dy: Tensor, x: Tensor, eps: float, residual: Tensor | None = None
) -> Tensor:
    """Adds the norm weight's gradient, and returns the gradient of x plus that in `residual`."""
    dx, partials = rms_norm_backward(dy, x, weights[role], eps, residual, role in gradients)
    if partials is not None:
        gradients[role].write(partial(sum_rows, partials))
    return dx


@dataclass(frozen=True)
class Norm(Part):
    """A shared RMSNorm. Where "hidden" stays in the flow, later parts add to it. Otherwise they start it anew."""

    role: str
    eps: float
    residual: Literal["stays", "ends", "aside"] = "stays"  # Aside, it goes on as "residual".
    within: Section | None = None  # for one that transformers counts as a piece of that module

    @property
    def writes(self) -> tuple[str, ...]:
        return ("normed", "residual") if self.residual == "aside" else ("normed",)

    @property
    def takes(self) -> tuple[str, ...]:
        return () if self.residual == "stays" else ("hidden",)

    @property
    def section(self) -> Section | None:
        return self.within

    def stages(self, site: Site) -> list[Stage]:
        return [NormStage(self, site)]


class NormStage(Stage):
    kind = "norm"

    def __init__(self, part: Norm, site: Site) -> None:
        self.part = part
        super().__init__(norm_weight(part.role, site.layer, site.hidden_size))

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        tape.saved = flow["hidden"]
        normed = rms_norm(flow["hidden"], weights[self.part.role], self.part.eps)
        aside = {"residual": flow["hidden"]} if self.part.residual == "aside" else {}
        return {**without(flow, *self.part.takes), **aside, "normed": normed}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        part = self.part
        residual = None if part.residual == "ends" else dflow["hidden" if part.residual == "stays" else "residual"]
        dhidden = norm_backward(part.role, weights, gradients, dflow["normed"], tape.saved, part.eps, residual)
        return {**without(dflow, *part.writes), "hidden": dhidden}

    def cost(self, sizes: Sizes) -> StageCost:
        hidden = sizes.hidden
        return StageCost(
            Work(traffic=2 * hidden, kernels=1),
            Work(traffic=4 * hidden, kernels=2, transient=3 * hidden),
            saved=2 * hidden,  # Its result too, which the parts that read it save.
        )
