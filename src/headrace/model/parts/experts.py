"""Routed experts, as two stages: FC1 (gate and up) and FC2 (down). They are apart because their weights arrive apart.

Between them the flow carries "wide" [A, 2I], or [A, I] where they have no gate.
They take their sizes from the tensors, so they also serve one rank's experts on tokens from other ranks.
FC2 adds its result to "hidden", or starts that where the flow has none.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.swiglu import Activation, swiglu_backward, swiglu_into
from headrace.kernels.moe.grouped_bias import add_topk_weight_grad
from headrace.kernels.moe.routing import combine
from headrace.kernels.quant.fp8 import Fp8Tensor, Operand
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import Sizes, matmul_cost
from headrace.model.core.linear import (
    add_grouped_gradients,
    grouped,
    grouped_backward,
    grouped_low,
)
from headrace.model.core.part import Part, Site, require
from headrace.model.core.quant import Slots, element_bytes, plain, room_for
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, training_flops, without
from headrace.model.core.weight import Section, Weight
from headrace.model.parts.router import ROUTING

_DWIDE = ("wide", "wide codes", "wide scales")  # Backward, FC2 leaves those forms of its gradient that FC1 takes.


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
        first = FC1(self, "fc1", site.layer, size, (self.width,) * self.activation.inputs)
        return [first, FC2(first, site.layer, size)]


class _Projection(Stage):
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
    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        x = Slots.of(self.weights["fc1"], flow["normed"], flow["offsets"], flow["tokens"])
        wide, low = grouped(self.weights["fc1"], weights, x)
        tape.saved = _SavedInput(x._replace(values=Operand(flow["normed"])), flow["permuted_index"], low)
        return {**without(flow, "normed"), "wide": wide}

    def input_gradient(self, weights: Weights, dflow: Flow, tape: Tape) -> tuple[Flow, Callable[[Gradients], None]]:
        """The first half of backward, and the second, which adds the weights' gradients."""
        saved: _SavedInput = tape.saved
        weight, (values, codes, scales) = self.weights["fc1"], map(dflow.get, _DWIDE)
        eight = None if codes is None or scales is None else Fp8Tensor(codes, scales, plain(saved.x.values).dtype)
        dwide = Slots.of(weight, Operand(values, eight), saved.x.offsets)
        dx, dlow = grouped_backward(weight, weights, dwide)
        rest = partial(add_grouped_gradients, weight, dy=dwide, x=saved.x, dlow=dlow, low=saved.low)
        return {**without(dflow, *_DWIDE), "normed": combine(dx, saved.slots)}, rest

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        dflow, add_gradients = self.input_gradient(weights, dflow, tape)
        add_gradients(gradients)
        return dflow

    def cost(self, sizes: Sizes) -> StageCost:
        sizes = replace(sizes, hidden_size=self.part.size or sizes.hidden_size)
        elements = self.part.activation.inputs * sizes.slots * self.part.width
        products, dwide = matmul_cost(self.weights.values(), sizes), elements * self.gradient_bytes(sizes)
        codes = sizes.received // sizes.element * bool(self.weights["fc1"].matmul)
        forward = Work(traffic=codes * (1 + sizes.element), kernels=1, transient=elements * sizes.element + codes)
        backward = products.backward + Work(traffic=sizes.filled * sizes.row + sizes.received, kernels=3)
        # The slots' gradients are summed and freed before the weight's gradient takes its memory.
        most = max(sizes.slots * sizes.row, products.backward.transient)
        held = sizes.hidden + dwide + most + sizes.received + sizes.exchanged
        return StageCost(
            products.forward + forward,
            replace(backward, transient=held),
            saved=sizes.exchanged,  # Without an exchange, its input is counted with the norm.
        )

    def gradient_bytes(self, sizes: Sizes) -> int:
        return element_bytes(self.weights["fc1"], sizes.element, self.takes_plain_gradient)

    @property
    def takes_plain_gradient(self) -> bool:
        return self.part.biases and not self.weights["fc1_bias"].frozen


class _SavedWide(NamedTuple):
    wide: Tensor
    gates: Tensor
    tokens: Tensor
    offsets: Tensor


class FC2(_Projection):
    def __init__(self, first: FC1, layer: int | None, size: int) -> None:
        self.first = first
        super().__init__(first.part, "fc2", layer, first.part.width, (size,))

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        weight, wide, gates, offsets = self.weights["fc2"], flow["wide"], flow["topk_weights"], flow["offsets"]
        tape.saved = _SavedWide(wide, gates, flow["tokens"], offsets)
        if not tape.passes_on:
            return {}
        narrow = room_for(weight, wide, (len(wide), self.part.width))
        swiglu_into(wide, gates, offsets[-1:], self.part.activation, narrow)
        y, _ = grouped(weight, weights, Slots.of(weight, narrow, offsets), gates)
        del narrow
        return {**without(flow, "wide", *ROUTING), "hidden": combine(y, flow["permuted_index"], flow.get("hidden"))}

    def _room_for_narrow(self, dnarrow: Tensor) -> Operand:
        """For the weight's gradient and the adapter's. Unquantised, it takes the place of its own gradient."""
        weight = self.weights["fc2"]
        if weight.matmul == "fp8" and not weight.frozen:
            return Operand(fp8=Fp8Tensor.empty(dnarrow, dnarrow.shape, "fp8"))
        return Operand(dnarrow if weight.needs_input else None)

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        weight = self.weights["fc2"]
        wide, gates, tokens, offsets = tape.saved
        dy = Slots.of(weight, dflow["hidden"], offsets, tokens)
        dnarrow, dlow = grouped_backward(weight, weights, dy)
        dwide = room_for(self.first.weights["fc1"], wide, wide.shape, self.first.takes_plain_gradient)
        narrow = Slots(self._room_for_narrow(dnarrow), offsets)
        dgates = swiglu_backward(dnarrow, wide, gates, offsets[-1:], self.part.activation, dwide, narrow.values)
        del dnarrow
        if self.part.biases:
            add_topk_weight_grad(dflow["hidden"], weights["fc2_bias"], offsets, tokens, dgates)
        low = grouped_low(weight, weights, narrow)  # Recompute stops short of it.
        add_grouped_gradients(weight, gradients, dy, narrow, dlow, low, gates)
        forms = {name: x for name, x in zip(_DWIDE, dwide.tensors, strict=True) if x is not None}
        return {**dflow, **forms, "topk_weights": dgates}

    def cost(self, sizes: Sizes) -> StageCost:
        sizes = replace(sizes, hidden_size=self.part.size or sizes.hidden_size)
        weight, slots, filled, width = self.weights["fc2"], sizes.slots, sizes.filled, self.part.width
        wide, narrow = self.part.activation.inputs * width * sizes.element, width * element_bytes(weight, sizes.element)
        dwide, dnarrow = self.part.activation.inputs * width * self.first.gradient_bytes(sizes), width * sizes.element
        codes = sizes.received // sizes.element * bool(weight.matmul)
        products = matmul_cost(self.weights.values(), sizes)
        forward = Work(
            traffic=filled * (wide + narrow + sizes.row) + (sizes.exchanged or 2 * sizes.hidden),
            kernels=3,
            transient=slots * sizes.row + max(slots * narrow, sizes.received),
        )
        backward = Work(
            traffic=filled * (wide + dwide + narrow + dnarrow) + codes * (1 + sizes.element),
            kernels=3,
            transient=sizes.hidden + sizes.exchanged + codes + slots * (dwide + narrow),
        )
        return StageCost(
            products.forward + forward, products.backward + backward, saved=slots * wide, saving_only=Work()
        )
