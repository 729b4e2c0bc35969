"""Attention: norm, one projection for q, k and v, RoPE, packed attention, and the output projection.

Backward computes the norm and RoPE again. That takes a hundredth of a step, and spares a fifth of a layer's memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.attention import Packing, attend, choose_backend
from headrace.kernels.norm import rms_norm
from headrace.kernels.rope import norm_rope, norm_rope_backward
from headrace.model.linear import Lows, cost_of_products, dense, dense_backward
from headrace.model.part import Part, Site, require
from headrace.model.parts.norm import norm_backward
from headrace.model.rope import Rope
from headrace.model.sizes import FP32, Sizes
from headrace.model.stage import Batch, Flow, Gradients, Stage, Tally, Tape, Weights
from headrace.model.weight import Weight, bias, gain, matrix
from headrace.work import StageCost, Work


def keys_seen(context: float, window: int | None) -> float:
    """By a causal query, on average over a document of `context` tokens."""
    reach = min(window or context, context)
    return reach - reach * (reach - 1) / (2 * context)


def causal_flops(width: int, context: float, window: int | None) -> float:
    """Of training one token. `width` is that of all heads' keys and values together."""
    reach = min(window or context, context)
    return 3 * width * reach * (2 - reach / context)


@dataclass(frozen=True, kw_only=True)
class Attention(Part):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    eps: float
    rope: Rope
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    clip: float | None = None  # of q, k and v
    sinks: bool = False  # Each head has a learnt logit that takes part in the softmax, and has no value.
    residual_scale: float = 1.0

    def __post_init__(self) -> None:
        require({"Sizes must be positive": min(self.heads, self.kv_heads, self.head_dim) > 0})
        require(
            {
                "`num_key_value_heads` must divide `num_attention_heads`": self.heads % self.kv_heads == 0,
                "The size of a head must be even": self.head_dim % 2 == 0,
                "A sliding layer needs a positive `sliding_window`": self.window is None or self.window > 0,
            }
        )

    @property
    def reads(self) -> tuple[str, ...]:
        return ("hidden", *self.rope.entries)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    def stages(self, site: Site) -> list[Stage]:
        return [AttentionStage(self, site)]


class _Saved(NamedTuple):
    hidden: Tensor
    qkv: Tensor
    angles: tuple[Tensor, Tensor]
    mixed: Tensor
    pull_back: Callable[..., Any]
    lows: Lows


