"""Latent attention: k and v, and in most models q, are projected down to a narrow latent, normed, and projected up.

RoPE turns the end of each head. For k that part bypasses the latent, and all heads share it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.attention.backend import Packing, choose_backend
from headrace.kernels.attention.mla import mla_qkv, mla_qkv_backward
from headrace.kernels.basic.norm import rms_norm
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.linear import linear, linear_backward
from headrace.model.core.lora import LoraSaved
from headrace.model.core.part import Part, Site, require
from headrace.model.core.rope import Rope
from headrace.model.core.sequence_ops import attend
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights
from headrace.model.core.weight import Section, Weight, bias, matrix, norm_weight
from headrace.model.parts.attention import causal_flops, keys_seen, with_trading
from headrace.model.parts.norm import norm_backward

_LATENT_EPS = 1e-6  # transformers does not hand the config's epsilon to these two norms.


@dataclass(frozen=True, kw_only=True)
class MultiLatentAttention(Part):
    heads: int
    head_dim: int  # of q and k
    value_dim: int
    query_rank: int | None  # None projects the queries directly.
    key_value_rank: int
    scale: float
    eps: float
    rope: Rope
    interleaved: bool  # RoPE pairs neighbours, not halves.
    biases: bool  # on the projections from and to the residual stream

    def __post_init__(self) -> None:
        require({"Sizes must be positive": self.heads > 0, "The size of a head must be even": self.head_dim % 2 == 0})

    @property
    def reads(self) -> tuple[str, ...]:
        return ("hidden", *self.rope.entries)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def section(self) -> Section:
        return "attention"

    def stages(self, site: Site) -> list[Stage]:
        return [MlaStage(self, site)]


class _Latent(NamedTuple):
    raw: Tensor
    normed: Tensor


class _Saved(NamedTuple):
    hidden: Tensor
    x: Tensor
    query: _Latent | None
    key_value: _Latent
    angles: tuple[Tensor, Tensor]
    operands: tuple[Tensor, Tensor, Tensor]
    mixed: Tensor
    pull_back: Callable[..., Any]
    lora_saved: LoraSaved


class MlaStage(Stage):
    kind = "latent attention"
    cp_support = "exchanges"

    def __init__(self, part: MultiLatentAttention, site: Site) -> None:
        self.part = part
        layer, hidden, rotary_dim = site.layer, site.hidden_size, part.rope.rotary_dim

        def projection(role: str, outputs: int, inputs: int, biased: bool = False) -> list[Weight]:
            weight = matrix(role, layer, outputs, inputs, adaptable=True)
            return [weight, bias(weight)] if biased else [weight]

        weights = [norm_weight("attention_norm", layer, hidden)]
        if part.query_rank is None:
            weights += projection("q", part.heads * part.head_dim, hidden)
        else:
            weights += projection("q_down", part.query_rank, hidden, part.biases)
            weights += [norm_weight("q_latent_norm", layer, part.query_rank)]
            weights += projection("q_up", part.heads * part.head_dim, part.query_rank)
        weights += projection("kv_down", part.key_value_rank + rotary_dim, hidden, part.biases)
        weights += [norm_weight("kv_latent_norm", layer, part.key_value_rank)]
        weights += projection("kv_up", part.heads * (part.head_dim - rotary_dim + part.value_dim), part.key_value_rank)
        weights += projection("out", hidden, part.heads * part.value_dim, part.biases)
        super().__init__(*weights)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        part, hidden = self.part, flow["hidden"]
        angles = part.rope.angles(flow)
        lora_saved = LoraSaved(batch)

        def project(role: str, x: Tensor) -> Tensor:
            return linear(self.weights[role], weights, x, lora_saved)

        def latent(role: str, raw: Tensor) -> _Latent:
            return _Latent(raw, rms_norm(raw, weights[role], _LATENT_EPS))

        x = rms_norm(hidden, weights["attention_norm"], part.eps)
        query = None if part.query_rank is None else latent("q_latent_norm", project("q_down", x))
        q = project("q", x) if query is None else project("q_up", query.normed)
        q = q.unflatten(1, (part.heads, -1))
        down = project("kv_down", x)
        key_value = latent("kv_latent_norm", down[:, : part.key_value_rank].contiguous())
        kv = project("kv_up", key_value.normed).unflatten(1, (part.heads, -1))
        k, v = mla_qkv(q, kv, down[:, part.key_value_rank :], *angles, part.interleaved)
        del down, kv

        mixed, pull_back = tape.kept or attend(q, k, v, batch, part.scale, None)
        if tape.keeps_result:
            tape.kept = mixed, pull_back
        tape.saved = _Saved(hidden, x, query, key_value, angles, (q, k, v), mixed, pull_back, lora_saved)
        return {**flow, "hidden": linear(self.weights["out"], weights, mixed.flatten(1), lora_saved, onto=hidden)}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        part, dhidden = self.part, dflow["hidden"]
        saved: _Saved = tape.saved

        def pull(role: str, dy: Tensor, x: Tensor, dx: Tensor | None = None) -> Tensor:
            return linear_backward(self.weights[role], weights, gradients, dy, x, saved.lora_saved, dx)

        def pull_latent(up: str, norm: str, dy: Tensor, latent: _Latent) -> Tensor:
            dnormed = pull(up, dy.flatten(1), latent.normed)
            return norm_backward(norm, weights, gradients, dnormed, latent.raw, _LATENT_EPS)

        dmixed = pull("out", dhidden, saved.mixed.flatten(1)).view_as(saved.mixed)
        dq, dk, dv = (gradient.contiguous() for gradient in saved.pull_back(dmixed, *saved.operands, False)[:3])
        dkv, dshared = mla_qkv_backward(dq, dk, dv, *saved.angles, part.interleaved)
        del dmixed, dk, dv

        if saved.query is None:
            dx = pull("q", dq.flatten(1), saved.x)
        else:
            dx = pull("q_down", pull_latent("q_up", "q_latent_norm", dq, saved.query), saved.x)
        dlatent = pull_latent("kv_up", "kv_latent_norm", dkv, saved.key_value)
        dx = pull("kv_down", torch.cat([dlatent, dshared], dim=1), saved.x, dx)
        dhidden = norm_backward("attention_norm", weights, gradients, dx, saved.hidden, part.eps, dhidden)
        return {**dflow, "hidden": dhidden}

    def cost(self, sizes: Sizes) -> StageCost:
        part, hidden = self.part, sizes.hidden
        q, v = sizes.of(part.heads * part.head_dim), sizes.of(part.heads * part.value_dim)
        latents = 2 * sizes.of(part.key_value_rank + (part.query_rank or 0))
        summed = sizes.tokens * part.heads * part.head_dim * FP32  # The kernel sums the gradient of q there.
        scores = (
            2
            * sizes.tokens
            * keys_seen(sizes.seq_len, None)
            * sizes.own_heads(part.heads)
            * (part.head_dim + part.value_dim)
        )
        products = matmul_cost(self.weights.values(), sizes)
        forward = Work(
            attention=scores, traffic=4 * hidden + 2 * (q + v), kernels=11, transient=hidden + v + sizes.mask
        )
        backward = Work(
            attention=2 * scores,
            traffic=4 * hidden + 3 * (q + v),
            kernels=22,
            transient=hidden + summed + 2 * (q + v) + sizes.mask,
        )
        saved = 2 * hidden + latents + 2 * (q + v) + sizes.tokens * part.heads * FP32
        result, again = v + sizes.tokens * part.heads * FP32, products.forward + replace(forward, attention=0)
        cost = StageCost(
            products.forward + forward,
            products.backward + backward,
            saved,
            attention_output=result,
            from_attention_output=again,
        )
        return with_trading(cost, sizes, part.heads, part.heads, part.head_dim, part.value_dim)

    def flops(self, context: float) -> float:
        part = self.part
        return super().flops(context) + causal_flops(part.heads * (part.head_dim + part.value_dim), context, None)

    def attention_backend(self, device: torch.device, dtype: torch.dtype, packing: Packing) -> str:
        return choose_backend(device, dtype, self.part.head_dim, None, packing, self.part.value_dim)
