"""Routed experts, as two stages of grouped GEMMs: FC1 (gate and up) and FC2 (activation and down).

They are two because their weights are gathered separately. Between them the flow carries "gate_up" [A, 2I], or [A, I]
where they have no gate. Where FC1 applies the activation, the flow carries "act" [A, I], and "gate_up" only if backward
needs it. They take their sizes from the tensors, so they also serve one rank's experts on tokens from other ranks. FC2
adds its result to "hidden", or starts that where the flow has none.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.base.matrices import Band
from headrace.kernels.basic.swiglu import Activation, swiglu_backward, swiglu_into
from headrace.kernels.moe.combine import combine
from headrace.kernels.moe.grouped_bias import add_topk_weight_grad
from headrace.kernels.moe.lora_backward import MAX_ONE_PASS_RANK
from headrace.kernels.moe.swiglu_lora import LoraInput, partials_bytes, swiglu_lora_backward
from headrace.kernels.quant.fp8 import Fp8Tensor, Operand
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import Sizes, matmul_cost
from headrace.model.core.linear import (
    GroupedInput,
    grouped_linear,
    grouped_linear_backward,
    grouped_linear_swiglu,
    grouped_linear_swiglu_backward,
    grouped_linear_wgrad,
    grouped_lora_backward,
    grouped_lora_hidden,
)
from headrace.model.core.part import Part, Site, require
from headrace.model.core.quant import element_bytes, empty_operand, unquantized
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, training_flops, without
from headrace.model.core.weight import Weight
from headrace.model.parts.router import ROUTING

# In backward, FC2 leaves the gradient of "gate_up" in those of these forms that FC1 takes.
_DGATE_UP = ("gate_up", "gate_up qdata", "gate_up scales")
# Where SwiGLU's backward also does that of FC1's B, it gets `lora_hidden` and a copy of B, and returns their gradients.
_FC1_LORA = ("fc1 lora_hidden", "fc1 lora_b")
# Up to this rank, `lora_hidden` is small enough to be kept under recompute, which spares a pass over the activations.
_MAX_KEPT_RANK = 32


@dataclass(frozen=True, kw_only=True)
class Experts(Part):
    count: int
    top_k: int
    width: int
    activation: Activation = Activation()
    biases: bool = False
    transposed: bool = False  # They are stored as [E, in, out].
    size: int | None = None  # of their input and output, where it is not the residual stream's

    reads = ("normed", *ROUTING)
    takes = reads
    section = "experts"

    def __post_init__(self) -> None:
        require({"Sizes must be positive": self.width >= 0})

    def stages(self, site: Site) -> list[Stage]:
        size = self.size or site.hidden_size
        first = FC1(self, "fc1", site.layer, size, (self.width,) * self.activation.inputs)
        return [first, FC2(first, site.layer, size)]


class _Projection(Stage):
    def __init__(
        self, part: Experts, role: Literal["fc1", "fc2"], layer: int | None, inputs: int, outputs: tuple[int, ...]
    ) -> None:
        self.kind = role
        self.part = part
        parts, columns = ((inputs,), sum(outputs)) if part.transposed else (outputs, inputs)
        stack = Weight(role, layer, (part.count, sum(parts), columns), "experts", parts=parts, chain=role)
        band = Band((1,) * len(outputs), outputs[0]) if part.activation.interleaved else Band(outputs)
        weights = [replace(stack, bands=(band,), decays=True, transposed=part.transposed, adaptable=True)]
        if part.biases:
            weights.append(Weight(f"{role}_bias", layer, (part.count, sum(outputs)), "vector", "zeros", chain=role))
        super().__init__(*weights)

    def flops(self, context: float) -> float:
        all_experts = sum(training_flops(weight) for weight in self.weights.values() if weight.kind == "experts")
        return all_experts * self.part.top_k / self.part.count

    @property
    def _kept_rank(self) -> int:
        """The width of the `lora_hidden` that the tape keeps, or 0."""
        adapter = self.weights[self.kind].adapter
        return adapter.rank if adapter and adapter.rank <= _MAX_KEPT_RANK else 0

    @property
    def has_epilogues(self) -> bool:
        """Whether its GEMMs multiply in the activations' dtype, and so can take in the activation or its backward."""
        weight = self.weights[self.kind]
        return not (weight.sampled or weight.matmul or (weight.quant and weight.quant.direct))

    @property
    def _trained(self) -> bool:
        return not all(weight.frozen for weight in self.weights.values())

    def _keep(self, tape: Tape, lora_hidden: Tensor | None) -> None:
        if self._kept_rank and lora_hidden is not None:
            tape.lora_hidden[self.kind] = lora_hidden


