"""The three stages of a routed layer: the router, FC1 (gate and up) and FC2 (down).

FC1 and FC2 are apart because their weights may arrive apart. Between the three, the flow also carries:

    normed [T, H]                             the layer's input
    experts, gates, tokens, slots, offsets    see `Routing`
    wide [A, 2I]                              FC1's output

FC1 and FC2 take their sizes from the tensors, so they also serve one rank's experts on tokens from other ranks. There
is then no residual stream for FC2 to add to. Nor is there in a model of several streams, whose block mixes the experts'
result in by itself: the router takes "hidden" out of the flow, and FC2 finds at most the shared expert's result there.
"""

from typing import Literal

from torch import Tensor

from headrace.kernels.bias import add_gate_gradient, bias_gradient
from headrace.kernels.dense import product_fp32
from headrace.kernels.grouped import grouped_gradient, grouped_product
from headrace.kernels.norm import rms_norm, rms_norm_backward
from headrace.kernels.routing import Rule, combine, route, route_backward
from headrace.kernels.swiglu import swiglu, swiglu_backward
from headrace.model.lora import ExpertAdapter, declare
from headrace.model.mlp import activation
from headrace.model.spec import Lora, Spec
from headrace.model.stage import Batch, Flow, Gradients, Tally, Tape, Weight, Weights, without

_DISPATCH = ("experts", "gates", "tokens", "slots", "offsets")


class Router:
    """Norms the residual stream, chooses experts, and adds this layer's share of the balance loss.

    A row of n tokens has the balance loss E * sum(counts / n * mass / n), and counts as n of the step's tokens.
    """

    def __init__(self, spec: Spec, layer: int, aux_loss_coef: float, lora: Lora | None) -> None:
        self.spec, self.layer, self.aux_loss_coef = spec, layer, aux_loss_coef
        self.balance_scale = spec.experts / len(set(range(spec.all_layers)) - spec.dense_layers)
        scale = spec.gate_scale * spec.residual_scale
        self.rule = Rule(spec.top_k, spec.normalize_gates, scale, spec.scoring, spec.expert_groups, spec.top_groups)
        weights = [
            Weight("mlp_norm", layer, (spec.hidden_size,), "ones"),
            Weight("router", layer, (spec.experts, spec.hidden_size)),
        ]
        if spec.router_bias:
            weights.append(Weight("router_bias", layer, (spec.experts,), "zeros"))
        if layer in spec.hash_layers:
            shape = (spec.vocab_size, spec.top_k)
            weights.append(Weight("hash_table", layer, shape, "zeros", frozen=True, dtype="int64"))
        elif spec.selection_bias:
            weights.append(Weight("selection_bias", layer, (spec.experts,), "zeros", frozen=True, dtype="float32"))
        self.weights = declare(lora, *weights)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        spec, hidden = self.spec, flow["hidden"]
        x = rms_norm(hidden, weights["mlp_norm"], spec.norm_eps)
        logits = product_fp32(x, weights["router"].T)  # Rounded to bf16, near-ties would become ties.
        if spec.router_bias:
            logits += weights["router_bias"]
        if tape.choice is None:
            given = weights["hash_table"].index_select(0, batch.tokens) if "hash_table" in weights else None
            tape.choice = routing = route(logits, batch.lengths, self.rule, weights.get("selection_bias"), given)
            tally.balance.add_((routing.counts * batch.row_weight * routing.mass).sum(), alpha=self.balance_scale)
            tally.assignments[self.layer].add_(routing.offsets.diff())
        tape.saved = (hidden, None if self.weights["router"].frozen else x, logits)
        if spec.streams > 1:
            flow = without(flow, "hidden")
        return {**flow, "normed": x, **{name: getattr(tape.choice, name) for name in _DISPATCH}}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        spec, routing = self.spec, tape.choice
        hidden, x, logits = tape.saved
        dmass = routing.counts * (batch.row_weight * (self.balance_scale * self.aux_loss_coef))
        dlogits = route_backward(logits, routing, dflow["gates"], dmass, self.rule, hidden.dtype)
        if "router" in gradients:
            gradients["router"].add_product(dlogits.T, x)
        if "router_bias" in gradients:
            gradients["router_bias"].add(dlogits.sum(0, dtype=logits.dtype))
        dx = dflow["normed"].addmm_(dlogits, weights["router"])
        residual = None if spec.streams > 1 else dflow["hidden"]
        dhidden, dnorm = rms_norm_backward(
            dx, hidden, weights["mlp_norm"], spec.norm_eps, residual, "mlp_norm" in gradients
        )
        if dnorm is not None:
            gradients["mlp_norm"].add(dnorm)
        return {**without(dflow, "normed", "gates"), "hidden": dhidden}


