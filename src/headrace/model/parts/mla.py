"""Multi-head latent attention (MLA; DeepSeek-V2, 2024).

k and v, and in most models q, are projected down to a low-rank latent, normed, and projected up. RoPE rotates the end
of each head. For k that part bypasses the latent, and all heads share it.

The sampler caches only the latent and that shared part. In decoding, the query absorbs the keys' up-projection, and the
values' follows attention, so that all heads attend to the latent itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.base.matrices import Band
from headrace.kernels.attention.backend import Packing, choose_backend
from headrace.kernels.attention.mla import mla_qkv, mla_qkv_backward
from headrace.kernels.attention.rope import norm_rope
from headrace.kernels.basic.norm import rms_norm
from headrace.kernels.cache.entries import write_entries
from headrace.kernels.cache.paged_attention import attend_splits, merge_splits, splits_bytes
from headrace.model.core.absorbed import AbsorbedProjection
from headrace.model.core.attention_costs import causal_flops, mean_keys_per_query, with_context_parallel
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.cache import CacheAccess, CacheShape
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.linear import linear, linear_backward
from headrace.model.core.lora import LoraSaved
from headrace.model.core.part import Part, Site, require
from headrace.model.core.rope import Rope
from headrace.model.core.sequence_ops import attend
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights
from headrace.model.core.weight import Weight, bias, matrix, norm_weight
from headrace.model.parts.norm import norm_backward

CHOSEN = "chosen keys"  # The flow's entry for an indexer's choice. Without it, a query sees all its keys.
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
    def nope_dim(self) -> int:
        """The start of a head of q or k, which RoPE leaves alone."""
        return self.head_dim - self.rope.rotary_dim

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    def stages(self, site: Site) -> list[Stage]:
        return [MlaStage(self, site)]


class _Latent(NamedTuple):
    raw: Tensor
    normed: Tensor


class MlaInputs(NamedTuple):
    """The narrow activations from which attention's operands are made."""

    x: Tensor  # the normed hidden state
    query: _Latent | None
    compressed_kv: _Latent
    k_rope: Tensor  # before RoPE
    angles: tuple[Tensor, Tensor]
    lora_saved: LoraSaved


_Result = tuple[Tensor, Callable[..., Any]]  # of an attention kernel, with its backward


class Attended(NamedTuple):
    out: Tensor  # [T, heads, Dv]
    operands: tuple[Tensor, ...]
    result: _Result