class _SavedFC1(NamedTuple):
    x: GroupedInput
    permuted_index: Tensor
    lora_hidden: Tensor | None


class FC1(_Projection):
    second: "FC2"

    @property
    def fused_rank(self) -> int:
        """The rank of both stages' adapters if SwiGLU's backward serves those too, and otherwise 0."""
        rank = self._kept_rank
        gated = self.part.activation.inputs == 2
        writes_fp8 = self.weights["fc1"].matmul == "fp8"  # That takes whole rows, which the fused kernel does not hold.
        return rank if gated and not writes_fp8 and rank == self.second._kept_rank <= MAX_ONE_PASS_RANK else 0

    @property
    def _activates(self) -> bool:
        """Whether its GEMM applies the activation. An FP8 FC2 takes that from SwiGLU's own kernel."""
        return self.has_epilogues and not self.second.weights["fc2"].matmul

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        weight = self.weights["fc1"]
        x = GroupedInput(Operand(flow["normed"]), flow["offsets"], flow["tokens"])
        if tape.saving and weight.saves_fp8_input:
            x = GroupedInput.of(weight, *x)
        flow = without(flow, "normed")
        backward_may_end_in_fc2 = self.second._trained and not self._trained
        keeps_gate_up = tape.saving or tape.keeps_output or backward_may_end_in_fc2

        def project() -> tuple[Tensor | None, Tensor | None]:
            if not self._activates or (keeps_gate_up and tape.recomputes):  # FC2 may then stop before its GEMM.
                return grouped_linear(weight, weights, GroupedInput.of(weight, *x), None, tape.lora_hidden.get("fc1"))
            swiglu = (flow["topk_weights"], self.part.activation, keeps_gate_up)
            flow["act"], gate_up, lora_hidden = grouped_linear_swiglu(weight, weights, x, *swiglu)
            return gate_up, lora_hidden

        gate_up, lora_hidden = tape.output_of(project)
        self._keep(tape, lora_hidden)
        if gate_up is None:
            return flow
        tape.saved = _SavedFC1(x, flow["permuted_index"], lora_hidden)
        flow["gate_up"] = gate_up
        if tape.saving and self.fused_rank:  # B may have left its buffer by the time of FC2's backward.
            flow |= zip(_FC1_LORA, (tape.lora_hidden["fc1"], weights["fc1_b"].clone()), strict=True)
        return flow

    def input_gradient(
        self, weights: Weights, gradients: Gradients, dflow: Flow, tape: Tape
    ) -> tuple[Flow, Callable[[], None]]:
        """Runs the dgrad half of backward, and returns with it the wgrad half, which adds the weights' gradients."""
        saved: _SavedFC1 = tape.saved
        weight = self.weights["fc1"]
        values, qdata, scales = map(dflow.get, _DGATE_UP)
        fp8 = None if qdata is None or scales is None else Fp8Tensor(qdata, scales, unquantized(saved.x.values).dtype)
        dgate_up = GroupedInput.of(weight, Operand(values, fp8), saved.x.offsets)
        dlora_hidden, db = map(dflow.get, _FC1_LORA)
        if db is None:
            dlora_hidden = grouped_lora_backward(weight, weights, gradients, dgate_up, saved.lora_hidden)
        else:
            gradients["fc1_b"].add(db)
        dx = grouped_linear_backward(weight, weights, dgate_up, dlora_hidden)
        wgrad = partial(grouped_linear_wgrad, weight, gradients, dgate_up, saved.x, dlora_hidden, None)
        return {**without(dflow, *_DGATE_UP, *_FC1_LORA), "normed": combine(dx, saved.permuted_index)}, wgrad

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        dflow, add_gradients = self.input_gradient(weights, gradients, dflow, tape)
        add_gradients()
        return dflow

    def cost(self, sizes: Sizes) -> StageCost:
        sizes = replace(sizes, hidden_size=self.part.size or sizes.hidden_size)
        elements = self.part.activation.inputs * sizes.slots * self.part.width
        matmuls = matmul_cost(self.weights.values(), sizes)
        dgate_up = elements * self.gradient_bytes(sizes)
        qdata = sizes.received // sizes.element * bool(self.weights["fc1"].matmul)
        forward = Work(traffic=qdata * (1 + sizes.element), kernels=1, transient=elements * sizes.element + qdata)
        backward = matmuls.backward + Work(traffic=sizes.filled * sizes.token_bytes + sizes.received, kernels=3)
        # The slots' gradients are summed and freed before the weight's gradient takes its memory.
        largest = max(sizes.slots * sizes.token_bytes, matmuls.backward.transient)
        held = sizes.hidden + dgate_up + largest + sizes.received + sizes.exchanged
        kept = sizes.slots * self._kept_rank * sizes.element
        recompute = matmuls.forward + forward + Work(traffic=-sizes.filled * sizes.token_bytes * bool(kept))
        act = Work(transient=sizes.slots * self.part.width * sizes.element * self._activates)
        return StageCost(
            matmuls.forward + forward + act,
            replace(backward, transient=held),
            # Without an exchange, its unquantised input is counted with the norm.
            saved=sizes.exchanged + kept + qdata * self.weights["fc1"].saves_fp8_input,
            always_saved=kept,
            recompute=recompute,
            output=elements * sizes.element,
            output_work=recompute,
        )

    def gradient_bytes(self, sizes: Sizes) -> int:
        return element_bytes(self.weights["fc1"], sizes.element, self.needs_unquantized_gradient)

    @property
    def needs_unquantized_gradient(self) -> bool:
        return self.part.biases and not self.weights["fc1_bias"].frozen