class _Experts:
    """One projection of all experts, with its bias and its adapter. `tokens` picks each slot's row of x or dy."""

    def __init__(
        self,
        spec: Spec,
        role: Literal["fc1", "fc2"],
        layer: int,
        inputs: int,
        parts: tuple[int, ...],
        lora: Lora | None,
    ) -> None:
        self.role, self.bias, self.transposed = role, f"{role}_bias", spec.gpt_oss_experts
        outputs = sum(parts)
        parts, columns = ((inputs,), outputs) if self.transposed else (parts, inputs)
        weights = [Weight(role, layer, (spec.experts, sum(parts), columns), parts=parts, chain=role)]
        if spec.expert_bias:
            weights.append(Weight(self.bias, layer, (spec.experts, outputs), "zeros", chain=role))
        self.weights = declare(lora, *weights)
        self.adapter = ExpertAdapter(self.weights[role], lora, self.transposed) if lora else None
        if self.adapter:
            self.weights |= self.adapter.weights

    def _matrices(self, weights: Weights) -> Tensor:
        """[E, out, in]"""
        return weights[self.role].mT if self.transposed else weights[self.role]

    def _project(
        self, weights: Weights, x: Tensor, offsets: Tensor, tokens: Tensor | None = None, gates: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The result and the adapter's `low`. x has been multiplied by `gates` already, and the bias has not."""
        low = lift = None
        if self.adapter:
            low, lift = self.adapter.low(weights, x, offsets, tokens), weights[self.adapter.b.role].mT
        bias = (weights[self.bias], gates) if self.bias in weights else ()
        return grouped_product(x, self._matrices(weights).mT, offsets, tokens, low, lift, *bias), low

    def _pull_back(
        self, weights: Weights, dy: Tensor, offsets: Tensor, tokens: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The gradient of each slot's input, and the adapter's `dlow`."""
        dlow = lift = None
        if self.adapter:
            dlow, lift = self.adapter.dlow(weights, dy, offsets, tokens), weights[self.adapter.a.role]
        return grouped_product(dy, self._matrices(weights), offsets, tokens, dlow, lift), dlow

    def _add_gradients(
        self,
        gradients: Gradients,
        dy: Tensor,
        x: Tensor,
        offsets: Tensor,
        dy_tokens: Tensor | None = None,
        x_tokens: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> None:
        if gradient := gradients.get(self.role):
            if self.transposed:
                grouped_gradient(x, dy, offsets, gradient.buffer, gradient.accumulate, x_tokens, dy_tokens)
            else:
                grouped_gradient(dy, x, offsets, gradient.buffer, gradient.accumulate, dy_tokens, x_tokens)
        if gradient := gradients.get(self.bias):
            bias_gradient(dy, offsets, gradient.buffer, gradient.accumulate, dy_tokens, gates)


class ExpertFC1(_Experts):
    def __init__(self, spec: Spec, layer: int, lora: Lora | None) -> None:
        super().__init__(spec, "fc1", layer, spec.hidden_size, (spec.expert_width,) * 2, lora)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        x, tokens, offsets = flow["normed"], flow["tokens"], flow["offsets"]
        wide, low = self._project(weights, x, offsets, tokens)
        tape.saved = (x, tokens, flow["slots"], offsets, low)
        return {**without(flow, "normed"), "wide": wide}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        (x, tokens, slots, offsets, low), dwide = tape.saved, dflow["wide"]
        self._add_gradients(gradients, dwide, x, offsets, x_tokens=tokens)
        dx, dlow = self._pull_back(weights, dwide, offsets)
        if self.adapter and dlow is not None:
            self.adapter.add_gradients(gradients, dwide, x, dlow, low, offsets, x_tokens=tokens)
        return {**without(dflow, "wide"), "normed": combine(dx, slots)}


class ExpertFC2(_Experts):
    def __init__(self, spec: Spec, layer: int, lora: Lora | None) -> None:
        super().__init__(spec, "fc2", layer, spec.expert_width, (spec.hidden_size,), lora)
        self.activation = activation(spec)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        tape.saved = wide, gates, _, offsets = flow["wide"], flow["gates"], flow["tokens"], flow["offsets"]
        if not tape.passes_on:
            return {}
        y = self._project(weights, swiglu(wide, gates, offsets[-1:], self.activation), offsets, gates=gates)[0]
        return {**without(flow, "wide", *_DISPATCH), "hidden": combine(y, flow["slots"], flow.get("hidden"))}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        (wide, gates, tokens, offsets), dhidden = tape.saved, dflow["hidden"]
        narrow, dlow = self._pull_back(weights, dhidden, offsets, tokens)  # First its gradient, and then itself.
        dwide, dgates = swiglu_backward(narrow, wide, gates, offsets[-1:], self.activation, again=True)
        if self.bias in weights:
            add_gate_gradient(dhidden, weights[self.bias], offsets, tokens, dgates)
        self._add_gradients(gradients, dhidden, narrow, offsets, dy_tokens=tokens, gates=gates)
        if self.adapter and dlow is not None:
            low = self.adapter.low(weights, narrow, offsets)  # Recompute stops short of it.
            self.adapter.add_gradients(gradients, dhidden, narrow, dlow, low, offsets, dy_tokens=tokens)
        return {**dflow, "wide": dwide, "gates": dgates}
