"""Multi-head latent attention (MLA; DeepSeek-V2, 2024).

k and v, and in most models q, are projected down to a low-rank latent, normed, and projected up. RoPE rotates the end
of each head. For k that part bypasses the latent, and all heads share it.

The sampler caches only the latent and that shared part. In decoding, the query absorbs the keys' up-projection, and the
values' follows attention, so that all heads attend to the latent itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.base.matrices import Band
from headrace.kernels.attention.backend import Packing, choose_backend
from headrace.kernels.attention.mla import mla_qkv, mla_qkv_backward
from headrace.kernels.attention.rope import norm_rope
from headrace.kernels.basic.gemm import matmul
from headrace.kernels.basic.norm import rms_norm
from headrace.kernels.cache.entries import write_entries
from headrace.kernels.cache.paged_attention import attend_splits, merge_splits, splits_bytes
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.cache import CacheAccess, CacheShape
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.linear import linear, linear_backward
from headrace.model.core.lora import LoraSaved
from headrace.model.core.part import Part, Site, require
from headrace.model.core.rope import Rope
from headrace.model.core.sequence_ops import attend
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights
from headrace.model.core.stored import dequantized
from headrace.model.core.weight import Weight, bias, matrix, norm_weight
from headrace.model.parts.attention import causal_flops, mean_keys_per_query, with_context_parallel
from headrace.model.parts.norm import norm_backward

_LATENT_EPS = 1e-6  # transformers does not hand the config's epsilon to these two norms.


class QueryScaling(NamedTuple):
    """Llama 4's attention temperature, which multiplies a query by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int

    def apply(self, q: Tensor, batch: Batch) -> None:
        """Scales q [T, heads, D], or its gradient, in place."""
        periods = batch.positions.reshape(-1, 1, 1) // self.period
        q.mul_(1 + self.beta * periods.float().log1p())


@dataclass(frozen=True, kw_only=True)
class MultiLatentAttention(Part):
    heads: int
    head_dim: int  # of q and k
    value_dim: int
    q_lora_rank: int | None  # None projects the queries directly.
    kv_lora_rank: int
    scale: float
    eps: float
    rope: Rope
    interleaved: bool  # RoPE pairs neighbours, not halves.
    biases: bool  # on the projections from and to the residual stream
    query_scaling: QueryScaling | None = None

    section = "attention"

    def __post_init__(self) -> None:
        require({"Sizes must be positive": self.heads > 0, "The size of a head must be even": self.head_dim % 2 == 0})

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    def stages(self, site: Site) -> list[Stage]:
        return [MlaStage(self, site)]


class _Latent(NamedTuple):
    raw: Tensor
    normed: Tensor


class _Saved(NamedTuple):
    hidden: Tensor
    x: Tensor
    query: _Latent | None
    compressed_kv: _Latent
    angles: tuple[Tensor, Tensor]
    operands: tuple[Tensor, Tensor, Tensor]
    out: Tensor
    attend_backward: Callable[..., Any]
    lora_saved: LoraSaved


