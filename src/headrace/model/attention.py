"""The attention stage: norm, one projection for q, k and v, RoPE, packed attention, and the output projection."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from headrace.kernels.attention import attend
from headrace.kernels.norm import rms_norm, rms_norm_backward
from headrace.kernels.rope import norm_rope, norm_rope_backward
from headrace.model.lora import DenseAdapter, declare
from headrace.model.spec import Lora, Spec
from headrace.model.stage import Batch, Flow, Gradients, Stage, Tally, Tape, Weight, Weights


class Attention:
    def __init__(self, spec: Spec, layer: int, lora: Lora | None) -> None:
        self.spec, self.window = spec, spec.windows[layer]
        self.heads = [spec.heads, spec.kv_heads, spec.kv_heads]
        hidden, widths = spec.hidden_size, tuple(heads * spec.head_dim for heads in self.heads)
        weights = [
            Weight("attention_norm", layer, (hidden,), "ones"),
            Weight("qkv", layer, (sum(widths), hidden), parts=widths, chain="dense"),
            Weight("out", layer, (hidden, widths[0]), chain="dense"),
        ]
        if spec.qkv_bias:
            weights.append(Weight("qkv_bias", layer, (sum(widths),), "zeros", parts=widths))
        if spec.out_bias:
            weights.append(Weight("out_bias", layer, (hidden,), "zeros"))
        if spec.qk_norm:
            for role, width in zip(("q_norm", "k_norm"), widths, strict=False):
                weights.append(Weight(role, layer, (spec.head_dim if spec.qk_norm == "each head" else width,), "ones"))
        if spec.sinks:
            weights.append(Weight("sinks", layer, (spec.heads,)))
        self.weights = declare(lora, *weights)
        self.adapters = {role: DenseAdapter(self.weights[role], lora) for role in ("qkv", "out")} if lora else {}
        for adapter in self.adapters.values():
            self.weights |= adapter.weights

    def _split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Views [T, heads, D] of q, k and v."""
        return qkv.unflatten(1, (-1, self.spec.head_dim)).split(self.heads, dim=1)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        spec, hidden = self.spec, flow["hidden"]
        rope = (flow["cos"], flow["sin"], spec.norm_eps, spec.clip_qkv)
        x = rms_norm(hidden, weights["attention_norm"], spec.norm_eps)
        lows = {}
        if self.adapters:
            qkv, lows["qkv"] = self.adapters["qkv"].forward(weights, x, weights.get("qkv_bias"))
        else:
            qkv = linear(x, weights["qkv"], weights.get("qkv_bias"))
        q, k, v = self._split(qkv)
        q, k = norm_rope(q, weights.get("q_norm"), *rope), norm_rope(k, weights.get("k_norm"), *rope)

        q, k, v = leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        sinks = weights["sinks"].to(torch.float32, copy=True) if spec.sinks else None
        if sinks is not None and not self.weights["sinks"].frozen:
            leaves.append(sinks.requires_grad_())
        with torch.set_grad_enabled(tape.saving):
            if spec.clip_qkv is not None:
                v = v.clamp(-spec.clip_qkv, spec.clip_qkv)
            geometry = (batch.positions, batch.boundaries, batch.packing)
            mixed = attend(q, k, v, *geometry, spec.attention_scale, self.window, sinks).flatten(1)
        tape.saved = (hidden, x, qkv, rope, leaves, mixed, lows)

        if self.adapters:
            out, lows["out"] = self.adapters["out"].forward(weights, mixed.detach(), weights.get("out_bias"))
            return {**flow, "hidden": torch.add(hidden, out, alpha=spec.residual_scale, out=out)}
        hidden = torch.addmm(hidden, mixed.detach(), weights["out"].T, alpha=spec.residual_scale)
        if spec.out_bias:
            hidden.add_(weights["out_bias"], alpha=spec.residual_scale)
        return {**flow, "hidden": hidden}

    def _project_backward(
        self, role: str, weights: Weights, gradients: Gradients, dy: Tensor, x: Tensor, lows: dict[str, Tensor]
    ) -> Tensor:
        """The gradient of the projection's input."""
        if role in gradients:
            gradients[role].add_product(dy.T, x)
        if bias := gradients.get(f"{role}_bias"):
            bias.add(dy.sum(0, dtype=torch.float32))
        if self.adapters:
            return self.adapters[role].backward(weights, gradients, dy, x, lows[role])
        return dy @ weights[role]

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        spec, dhidden = self.spec, dflow["hidden"]
        hidden, x, qkv, rope, leaves, mixed, lows = tape.saved
        dout = dhidden if spec.residual_scale == 1 else dhidden * spec.residual_scale
        dq, dk, dv, *dsinks = torch.autograd.grad(
            mixed, leaves, self._project_backward("out", weights, gradients, dout, mixed.detach(), lows)
        )
        if dsinks:
            gradients["sinks"].add(dsinks[0])

        dqkv = torch.empty_like(qkv)
        inputs, dinputs = self._split(qkv), self._split(dqkv)
        for part, (role, drotated) in enumerate((("q_norm", dq), ("k_norm", dk))):
            cos, sin, eps, clip = rope
            dnorm = norm_rope_backward(
                drotated, inputs[part], weights.get(role), cos, sin, eps, clip, dinputs[part], role in gradients
            )
            if dnorm is not None:
                gradients[role].add(dnorm)
        dinputs[2].copy_(dv)

        dx = self._project_backward("qkv", weights, gradients, dqkv, x, lows)
        dhidden, dnorm = rms_norm_backward(
            dx, hidden, weights["attention_norm"], spec.norm_eps, dhidden, "attention_norm" in gradients
        )
        if dnorm is not None:
            gradients["attention_norm"].add(dnorm)
        return {**dflow, "hidden": dhidden}


def attention_stages(spec: Spec, layer: int, lora: Lora | None) -> dict[str, Stage]:
    return {"attention": Attention(spec, layer, lora)}
