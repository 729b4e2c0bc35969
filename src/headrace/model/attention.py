"""The attention stage: norm, one projection for q, k and v, RoPE, packed attention, and the output projection."""

import torch
from torch import Tensor

from headrace.kernels.attention import attend
from headrace.kernels.norm import rms_norm
from headrace.kernels.rope import norm_rope, norm_rope_backward
from headrace.model.latent import LatentAttention
from headrace.model.projection import Lows, Projections, norm_backward
from headrace.model.spec import Lora, Spec
from headrace.model.stage import Batch, Flow, Gradients, Stage, Tally, Tape, Weight, Weights


class Attention(Projections):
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
        super().__init__(weights, lora)

    def _split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Views [T, heads, D] of q, k and v."""
        return qkv.unflatten(1, (-1, self.spec.head_dim)).split(self.heads, dim=1)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        spec, hidden = self.spec, flow["hidden"]
        rope = (flow["cos"], flow["sin"], spec.norm_eps, spec.clip_qkv)
        x = rms_norm(hidden, weights["attention_norm"], spec.norm_eps)
        lows: Lows = {}
        qkv = self.project("qkv", weights, x, lows)
        q, k, v = self._split(qkv)
        q = norm_rope(q, weights.get("q_norm"), *rope, spec.interleaved_rope)
        k = norm_rope(k, weights.get("k_norm"), *rope, spec.interleaved_rope)

        q, k, v = leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        sinks = weights["sinks"].to(torch.float32, copy=True) if spec.sinks else None
        if sinks is not None and not self.weights["sinks"].frozen:
            leaves.append(sinks.requires_grad_())
        with torch.set_grad_enabled(tape.saving):
            if spec.clip_qkv is not None:
                v = v.clamp(-spec.clip_qkv, spec.clip_qkv)
            geometry = (batch.positions, batch.lengths, batch.packing)
            mixed = attend(q, k, v, *geometry, spec.attention_scale, self.window, sinks).flatten(1)
        tape.saved = (hidden, x, qkv, rope, leaves, mixed, lows)
        return {**flow, "hidden": self.project_onto(hidden, spec.residual_scale, "out", weights, mixed.detach(), lows)}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        spec, dhidden = self.spec, dflow["hidden"]
        hidden, x, qkv, (cos, sin, eps, clip), leaves, mixed, lows = tape.saved
        dout = dhidden if spec.residual_scale == 1 else dhidden * spec.residual_scale
        dq, dk, dv, *dsinks = torch.autograd.grad(
            mixed, leaves, self.project_backward("out", weights, gradients, dout, mixed.detach(), lows)
        )
        if dsinks:
            gradients["sinks"].add(dsinks[0])

        dqkv = torch.empty_like(qkv)
        inputs, dinputs = self._split(qkv), self._split(dqkv)
        for part, (role, drotated) in enumerate((("q_norm", dq), ("k_norm", dk))):
            norm, trained = weights.get(role), role in gradients
            dnorm = norm_rope_backward(
                drotated, inputs[part], norm, cos, sin, eps, clip, dinputs[part], trained, spec.interleaved_rope
            )
            if dnorm is not None:
                gradients[role].add(dnorm)
        dinputs[2].copy_(dv)

        dx = self.project_backward("qkv", weights, gradients, dqkv, x, lows)
        dhidden = norm_backward("attention_norm", weights, gradients, dx, hidden, spec.norm_eps, dhidden)
        return {**dflow, "hidden": dhidden}


def attention_stages(spec: Spec, layer: int, lora: Lora | None) -> dict[str, Stage]:
    if spec.latent:
        return {"latent attention": LatentAttention(spec, spec.latent, layer, lora)}
    return {"attention": Attention(spec, layer, lora)}