class MlaStage(Stage):
    kind = "latent attention"
    cp_support = "exchanges"

    def __init__(self, part: MultiLatentAttention, site: Site) -> None:
        self.part = part
        self.layer = layer = site.layer
        hidden = site.hidden_size
        rotary_dim = part.rope.rotary_dim

        def projection(role: str, outputs: int | Band, inputs: int, biased: bool = False) -> list[Weight]:
            band = outputs if isinstance(outputs, Band) else Band((outputs,))
            weight = matrix(role, layer, band.outputs, inputs, bands=(band,), adaptable=True)
            return [weight, bias(weight)] if biased else [weight]

        weights = [norm_weight("attention_norm", layer, hidden)]
        if part.q_lora_rank is None:
            weights += projection("q", part.heads * part.head_dim, hidden)
        else:
            weights += projection("q_down", part.q_lora_rank, hidden, part.biases)
            weights += [norm_weight("q_latent_norm", layer, part.q_lora_rank)]
            weights += projection("q_up", part.heads * part.head_dim, part.q_lora_rank)
        weights += projection("kv_down", Band((part.kv_lora_rank, rotary_dim)), hidden, part.biases)
        weights += [norm_weight("kv_latent_norm", layer, part.kv_lora_rank)]
        keys_and_values = Band((part.head_dim - rotary_dim, part.value_dim), part.heads)
        weights += projection("kv_up", keys_and_values, part.kv_lora_rank)
        weights += projection("out", hidden, part.heads * part.value_dim, part.biases)
        super().__init__(*weights)

    def cache_shapes(self, max_length: int) -> list[CacheShape]:
        return [CacheShape("latents", self.layer, (1, self.part.kv_lora_rank + self.part.rope.rotary_dim))]

    def decode_transient(self, sizes: Sizes, max_length: int) -> int:
        part = self.part
        absorbed = sizes.of(part.heads * (part.kv_lora_rank + part.rope.rotary_dim))
        dequantized_up = self.weights["kv_up"].size * sizes.element
        return splits_bytes(sizes.tokens, part.heads, part.kv_lora_rank, max_length) + 4 * absorbed + dequantized_up

    def _rotated(self, x: Tensor, angles: tuple[Tensor, Tensor]) -> Tensor:
        return norm_rope(x, None, *angles, self.part.eps, None, self.part.interleaved)

    def _attend_absorbed(
        self, weights: Weights, q: Tensor, angles: tuple[Tensor, Tensor], cache: CacheAccess
    ) -> Tensor:
        """A decode step's attention [T, heads, Dv]. The adapter is absorbed as its two factors, and is never merged."""
        part = self.part
        kv_up = self.weights["kv_up"]
        adapter = kv_up.adapter
        sizes = [part.head_dim - part.rope.rotary_dim, part.value_dim]

        def by_head(rows: Tensor) -> Sequence[Tensor]:
            return rows.unflatten(0, (part.heads, -1)).split(sizes, 1)

        key_up, value_up = by_head(dequantized(kv_up, weights, q.dtype))
        q_nope = q[..., : sizes[0]].transpose(0, 1)
        absorbed = matmul(q_nope, key_up)
        if adapter:
            lora_a = weights[adapter.a.role]
            key_b, value_b = by_head(weights[adapter.b.role])
            absorbed.add_(matmul(matmul(q_nope, key_b), lora_a), alpha=adapter.scale)
        query = torch.cat([absorbed.transpose(0, 1), self._rotated(q[..., sizes[0] :], angles)], 2)
        splits = attend_splits(query, cache[self.layer, "latents"], part.kv_lora_rank, cache.places, part.scale)
        latent = merge_splits(splits, None, q.dtype)
        out = matmul(latent.transpose(0, 1), value_up.mT)
        if adapter:
            out.add_(matmul(matmul(latent, lora_a.T).transpose(0, 1), value_b.mT), alpha=adapter.scale)
        return out.transpose(0, 1)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        part = self.part
        hidden = flow["hidden"]
        angles = part.rope.angles(flow)
        lora_saved = LoraSaved(batch)

        def project(role: str, x: Tensor) -> Tensor:
            return linear(self.weights[role], weights, x, lora_saved)

        def latent(role: str, raw: Tensor) -> _Latent:
            return _Latent(raw, rms_norm(raw, weights[role], _LATENT_EPS))

        x = rms_norm(hidden, weights["attention_norm"], part.eps)
        query = None if part.q_lora_rank is None else latent("q_latent_norm", project("q_down", x))
        q = project("q", x) if query is None else project("q_up", query.normed)
        q = q.unflatten(1, (part.heads, -1))
        if part.query_scaling:
            part.query_scaling.apply(q, batch)
        down = project("kv_down", x)
        compressed_kv = latent("kv_latent_norm", down[:, : part.kv_lora_rank].contiguous())
        if cache := batch.cache:
            k_rope = self._rotated(down[:, None, part.kv_lora_rank :], angles)
            entries = torch.cat([compressed_kv.normed[:, None], k_rope], 2)
            write_entries(entries, cache[self.layer, "latents"], cache.places)
            if cache.decodes:
                out = self._attend_absorbed(weights, q, angles, cache).flatten(1)
                return {**flow, "hidden": linear(self.weights["out"], weights, out, lora_saved, onto=hidden)}
        kv = project("kv_up", compressed_kv.normed).unflatten(1, (part.heads, -1))
        k, v = mla_qkv(q, kv, down[:, part.kv_lora_rank :], *angles, part.interleaved)
        del down, kv

        out, attend_backward = tape.kept or attend(q, k, v, batch, part.scale, None)
        if tape.keeps_result:
            tape.kept = out, attend_backward
        tape.saved = _Saved(hidden, x, query, compressed_kv, angles, (q, k, v), out, attend_backward, lora_saved)
        return {**flow, "hidden": linear(self.weights["out"], weights, out.flatten(1), lora_saved, onto=hidden)}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        part = self.part
        dhidden = dflow["hidden"]
        saved: _Saved = tape.saved

        def project_backward(role: str, dy: Tensor, x: Tensor, dx: Tensor | None = None) -> Tensor:
            return linear_backward(self.weights[role], weights, gradients, dy, x, saved.lora_saved, dx)

        def latent_backward(up: str, norm: str, dy: Tensor, latent: _Latent) -> Tensor:
            dnormed = project_backward(up, dy.flatten(1), latent.normed)
            return norm_backward(norm, weights, gradients, dnormed, latent.raw, _LATENT_EPS)

        dattn = project_backward("out", dhidden, saved.out.flatten(1)).view_as(saved.out)
        dq, dk, dv = (gradient.contiguous() for gradient in saved.attend_backward(dattn, *saved.operands, False)[:3])
        dkv, dk_rope = mla_qkv_backward(dq, dk, dv, *saved.angles, part.interleaved)
        del dattn, dk, dv
        if part.query_scaling:
            part.query_scaling.apply(dq, batch)

        if saved.query is None:
            dx = project_backward("q", dq.flatten(1), saved.x)
        else:
            dx = project_backward("q_down", latent_backward("q_up", "q_latent_norm", dq, saved.query), saved.x)
        dlatent = latent_backward("kv_up", "kv_latent_norm", dkv, saved.compressed_kv)
        dx = project_backward("kv_down", torch.cat([dlatent, dk_rope], dim=1), saved.x, dx)
        dhidden = norm_backward("attention_norm", weights, gradients, dx, saved.hidden, part.eps, dhidden)
        return {**dflow, "hidden": dhidden}

    def cost(self, sizes: Sizes) -> StageCost:
        part = self.part
        hidden = sizes.hidden
        q = sizes.of(part.heads * part.head_dim)
        v = sizes.of(part.heads * part.value_dim)
        latents = 2 * sizes.of(part.kv_lora_rank + (part.q_lora_rank or 0))
        dq_accumulator = sizes.tokens * part.heads * part.head_dim * FP32  # The kernel sums the gradient of q there.
        keys = mean_keys_per_query(sizes.seq_len, None)
        scores = 2 * sizes.tokens * keys * sizes.local_heads(part.heads) * (part.head_dim + part.value_dim)
        matmuls = matmul_cost(self.weights.values(), sizes)
        forward = Work(
            attention=scores, traffic=4 * hidden + 2 * (q + v), kernels=11, transient=hidden + v + sizes.mask
        )
        backward = Work(
            attention=2 * scores,
            traffic=4 * hidden + 3 * (q + v),
            kernels=22,
            transient=hidden + dq_accumulator + 2 * (q + v) + sizes.mask,
        )
        saved = 2 * hidden + latents + 2 * (q + v) + sizes.tokens * part.heads * FP32
        result = v + sizes.tokens * part.heads * FP32
        recompute = matmuls.forward + replace(forward, attention=0)
        cost = StageCost(
            matmuls.forward + forward,
            matmuls.backward + backward,
            saved,
            attention_output=result,
            from_attention_output=recompute,
        )
        return with_context_parallel(cost, sizes, part.heads, part.heads, part.head_dim, part.value_dim)

    def flops(self, context: float) -> float:
        part = self.part
        return super().flops(context) + causal_flops(part.heads * (part.head_dim + part.value_dim), context, None)

    def attention_backend(self, device: torch.device, dtype: torch.dtype, packing: Packing) -> str:
        return choose_backend(device, dtype, self.part.head_dim, None, packing, self.part.value_dim)