class AttentionStage(Stage):
    kind = "attention"

    def __init__(self, part: Attention, site: Site) -> None:
        self.part, self.heads = part, [part.heads, part.kv_heads, part.kv_heads]
        layer, widths = site.layer, tuple(heads * part.head_dim for heads in self.heads)
        qkv = matrix("qkv", layer, widths, site.hidden_size, adaptable=True)
        out = matrix("out", layer, site.hidden_size, widths[0], adaptable=True)
        weights = [gain("attention_norm", layer, site.hidden_size), qkv, out]
        weights += [bias(qkv)] * part.qkv_bias + [bias(out)] * part.out_bias
        if part.qk_norm:
            q_size, k_size = (part.head_dim,) * 2 if part.qk_norm == "each head" else widths[:2]
            weights += [gain("q_norm", layer, q_size), gain("k_norm", layer, k_size)]
        if part.sinks:
            weights.append(Weight("sinks", layer, (part.heads,), "vector"))
        super().__init__(*weights)

    def _split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Views [T, heads, D] of q, k and v."""
        return qkv.unflatten(1, (-1, self.part.head_dim)).split(self.heads, dim=1)

    def _operands(self, weights: Weights, qkv: Tensor, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, as attention takes them."""
        eps, clip = self.part.eps, self.part.clip
        q, k, v = self._split(qkv)
        q = norm_rope(q, weights.get("q_norm"), *angles, eps, clip)
        k = norm_rope(k, weights.get("k_norm"), *angles, eps, clip)
        return q, k, v if clip is None else v.clamp(-clip, clip)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        part, hidden = self.part, flow["hidden"]
        angles = part.rope.angles(flow)
        lows: Lows = {}
        qkv = dense(self.weights["qkv"], weights, rms_norm(hidden, weights["attention_norm"], part.eps), lows)
        sinks = weights["sinks"].to(torch.float32, copy=True) if part.sinks else None
        q, k, v = self._operands(weights, qkv, angles)
        mixed, pull_back = attend(
            q, k, v, batch.positions, batch.lengths, batch.packing, part.scale, part.window, sinks
        )
        del q, k, v
        tape.saved = _Saved(hidden, qkv, angles, mixed, pull_back, lows)
        result = dense(self.weights["out"], weights, mixed.flatten(1), lows, onto=hidden, scale=part.residual_scale)
        return {**flow, "hidden": result}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        part, dhidden = self.part, dflow["hidden"]
        saved: _Saved = tape.saved
        dout = dhidden if part.residual_scale == 1 else dhidden * part.residual_scale
        dmixed = dense_backward(self.weights["out"], weights, gradients, dout, saved.mixed.flatten(1), saved.lows)
        dmixed = dmixed.view_as(saved.mixed)
        operands = self._operands(weights, saved.qkv, saved.angles)
        dq, dk, dv, dsinks = saved.pull_back(dmixed, *operands, "sinks" in gradients)
        del dmixed, operands
        if dsinks is not None:
            gradients["sinks"].add(dsinks)
        dqkv = self._operands_backward(weights, gradients, saved, dq, dk, dv)
        del dq, dk, dv

        x = rms_norm(saved.hidden, weights["attention_norm"], part.eps)
        dx = dense_backward(self.weights["qkv"], weights, gradients, dqkv, x, saved.lows)
        dhidden = norm_backward("attention_norm", weights, gradients, dx, saved.hidden, part.eps, dhidden)
        return {**dflow, "hidden": dhidden}

    def _operands_backward(
        self, weights: Weights, gradients: Gradients, saved: _Saved, dq: Tensor, dk: Tensor, dv: Tensor
    ) -> Tensor:
        eps, clip = self.part.eps, self.part.clip
        dqkv = torch.empty_like(saved.qkv)
        inputs, dinputs = self._split(saved.qkv), self._split(dqkv)
        for role, dturned, x, dx in zip(("q_norm", "k_norm"), (dq, dk), inputs, dinputs, strict=False):
            dnorm = norm_rope_backward(dturned, x, weights.get(role), *saved.angles, eps, clip, dx, role in gradients)
            if dnorm is not None:
                gradients[role].add(dnorm)
        dinputs[2].copy_(dv if clip is None else dv.masked_fill(inputs[2].abs() > clip, 0))
        return dqkv

    def cost(self, sizes: Sizes) -> StageCost:
        part, hidden = self.part, sizes.hidden
        q, k = sizes.of(part.heads * part.head_dim), sizes.of(part.kv_heads * part.head_dim)
        qkv = q + 2 * k
        summed = sizes.tokens * part.heads * part.head_dim * FP32  # The kernel sums the gradient of q there.
        scores = 4 * sizes.tokens * keys_seen(sizes.seq_len, part.window) * part.heads * part.head_dim
        masked = sizes.mask and sizes.mask + 2 * q  # With a mask, k and v are repeated for each head.
        products = cost_of_products(self.weights.values(), sizes)
        forward = Work(
            attention=scores, traffic=4 * hidden + 2 * (q + k), kernels=7, transient=max(hidden, q + k + masked)
        )
        backward = Work(
            attention=2 * scores,
            traffic=6 * hidden + 5 * (q + k) + 2 * k,
            kernels=20,
            transient=max(hidden + q + (q + k) + summed + qkv + masked, 4 * hidden + qkv),  # in the kernel, or after
        )
        log_sums = sizes.tokens * part.heads * FP32
        return StageCost(products.forward + forward, products.backward + backward, saved=hidden + qkv + q + log_sums)

    def flops(self, context: float) -> float:
        part = self.part
        return super().flops(context) + causal_flops(2 * part.heads * part.head_dim, context, part.window)

    def attention_backend(self, device: torch.device, dtype: torch.dtype, packing: Packing) -> str:
        return choose_backend(device, dtype, self.part.head_dim, self.part.window, packing, None)