class _SavedFC2(NamedTuple):
    gate_up: Tensor
    topk_weights: Tensor
    tokens: Tensor
    offsets: Tensor
    fc1_lora: LoraInput | None


class FC2(_Projection):
    def __init__(self, first: FC1, layer: int | None, size: int) -> None:
        self.first = first
        first.second = self
        super().__init__(first.part, "fc2", layer, first.part.width, (size,))

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        weight = self.weights["fc2"]
        topk_weights = flow["topk_weights"]
        offsets = flow["offsets"]
        if "gate_up" in flow:
            tape.saved = _SavedFC2(flow["gate_up"], topk_weights, flow["tokens"], offsets, self._fc1_lora(flow))
        if not tape.passes_on:
            return {}
        x = GroupedInput.of(weight, self._act(flow), offsets)
        y, lora_hidden = grouped_linear(weight, weights, x, topk_weights, tape.lora_hidden.get("fc2"))
        self._keep(tape, lora_hidden)
        del x
        hidden = combine(y, flow["permuted_index"], flow.get("hidden"))
        return {**without(flow, "gate_up", *_FC1_LORA, *ROUTING), "hidden": hidden}

    def _act(self, flow: Flow) -> Operand:
        if "act" in flow:
            return Operand(flow.pop("act"))  # The caller's flow would hold it until the results are combined.
        gate_up = flow["gate_up"]
        act = empty_operand(self.weights["fc2"], gate_up, (len(gate_up), self.part.width))
        swiglu_into(gate_up, flow["topk_weights"], flow["offsets"][-1:], self.part.activation, act)
        return act

    def _fc1_lora(self, flow: Flow) -> LoraInput | None:
        adapter = self.first.weights["fc1"].adapter
        lora_hidden, b = map(flow.get, _FC1_LORA)
        return None if adapter is None or lora_hidden is None or b is None else LoraInput(lora_hidden, b, adapter.scale)

    def _empty_act(self, dact: Tensor) -> Operand:
        """The buffer for the activation that the weight's and the adapter's gradients take.

        Unquantised, the activation overwrites its own gradient.
        """
        weight = self.weights["fc2"]
        if weight.saves_fp8_input:
            return Operand(fp8=Fp8Tensor.empty(dact, dact.shape, "fp8"))
        return Operand(dact if weight.needs_input else None)

    @property
    def _fuses_backward(self) -> bool:
        """Whether the dgrad also takes the activation's backward."""
        return self.has_epilogues and not (self.weights["fc2"].adapter or self.first.weights["fc1"].matmul)

    def _dgrad(
        self, weights: Weights, dy: GroupedInput, dlora_hidden: Tensor | None, gate_up: Tensor, topk_weights: Tensor
    ) -> tuple[Operand, Tensor, Operand]:
        """The gradients of `gate_up` and `topk_weights`, and the activation."""
        weight = self.weights["fc2"]
        activation = self.part.activation
        if self._fuses_backward:
            results = grouped_linear_swiglu_backward(weight, weights, dy, gate_up, topk_weights, activation)
            return Operand(results[0]), results[1], Operand(results[2])
        dact = grouped_linear_backward(weight, weights, dy, dlora_hidden)
        dgate_up = empty_operand(
            self.first.weights["fc1"], gate_up, gate_up.shape, self.first.needs_unquantized_gradient
        )
        act = self._empty_act(dact)
        return dgate_up, swiglu_backward(dact, gate_up, topk_weights, dy.offsets[-1:], activation, dgate_up, act), act

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        weight = self.weights["fc2"]
        gate_up, topk_weights, tokens, offsets, fc1_lora = tape.saved
        dy = GroupedInput.of(weight, dflow["hidden"], offsets, tokens)
        kept = tape.lora_hidden.get("fc2")
        dlora_hidden = grouped_lora_backward(weight, weights, gradients, dy, kept)
        if fc1_lora and kept is not None and dlora_hidden is not None:
            dact = grouped_linear_backward(weight, weights, dy, dlora_hidden)
            da = gradients["fc2_a"]
            operands = (dact, gate_up, topk_weights, offsets, self.part.activation, fc1_lora, dlora_hidden)
            results = swiglu_lora_backward(*operands, da.buffer, da.accumulate)
            if self.part.biases:
                add_topk_weight_grad(dflow["hidden"], weights["fc2_bias"], offsets, tokens, results.dtopk_weights)
            return dflow | dict(zip(("gate_up", "topk_weights", *_FC1_LORA), results, strict=True))
        dgate_up, dtopk_weights, values = self._dgrad(weights, dy, dlora_hidden, gate_up, topk_weights)
        act = GroupedInput(values, offsets)
        if self.part.biases:
            add_topk_weight_grad(dflow["hidden"], weights["fc2_bias"], offsets, tokens, dtopk_weights)
        lora_hidden = grouped_lora_hidden(weight, weights, act) if kept is None else None  # Recompute stops before it.
        grouped_linear_wgrad(weight, gradients, dy, act, dlora_hidden, lora_hidden, topk_weights)
        forms = {name: x for name, x in zip(_DGATE_UP, dgate_up.tensors, strict=True) if x is not None}
        return {**dflow, **forms, "topk_weights": dtopk_weights}

    def cost(self, sizes: Sizes) -> StageCost:
        sizes = replace(sizes, hidden_size=self.part.size or sizes.hidden_size)
        weight = self.weights["fc2"]
        slots = sizes.slots
        filled = sizes.filled
        width = self.part.width
        gate_up = self.part.activation.inputs * width * sizes.element
        act = width * element_bytes(weight, sizes.element)
        dgate_up = self.part.activation.inputs * width * self.first.gradient_bytes(sizes)
        dact = width * sizes.element
        qdata = sizes.received // sizes.element * bool(weight.matmul)
        matmuls = matmul_cost(self.weights.values(), sizes)
        given = self.first._activates
        forward = Work(
            traffic=filled * (gate_up * (not given) + act + sizes.token_bytes) + (sizes.exchanged or 2 * sizes.hidden),
            kernels=3 - given,
            transient=slots * sizes.token_bytes + max(slots * act, sizes.received),
        )
        backward = Work(
            traffic=filled * (dgate_up + act + (gate_up + dact) * (not self._fuses_backward))
            + qdata * (1 + sizes.element),
            kernels=3,
            transient=sizes.hidden + sizes.exchanged + qdata + slots * (dgate_up + act),
        )
        kept = slots * self._kept_rank * sizes.element
        experts = self.part.count // sizes.ep_size
        rank = self.first.fused_rank
        if rank:  # The activation is not written, and FC2's A and FC1's B take no passes of their own.
            spared = filled * (2 * dact + 1.3 * gate_up)
            partials = partials_bytes(slots, experts, width, rank)
            backward += Work(traffic=3 * partials - spared, kernels=2, transient=partials)
        return StageCost(
            matmuls.forward + forward,
            matmuls.backward + backward,
            saved=(slots + experts * rank) * gate_up + kept,  # with the copy of B
            always_saved=kept,
            saving_only=Work(),
        )
