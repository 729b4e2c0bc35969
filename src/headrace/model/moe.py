"""The three stages of a routed layer: the router, FC1 (gate and up) and FC2 (down).

FC1 and FC2 are apart because their weights may arrive apart. Between the three, the flow also carries:

    normed [T, H]                             the layer's input
    experts, gates, tokens, slots, offsets    see `Routing`
    wide [A, 2I]                              FC1's output

FC1 and FC2 take their sizes from the tensors, so they also serve one rank's experts on tokens from other ranks. There
is then no residual stream for FC2 to add to. Nor is there in a model of several streams, whose block mixes the experts'
result in by itself: the router takes "hidden" out of the flow, and FC2 finds at most the shared expert's result there.
"""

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
    def __init__(self, weight: Weight, lora: Lora | None) -> None:
        self.weights = declare(lora, weight)
        self.adapter = ExpertAdapter(self.weights[weight.role], lora) if lora else None
        if self.adapter:
            self.weights |= self.adapter.weights


class ExpertFC1(_Experts):
    def __init__(self, spec: Spec, layer: int, lora: Lora | None) -> None:
        width = spec.expert_width
        shape = (spec.experts, 2 * width, spec.hidden_size)
        super().__init__(Weight("fc1", layer, shape, parts=(width, width), chain="fc1"), lora)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        x, tokens, offsets = flow["normed"], flow["tokens"], flow["offsets"]
        if self.adapter:
            wide, low = self.adapter.forward(weights, x, offsets, tokens)
        else:
            wide, low = grouped_product(x, weights["fc1"].mT, offsets, tokens), None
        tape.saved = (x, tokens, flow["slots"], offsets, low)
        return {**without(flow, "normed"), "wide": wide}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        (x, tokens, slots, offsets, low), dwide = tape.saved, dflow["wide"]
        if gradient := gradients.get("fc1"):
            grouped_gradient(dwide, x, offsets, gradient.buffer, gradient.accumulate, x_tokens=tokens)
        if self.adapter:
            dx, dlow = self.adapter.backward(weights, dwide, offsets)
            self.adapter.add_gradients(gradients, dwide, x, dlow, low, offsets, x_tokens=tokens)
        else:
            dx = grouped_product(dwide, weights["fc1"], offsets)
        return {**without(dflow, "wide"), "normed": combine(dx, slots)}


class ExpertFC2(_Experts):
    def __init__(self, spec: Spec, layer: int, lora: Lora | None) -> None:
        shape = (spec.experts, spec.hidden_size, spec.expert_width)
        super().__init__(Weight("fc2", layer, shape, parts=(spec.hidden_size,), chain="fc2"), lora)
        self.activation = activation(spec)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        tape.saved = wide, gates, _, offsets = flow["wide"], flow["gates"], flow["tokens"], flow["offsets"]
        if not tape.passes_on:
            return {}
        if self.adapter:
            y = self.adapter.forward(weights, swiglu(wide, gates, offsets[-1:], self.activation), offsets)[0]
        else:
            y = grouped_product(swiglu(wide, gates, offsets[-1:], self.activation), weights["fc2"].mT, offsets)
        return {**without(flow, "wide", *_DISPATCH), "hidden": combine(y, flow["slots"], flow.get("hidden"))}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        (wide, gates, tokens, offsets), dhidden = tape.saved, dflow["hidden"]
        if self.adapter:
            dnarrow, dlow = self.adapter.backward(weights, dhidden, offsets, tokens)
        else:
            dnarrow = grouped_product(dhidden, weights["fc2"], offsets, tokens)
        dwide, dgates, narrow = swiglu_backward(dnarrow, wide, gates, offsets[-1:], self.activation)
        if gradient := gradients.get("fc2"):
            grouped_gradient(dhidden, narrow, offsets, gradient.buffer, gradient.accumulate, dy_tokens=tokens)
        if self.adapter:
            low = self.adapter.low(weights, narrow, offsets)  # Recompute stops short of it.
            self.adapter.add_gradients(gradients, dhidden, narrow, dlow, low, offsets, dy_tokens=tokens)
        return {**dflow, "wide": dwide, "gates": dgates}