@dataclass
class _Kept:
    """What recompute takes from forward."""

    chosen: Tensor | None = None
    result: _Result | None = None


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
        keys_and_values = Band((part.nope_dim, part.value_dim), part.heads)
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

    def _entries(self, inputs: MlaInputs) -> Tensor:
        """The key and value [T, 1, C + P] that all heads share, once the up-projection is absorbed."""
        k_rope = self._rotated(inputs.k_rope[:, None], inputs.angles)
        return torch.cat([inputs.compressed_kv.normed[:, None], k_rope], 2)

    def _absorb(self, up: AbsorbedProjection, q: Tensor, inputs: MlaInputs) -> Tensor:
        """The queries of those entries, from q before RoPE."""
        part = self.part
        absorbed = q.new_empty(len(q), part.heads, part.kv_lora_rank + part.rope.rotary_dim)
        up.to_latents("keys", q[..., : part.nope_dim], absorbed[..., : part.kv_lora_rank])
        absorbed[..., part.kv_lora_rank :] = self._rotated(q[..., part.nope_dim :], inputs.angles)
        return absorbed

    def _expand(self, up: AbsorbedProjection, latents: Tensor) -> Tensor:
        """Attention's output, from its result over those entries."""
        out = latents.new_empty(len(latents), self.part.heads, self.part.value_dim)
        up.to_heads("values", latents, out)
        return out

    def _decode(
        self, weights: Weights, inputs: MlaInputs, q: Tensor, chosen: Tensor | None, cache: CacheAccess
    ) -> Tensor:
        part = self.part
        up = AbsorbedProjection(self.weights["kv_up"], weights, q.dtype)
        entries = cache[self.layer, "latents"]
        splits = attend_splits(
            self._absorb(up, q, inputs), entries, part.kv_lora_rank, cache.places, part.scale, chosen
        )
        return self._expand(up, merge_splits(splits, None, q.dtype))

    def _choose(self, weights: Weights, inputs: MlaInputs, flow: Flow, batch: Batch, tape: Tape) -> Flow:
        """The flow, to which a layer with an indexer adds its `CHOSEN` keys."""
        return flow

    def _attend(
        self, weights: Weights, inputs: MlaInputs, q: Tensor, chosen: Tensor | None, batch: Batch, tape: Tape
    ) -> Attended:
        part = self.part
        kv = linear(self.weights["kv_up"], weights, inputs.compressed_kv.normed, inputs.lora_saved)
        k, v = mla_qkv(q, kv.unflatten(1, (part.heads, -1)), inputs.k_rope, *inputs.angles, part.interleaved)
        del kv
        result = tape.kept.result or attend(q, k, v, batch, part.scale, None, None, chosen)
        return Attended(result[0], (q, k, v), result)

    def _attend_backward(
        self, weights: Weights, gradients: Gradients, dout: Tensor, inputs: MlaInputs, attended: Attended
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of q, of the normed latent and of `k_rope`."""
        _, attend_backward = attended.result
        dq, dk, dv = (gradient.contiguous() for gradient in attend_backward(dout, *attended.operands, False)[:3])
        dkv, dk_rope = mla_qkv_backward(dq, dk, dv, *inputs.angles, self.part.interleaved)
        del dk, dv
        normed = inputs.compressed_kv.normed
        dnormed = linear_backward(self.weights["kv_up"], weights, gradients, dkv.flatten(1), normed, inputs.lora_saved)
        return dq, dnormed, dk_rope

    def _project(self, weights: Weights, flow: Flow, batch: Batch) -> tuple[MlaInputs, Tensor]:
        """The inputs, and q [T, heads, D] before RoPE."""
        part = self.part
        lora_saved = LoraSaved(batch)

        def project(role: str, x: Tensor) -> Tensor:
            return linear(self.weights[role], weights, x, lora_saved)

        def latent(role: str, raw: Tensor) -> _Latent:
            return _Latent(raw, rms_norm(raw, weights[role], _LATENT_EPS))

        x = rms_norm(flow["hidden"], weights["attention_norm"], part.eps)
        query = None if part.q_lora_rank is None else latent("q_latent_norm", project("q_down", x))
        q = project("q", x) if query is None else project("q_up", query.normed)
        q = q.unflatten(1, (part.heads, -1))
        if part.query_scaling:
            part.query_scaling.apply(q, batch)
        raw, k_rope = project("kv_down", x).split([part.kv_lora_rank, part.rope.rotary_dim], 1)
        compressed_kv = latent("kv_latent_norm", raw.contiguous())
        return MlaInputs(x, query, compressed_kv, k_rope.contiguous(), part.rope.angles(flow), lora_saved), q

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        hidden = flow["hidden"]
        inputs, q = self._project(weights, flow, batch)
        tape.kept = tape.kept or _Kept()
        flow = self._choose(weights, inputs, flow, batch, tape)
        if cache := batch.cache:
            write_entries(self._entries(inputs), cache[self.layer, "latents"], cache.places)
        if cache and cache.decodes:
            out = self._decode(weights, inputs, q, flow.get(CHOSEN), cache)
        else:
            attended = self._attend(weights, inputs, q, flow.get(CHOSEN), batch, tape)
            if tape.keeps_result:
                tape.kept.result = attended.result
            tape.saved = hidden, inputs, attended
            out = attended.out
        return {**flow, "hidden": linear(self.weights["out"], weights, out.flatten(1), inputs.lora_saved, onto=hidden)}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        part = self.part
        dhidden = dflow["hidden"]
        hidden, inputs, attended = tape.saved

        def project_backward(role: str, dy: Tensor, x: Tensor, dx: Tensor | None = None) -> Tensor:
            return linear_backward(self.weights[role], weights, gradients, dy, x, inputs.lora_saved, dx)

        def latent_backward(role: str, dnormed: Tensor, latent: _Latent) -> Tensor:
            return norm_backward(role, weights, gradients, dnormed, latent.raw, _LATENT_EPS)

        dout = project_backward("out", dhidden, attended.out.flatten(1)).view_as(attended.out)
        dq, dnormed_kv, dk_rope = self._attend_backward(weights, gradients, dout, inputs, attended)
        del dout
        if part.query_scaling:
            part.query_scaling.apply(dq, batch)

        if inputs.query is None:
            dx = project_backward("q", dq.flatten(1), inputs.x)
        else:
            dnormed = project_backward("q_up", dq.flatten(1), inputs.query.normed)
            dx = project_backward("q_down", latent_backward("q_latent_norm", dnormed, inputs.query), inputs.x)
        dlatent = latent_backward("kv_latent_norm", dnormed_kv, inputs.compressed_kv)
        dx = project_backward("kv_down", torch.cat([dlatent, dk_rope], dim=1), inputs.x, dx)
        dhidden = norm_backward("attention_norm", weights, gradients, dx, hidden, part.eps, dhidden)
        return {**dflow, "hidden": dhidden}

    @property
    def _attention_weights(self) -> list[Weight]:
        """The weights without those of an indexer."""
        return [weight for role, weight in self.weights.items() if not role.startswith("index_")]

    def cost(self, sizes: Sizes) -> StageCost:
        part = self.part
        hidden = sizes.hidden
        q = sizes.of(part.heads * part.head_dim)
        v = sizes.of(part.heads * part.value_dim)
        latents = sizes.of(2 * (part.kv_lora_rank + (part.q_lora_rank or 0)) + part.rope.rotary_dim)
        dq_accumulator = sizes.tokens * part.heads * part.head_dim * FP32  # The kernel sums the gradient of q there.
        keys = mean_keys_per_query(sizes.seq_len, None)
        scores = 2 * sizes.tokens * keys * sizes.local_heads(part.heads) * (part.head_dim + part.value_dim)
        matmuls = matmul_cost(self._attention_weights, sizes)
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

    def attention_backend(self, device: torch.device, dtype: torch.dtype, packing: Packing, cp_size: int) -> str:
        part = self.part
        return choose_backend(device, dtype, part.head_dim, None, packing, part.value_dim, -(-part.heads // cp_size))
