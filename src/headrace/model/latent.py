"""Latent attention: k and v, and in most models q, are projected down to a narrow latent, normed, and projected up.

RoPE turns the end of each head. For k that part bypasses the latent, and all heads share it.
"""

import torch

from headrace.kernels.attention import attend
from headrace.kernels.latent import assemble, assemble_backward
from headrace.kernels.norm import rms_norm
from headrace.model.projection import Lows, Projections, norm_backward
from headrace.model.spec import Latent, Lora, Spec
from headrace.model.stage import Batch, Flow, Gradients, Tally, Tape, Weight, Weights

_LATENT_EPS = 1e-6  # transformers does not hand the config's epsilon to these two norms.


class LatentAttention(Projections):
    def __init__(self, spec: Spec, latent: Latent, layer: int, lora: Lora | None) -> None:
        self.spec, self.latent, self.window = spec, latent, spec.windows[layer]
        hidden, queries, turned = spec.hidden_size, spec.heads * spec.head_dim, spec.rotary_dim or spec.head_dim

        def projection(role: str, height: int, width: int, bias: bool = False) -> list[Weight]:
            biases = [Weight(f"{role}_bias", layer, (height,), "zeros")] * bias
            return [Weight(role, layer, (height, width), chain="dense"), *biases]

        weights = [Weight("attention_norm", layer, (hidden,), "ones")]
        if (rank := latent.query_rank) is None:
            weights += projection("q", queries, hidden)
        else:
            weights += projection("q_down", rank, hidden, spec.qkv_bias)
            weights += [Weight("q_latent_norm", layer, (rank,), "ones"), *projection("q_up", queries, rank)]
        weights += [
            *projection("kv_down", latent.key_value_rank + turned, hidden, spec.qkv_bias),
            Weight("kv_latent_norm", layer, (latent.key_value_rank,), "ones"),
            *projection("kv_up", spec.heads * (spec.head_dim - turned + latent.value_dim), latent.key_value_rank),
            *projection("out", hidden, spec.heads * latent.value_dim, spec.out_bias),
        ]
        super().__init__(weights, lora)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        spec, hidden, rank = self.spec, flow["hidden"], self.latent.key_value_rank
        rope = (flow["cos"], flow["sin"], spec.interleaved_rope)
        x = rms_norm(hidden, weights["attention_norm"], spec.norm_eps)
        lows: Lows = {}
        q_latent = q_normed = None
        if self.latent.query_rank is None:
            q = self.project("q", weights, x, lows)
        else:
            q_latent = self.project("q_down", weights, x, lows)
            q_normed = rms_norm(q_latent, weights["q_latent_norm"], _LATENT_EPS)
            q = self.project("q_up", weights, q_normed, lows)
        down = self.project("kv_down", weights, x, lows)
        kv_latent = down[:, :rank].contiguous()
        kv_normed = rms_norm(kv_latent, weights["kv_latent_norm"], _LATENT_EPS)
        q, kv = (y.unflatten(1, (spec.heads, -1)) for y in (q, self.project("kv_up", weights, kv_normed, lows)))
        k, v = assemble(q, kv, down[:, rank:], *rope)
        del down, kv

        mixed, pull_back = attend(
            q, k, v, batch.positions, batch.lengths, batch.packing, spec.attention_scale, self.window
        )
        tape.saved = (hidden, x, q_latent, q_normed, kv_latent, kv_normed, rope, (q, k, v), mixed, pull_back, lows)
        return {
            **flow,
            "hidden": self.project_onto(hidden, spec.residual_scale, "out", weights, mixed.flatten(1), lows),
        }

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        spec, dhidden = self.spec, dflow["hidden"]
        hidden, x, q_latent, q_normed, kv_latent, kv_normed, rope, operands, mixed, pull_back, lows = tape.saved
        dout = dhidden if spec.residual_scale == 1 else dhidden * spec.residual_scale
        dmixed = self.project_backward("out", weights, gradients, dout, mixed.flatten(1), lows).view_as(mixed)
        dq, dk, dv = (gradient.contiguous() for gradient in pull_back(dmixed, *operands, False)[:3])
        dkv, dshared = assemble_backward(dq, dk, dv, *rope)
        del dmixed, dk, dv

        if self.latent.query_rank is None:
            dx = self.project_backward("q", weights, gradients, dq.flatten(1), x, lows)
        else:
            dnormed = self.project_backward("q_up", weights, gradients, dq.flatten(1), q_normed, lows)
            dlatent = norm_backward("q_latent_norm", weights, gradients, dnormed, q_latent, _LATENT_EPS)
            dx = self.project_backward("q_down", weights, gradients, dlatent, x, lows)
        dnormed = self.project_backward("kv_up", weights, gradients, dkv.flatten(1), kv_normed, lows)
        dlatent = norm_backward("kv_latent_norm", weights, gradients, dnormed, kv_latent, _LATENT_EPS)
        dx = self.project_backward("kv_down", weights, gradients, torch.cat([dlatent, dshared], dim=1), x, lows, dx)
        dhidden = norm_backward("attention_norm", weights, gradients, dx, hidden, spec.norm_eps, dhidden)
        return {**dflow, "hidden": dhidden}
