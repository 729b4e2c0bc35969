"""Routed experts, as two stages: FC1 (gate and up) and FC2 (down). They are apart because their weights arrive apart.

Between them the flow carries "wide" [A, 2I], or [A, I] where they have no gate.
They take their sizes from the tensors, so they also serve one rank's experts on tokens from other ranks.
FC2 adds its result to "hidden", or starts that where the flow has none.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from torch import Tensor

from headrace.kernels.bias import add_gate_gradient
from headrace.kernels.routing import combine
from headrace.kernels.swiglu import Activation, swiglu, swiglu_backward
from headrace.model.linear import (
    Slots,
    add_grouped_gradients,
    cost_of_products,
    grouped,
    grouped_backward,
    grouped_low,
)
from headrace.model.part import Part, Site, require
from headrace.model.parts.router import ROUTING
from headrace.model.sizes import Sizes
from headrace.model.stage import Batch, Flow, Gradients, Stage, Tally, Tape, Weights, training_flops, without
from headrace.model.weight import Section, Weight
from headrace.work import StageCost, Work


@dataclass(frozen=True, kw_only=True)
class Experts(Part):
    count: int
    top_k: int
    width: int
    activation: Activation = Activation()
    biases: bool = False
    transposed: bool = False  # They are stored as [E, in, out].
    size: int | None = None  # of their input and output, where it is not the residual stream's

    def __post_init__(self) -> None:
        require({"Sizes must be positive": self.width >= 0})

    @property
    def reads(self) -> tuple[str, ...]:
        return ("normed", *ROUTING)

    @property
    def takes(self) -> tuple[str, ...]:
        return self.reads

    @property
    def section(self) -> Section:
        return "experts"

    def stages(self, site: Site) -> list[Stage]:
        size = self.size or site.hidden_size
        return [
            FC1(self, "fc1", site.layer, size, (self.width,) * self.activation.inputs),
            FC2(self, "fc2", site.layer, self.width, (size,)),
        ]


class _Projection(Stage):
    among_experts = True

    def __init__(
        self, part: Experts, role: Literal["fc1", "fc2"], layer: int | None, inputs: int, outputs: tuple[int, ...]
    ) -> None:
        self.kind, self.part = role, part
        parts, columns = ((inputs,), sum(outputs)) if part.transposed else (outputs, inputs)
        stack = Weight(role, layer, (part.count, sum(parts), columns), "experts", parts=parts, chain=role)
        weights = [replace(stack, decays=True, transposed=part.transposed, adaptable=True)]
        if part.biases:
            weights.append(Weight(f"{role}_bias", layer, (part.count, sum(outputs)), "vector", "zeros", chain=role))
        super().__init__(*weights)

    def flops(self, context: float) -> float:
        everyone = sum(training_flops(weight) for weight in self.weights.values() if weight.kind == "experts")
        return everyone * self.part.top_k / self.part.count


class _SavedInput(NamedTuple):
    x: Slots
    slots: Tensor
    low: Tensor | None


class FC1(_Projection):
    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        x = Slots(flow["normed"], flow["offsets"], flow["tokens"])
        wide, low = grouped(self.weights["fc1"], weights, x)
        tape.saved = _SavedInput(x, flow["slots"], low)
        return {**without(flow, "normed"), "wide": wide}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        saved: _SavedInput = tape.saved
        dwide = Slots(dflow["wide"], saved.x.offsets)
        dx, dlow = grouped_backward(self.weights["fc1"], weights, dwide)
        add_grouped_gradients(self.weights["fc1"], gradients, dwide, saved.x, dlow, saved.low)
        return {**without(dflow, "wide"), "normed": combine(dx, saved.slots)}

    def cost(self, sizes: Sizes) -> StageCost:
        sizes = replace(sizes, hidden_size=self.part.size or sizes.hidden_size)
        wide = self.part.activation.inputs * sizes.slots * self.part.width * sizes.element
        products = cost_of_products(self.weights.values(), sizes)
        backward = Work(
            traffic=sizes.filled * sizes.row + sizes.received,
            kernels=3,
            transient=sizes.hidden + wide + sizes.slots * sizes.row + sizes.received + sizes.exchanged,
        )
        return StageCost(
            products.forward + Work(kernels=1, transient=wide),
            products.backward + backward,
            saved=sizes.exchanged,  # Without an exchange, its input is counted with the norm.
        )


class _SavedWide(NamedTuple):
    wide: Tensor
    gates: Tensor
    tokens: Tensor
    offsets: Tensor


class FC2(_Projection):
    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        gates, offsets = flow["gates"], flow["offsets"]
        tape.saved = _SavedWide(flow["wide"], gates, flow["tokens"], offsets)
        if not tape.passes_on:
            return {}
        narrow = Slots(swiglu(flow["wide"], gates, offsets[-1:], self.part.activation), offsets)
        y, _ = grouped(self.weights["fc2"], weights, narrow, gates)
        del narrow
        return {**without(flow, "wide", *ROUTING), "hidden": combine(y, flow["slots"], flow.get("hidden"))}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        weight = self.weights["fc2"]
        wide, gates, tokens, offsets = tape.saved
        dy = Slots(dflow["hidden"], offsets, tokens)
        dnarrow, dlow = grouped_backward(weight, weights, dy)
        dwide, dgates = swiglu_backward(dnarrow, wide, gates, offsets[-1:], self.part.activation, again=True)
        narrow = Slots(dnarrow, offsets)  # `again` has written it over its gradient.
        if self.part.biases:
            add_gate_gradient(dy.values, weights["fc2_bias"], offsets, tokens, dgates)
        low = grouped_low(weight, weights, narrow)  # Recompute stops short of it.
        add_grouped_gradients(weight, gradients, dy, narrow, dlow, low, gates)
        return {**dflow, "wide": dwide, "gates": dgates}

    def cost(self, sizes: Sizes) -> StageCost:
        sizes = replace(sizes, hidden_size=self.part.size or sizes.hidden_size)
        slots, filled, narrow = sizes.slots, sizes.filled, self.part.width * sizes.element
        wide = self.part.activation.inputs * narrow
        products = cost_of_products(self.weights.values(), sizes)
        forward = Work(
            traffic=filled * (wide + narrow + sizes.row) + (sizes.exchanged or 2 * sizes.hidden),
            kernels=3,
            transient=slots * sizes.row + max(slots * narrow, sizes.received),
        )
        backward = Work(
            traffic=2 * filled * (wide + narrow),
            kernels=3,
            transient=sizes.hidden + sizes.exchanged + slots * (wide + narrow),
        )
        return StageCost(
            products.forward + forward, products.backward + backward, saved=slots * wide, saving_only=Work()
        )
