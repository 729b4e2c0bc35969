"""The attention stage: norm, one projection for q, k and v, RoPE, packed attention, and the output projection.

Backward computes the norm and RoPE again. That takes a hundredth of a step, and spares a fifth of a layer's memory.
"""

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

    def _operands(self, weights: Weights, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, as attention takes them."""
        (q, k, v), clip = self._split(qkv), self.spec.clip_qkv
        rope = (cos, sin, self.spec.norm_eps, clip, self.spec.interleaved_rope)
        q, k = norm_rope(q, weights.get("q_norm"), *rope), norm_rope(k, weights.get("k_norm"), *rope)
        return q, k, v if clip is None else v.clamp(-clip, clip)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        spec, hidden, cos, sin = self.spec, flow["hidden"], flow["cos"], flow["sin"]
        lows: Lows = {}
        qkv = self.project("qkv", weights, rms_norm(hidden, weights["attention_norm"], spec.norm_eps), lows)
        sinks = weights["sinks"].to(torch.float32, copy=True) if spec.sinks else None
        settings = (batch.positions, batch.lengths, batch.packing, spec.attention_scale, self.window, sinks)
        q, k, v = self._operands(weights, qkv, cos, sin)
        mixed, pull_back = attend(q, k, v, *settings)
        del q, k, v
        tape.saved = (hidden, qkv, cos, sin, mixed, pull_back, lows)
        return {
            **flow,
            "hidden": self.project_onto(hidden, spec.residual_scale, "out", weights, mixed.flatten(1), lows),
        }

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        spec, dhidden, eps, clip = self.spec, dflow["hidden"], self.spec.norm_eps, self.spec.clip_qkv
        hidden, qkv, cos, sin, mixed, pull_back, lows = tape.saved
        dout = dhidden if spec.residual_scale == 1 else dhidden * spec.residual_scale
        dmixed = self.project_backward("out", weights, gradients, dout, mixed.flatten(1), lows).view_as(mixed)
        dq, dk, dv, dsinks = pull_back(dmixed, *self._operands(weights, qkv, cos, sin), "sinks" in gradients)
        del dmixed
        if dsinks is not None:
            gradients["sinks"].add(dsinks)

        dqkv = torch.empty_like(qkv)
        inputs, dinputs = self._split(qkv), self._split(dqkv)
        for part, (role, drotated) in enumerate((("q_norm", dq), ("k_norm", dk))):
            norm, trained = weights.get(role), role in gradients
            dnorm = norm_rope_backward(
                drotated, inputs[part], norm, cos, sin, eps, clip, dinputs[part], trained, spec.interleaved_rope
            )
            if dnorm is not None:
                gradients[role].add(dnorm)
        dinputs[2].copy_(dv if clip is None else dv.masked_fill(inputs[2].abs() > clip, 0))
        del dq, dk, dv, drotated

        x = rms_norm(hidden, weights["attention_norm"], eps)
        dx = self.project_backward("qkv", weights, gradients, dqkv, x, lows)
        dhidden = norm_backward("attention_norm", weights, gradients, dx, hidden, eps, dhidden)
        return {**dflow, "hidden": dhidden}


def attention_stages(spec: Spec, layer: int, lora: Lora | None) -> dict[str, Stage]:
    if spec.latent:
        return {"latent attention": LatentAttention(spec, spec.latent, layer, lora)}
    return {"attention": Attention(spec, layer, lora)}
