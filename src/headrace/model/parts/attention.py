"""Grouped-query attention: norm, one projection for q, k and v, RoPE, packed attention, and the output projection.

Backward computes the norm and RoPE again. That takes a hundredth of a step, and spares a fifth of a layer's memory.
Trained FP8 projections save their inputs, which take half the bytes.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.base.matrices import Band
from headrace.kernels.attention.backend import Packing, attend_with_rope, choose_backend
from headrace.kernels.attention.rope import QueryRope, norm_rope, norm_rope_backward
from headrace.kernels.attention.varlen_attention import Backward
from headrace.kernels.basic.gating import sigmoid_gate, sigmoid_gate_backward, softplus_gate, softplus_gate_backward
from headrace.kernels.basic.norm import rms_norm
from headrace.kernels.cache.decode_rope import rope_and_write
from headrace.kernels.cache.paged_attention import attend_splits, merge_splits, splits_bytes
from headrace.kernels.quant.fp8 import Operand
from headrace.model.core.attention_costs import causal_flops, mean_keys_per_query, with_context_parallel
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.cache import CacheAccess, CacheShape, windowed
from headrace.model.core.cached_ops import attend_cached
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.linear import linear, linear_backward, output_linear
from headrace.model.core.lora import LoraSaved
from headrace.model.core.part import Part, Site, require
from headrace.model.core.quant import saved_fp8
from headrace.model.core.rope import Rope
from headrace.model.core.sequence_ops import attend, fuses_rope
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, continuing
from headrace.model.core.weight import Weight, bias, matrix, norm_weight
from headrace.model.parts.norm import mixer_input, mixer_input_backward, norm_backward


@dataclass(frozen=True, kw_only=True)
class Attention(Part):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    eps: float
    rope: Rope | None
    interleaved: bool = False  # RoPE pairs neighbours, not halves.
    value_dim: int | None = None  # the size of a head of v, where it is not `head_dim`
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    clip: float | None = None  # of q, k and v
    sinks: bool = False  # Each head has a learnt logit that takes part in the softmax, and has no value.
    residual_scale: float = 1.0
    gated: bool = False  # The projection gives each head of q a gate, whose sigmoid multiplies that head's result.
    own_gate: Literal["sigmoid", "softplus", "softplus per head"] | None = None  # Instead, gates are stacked after v.
    value_norm: bool = False  # of each head, without a weight
    keys_are_values: bool = False  # before their norms
    post_norm: bool = False  # of the output projection, before it joins the residual stream
    bare: bool = False  # It has no norm before it and no residual connection, since other parts stand for those.

    section = "attention"

    def __post_init__(self) -> None:
        require({"Sizes must be positive": min(self.heads, self.kv_heads, self.head_dim, self.v_dim) > 0})
        require(
            {
                "`num_key_value_heads` must divide `num_attention_heads`": self.heads % self.kv_heads == 0,
                "The size of a head must be even": self.head_dim % 2 == 0,
                "A sliding layer needs a positive `sliding_window`": self.window is None or self.window > 0,
            }
        )

    @property
    def v_dim(self) -> int:
        return self.head_dim if self.value_dim is None else self.value_dim

    @property
    def gate(self) -> str | None:
        """The function of the gates on the heads' results, wherever those are projected."""
        return "sigmoid" if self.gated else self.own_gate

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,) if self.rope else ()

    def stages(self, site: Site) -> list[Stage]:
        return [AttentionStage(self, site)]


_Result = tuple[Tensor, Callable[..., Any]]  # with its `Backward`, or where RoPE is fused its `RopeBackward`


class _Saved(NamedTuple):
    hidden: Tensor
    qkv: Tensor
    angles: tuple[Tensor, Tensor]
    results: list[_Result]  # for each group of heads
    lora_saved: LoraSaved
    unnormed: Tensor | None  # the input of the post-norm
    x_fp8: Operand | None  # the inputs of the two projections
    gated_fp8: Operand | None


class _Heads(NamedTuple):
    """Views [T, heads, D] of the projection."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor  # Where there is none, this is q again.

    def groups(self, count: int) -> list["_Heads"]:
        """Splits the heads into groups. Each has whole KV heads, and the queries that see them."""
        return [_Heads(*group) for group in zip(*(x.chunk(count, 1) for x in self), strict=True)]


def _joined(results: list[_Result]) -> Tensor:
    return torch.cat([out for out, _ in results], 1) if len(results) > 1 else results[0][0]


class AttentionStage(Stage):
    kind = "attention"
    cp_support: Literal["exchanges", "needs all"] = "exchanges"
    groups = 1  # of heads, which take turns in the kernel
    sees_all_keys = True  # A subclass that limits them decodes through its own `attend_cached`.

    def __init__(self, part: Attention, site: Site) -> None:
        self.part = part
        self.layer = layer = site.layer
        q = part.heads * part.head_dim
        k = part.kv_heads * part.head_dim
        result = part.heads * part.v_dim
        self.widths = {"q": 2 * q if part.gated else q, "k": k}
        if not part.keys_are_values:
            self.widths["v"] = part.kv_heads * part.v_dim
        if part.own_gate:
            self.widths["g"] = part.heads if part.own_gate == "softplus per head" else result
        self.projection = "".join(self.widths)
        widths = tuple(self.widths.values())
        bands = (Band((part.head_dim,) * 2, part.heads), Band(widths[1:])) if part.gated else ()
        qkv = matrix(self.projection, layer, widths, site.hidden_size, bands=bands, adaptable=True)
        out = matrix("out", layer, site.hidden_size, result, adaptable=True)
        weights = [qkv, out] if part.bare else [norm_weight("attention_norm", layer, site.hidden_size), qkv, out]
        if part.qkv_bias:
            weights.append(bias(qkv))
        if part.out_bias:
            weights.append(bias(out))
        if part.qk_norm:
            q_size, k_size = (part.head_dim,) * 2 if part.qk_norm == "each head" else (q, k)
            weights += [norm_weight("q_norm", layer, q_size), norm_weight("k_norm", layer, k_size)]
        if part.sinks:
            weights.append(Weight("sinks", layer, (part.heads,), "vector"))
        if part.post_norm:
            weights.append(norm_weight("attention_post_norm", layer, site.hidden_size))
        super().__init__(*weights)

    def sliced(self, count: int) -> Stage:
        """A stage that attends to one group of heads at a time. A query needs all earlier tokens, but no other head."""
        stage = copy(self)
        keys = 1 if self.part.qk_norm == "all heads" else self.part.kv_heads
        stage.groups = max(groups for groups in range(1, count + 1) if keys % groups == 0)
        return stage

    def _split(self, qkv: Tensor) -> _Heads:
        part = self.part
        pieces = dict(zip(self.widths, qkv.split(list(self.widths.values()), dim=1), strict=True))
        queries = pieces["q"].unflatten(1, (part.heads, -1, part.head_dim))
        k, v = (x.unflatten(1, (part.kv_heads, -1)) for x in (pieces["k"], pieces.get("v", pieces["k"])))
        gate = pieces["g"].unflatten(1, (part.heads, -1)) if part.own_gate else queries[:, :, -1]
        return _Heads(q=queries[:, :, 0], k=k, v=v, gate=gate)

    def _value_norm(self, v: Tensor) -> tuple[Tensor, Tensor, Tensor, float, None]:
        """The arguments that make `norm_rope` a plain norm."""
        return v.new_ones(self.part.v_dim), *_no_angles(v), self.part.eps, None

    def _operands(
        self, weights: Weights, heads: _Heads, angles: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, as attention takes them."""
        part = self.part
        q = norm_rope(heads.q, weights.get("q_norm"), *angles, part.eps, part.clip, part.interleaved)
        return q, *self._keys_and_values(weights, heads, angles)

    def _keys_and_values(self, weights: Weights, heads: _Heads, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        eps = self.part.eps
        clip = self.part.clip
        _, k, v, _ = heads
        k = norm_rope(k, weights.get("k_norm"), *angles, eps, clip, self.part.interleaved)
        if self.part.value_norm:
            v = norm_rope(v, *self._value_norm(v))
        elif self.groups > 1 or v.stride(0) % 8:  # A view could outgrow 32-bit offsets, or be misaligned for cuDNN.
            v = v.contiguous()
        return k, v if clip is None else v.clamp(-clip, clip)

    def _fused_rope(
        self, weights: Weights, heads: _Heads, angles: tuple[Tensor, Tensor], batch: Batch
    ) -> QueryRope | None:
        """The norm and RoPE of q, if the attention kernels apply them."""
        part = self.part
        rotates_halves = 2 * angles[0].shape[1] == part.head_dim and not part.interleaved
        is_plain = rotates_halves and part.qk_norm != "all heads" and part.clip is None and self.sees_all_keys
        if is_plain and fuses_rope(heads.q, heads.v, batch, part.window):
            return QueryRope(weights.get("q_norm"), *angles, float(part.eps))
        return None

    def _gated(self, out: Tensor, qkv: Tensor) -> Tensor:
        if self.part.gate:
            apply_gate = sigmoid_gate if self.part.gate == "sigmoid" else softplus_gate
            out = apply_gate(out, self._split(qkv).gate)
        return out.flatten(1)

    def attend_heads(
        self, operands: tuple[Tensor, Tensor, Tensor], sinks: Tensor | None, flow: Flow, batch: Batch
    ) -> tuple[Tensor, Backward]:
        """Attention in one group of heads. A subclass may limit it to keys that the flow names."""
        return attend(*operands, batch, self.part.scale, self.part.window, sinks)

    def attend_cached(
        self, operands: tuple[Tensor, Tensor, Tensor], sinks: Tensor | None, flow: Flow, batch: Batch
    ) -> Tensor:
        return attend_cached(*operands, batch, self.part.scale, self.part.window, sinks, self.layer)

    def _decode(self, weights: Weights, heads: _Heads, angles: tuple[Tensor, Tensor], cache: CacheAccess) -> Tensor:
        """`_operands` and `attend_cached` in three launches fewer, for a decode step that leaves v as it is."""
        part = self.part
        cached = cache[self.layer, "keys"], cache[self.layer, "values"], cache.places
        operands = heads.q, heads.k, heads.v, weights.get("q_norm"), weights.get("k_norm")
        cos, sin = angles
        q = rope_and_write(*operands, cos, sin, part.eps, part.interleaved, *cached)
        return merge_splits(attend_splits(q, *cached, part.scale), weights.get("sinks"), q.dtype)

    def _attend(
        self, weights: Weights, qkv: Tensor, angles: tuple[Tensor, Tensor], flow: Flow, batch: Batch
    ) -> list[_Result]:
        part = self.part
        sinks = weights["sinks"].to(torch.float32, copy=True).chunk(self.groups) if part.sinks else [None] * self.groups

        def attend_group(heads: _Heads, sinks: Tensor | None) -> _Result:
            if rope := self._fused_rope(weights, heads, angles, batch):
                k, v = self._keys_and_values(weights, heads, angles)
                return attend_with_rope(heads.q, k, v, rope, batch.forest, part.scale, part.window, sinks)
            return self.attend_heads(self._operands(weights, heads, angles), sinks, flow, batch)

        return [attend_group(*group) for group in zip(self._split(qkv).groups(self.groups), sinks, strict=True)]

    def cache_shapes(self, max_length: int) -> list[CacheShape]:
        part = self.part
        sizes = {"keys": part.head_dim, "values": part.v_dim}
        return [windowed(role, self.layer, (part.kv_heads, x), part.window, max_length) for role, x in sizes.items()]

    def decode_transient(self, sizes: Sizes, max_length: int) -> int:
        return splits_bytes(sizes.tokens, self.part.heads, self.part.head_dim, max_length)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        part = self.part
        hidden = flow["hidden"]
        angles = part.rope.angles(flow) if part.rope else _no_angles(hidden)
        lora_saved = LoraSaved(batch)
        projection = self.weights[self.projection]
        x = mixer_input(projection, weights, hidden, part.eps)
        x_fp8 = saved_fp8(projection, x, tape)
        qkv = linear(projection, weights, x_fp8 or x, lora_saved)
        del x
        results: list[_Result] = []
        if batch.cache and batch.cache.decodes and self.sees_all_keys and part.clip is None and not part.value_norm:
            gated = self._gated(self._decode(weights, self._split(qkv), angles, batch.cache), qkv)
        elif batch.cache:
            operands = self._operands(weights, self._split(qkv), angles)
            gated = self._gated(self.attend_cached(operands, weights.get("sinks"), flow, batch), qkv)
            del operands
        else:
            results = tape.kept or self._attend(weights, qkv, angles, flow, batch)
            gated = self._gated(_joined(results), qkv)
        if tape.keeps_result:
            tape.kept = results
        out = self.weights["out"]
        gated_fp8 = saved_fp8(out, gated, tape)
        unnormed = None
        if part.post_norm:
            unnormed = output_linear(tape, out, weights, gated_fp8 or gated, lora_saved)
            branch = rms_norm(unnormed, weights["attention_post_norm"], part.eps)
            result = torch.add(hidden, branch, alpha=part.residual_scale, out=branch)
        else:
            onto = None if part.bare else hidden
            result = output_linear(tape, out, weights, gated_fp8 or gated, lora_saved, onto, part.residual_scale)
        tape.saved = _Saved(hidden, qkv, angles, results, lora_saved, unnormed, x_fp8, gated_fp8)
        return {**flow, "hidden": result}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        part = self.part
        dhidden = dflow["hidden"]
        projection = self.weights[self.projection]
        saved: _Saved = tape.saved
        dqkv = self._heads_backward(weights, gradients, saved, dhidden, batch)
        x = saved.x_fp8
        if x is None and projection.needs_input:
            x = mixer_input(projection, weights, saved.hidden, part.eps)
        dx = linear_backward(projection, weights, gradients, dqkv, x, saved.lora_saved)
        del dqkv, x
        dhidden = mixer_input_backward(weights, gradients, dx, saved.hidden, part.eps, dhidden)
        return {**dflow, "hidden": dhidden}

    def _out_backward(self, weights: Weights, gradients: Gradients, saved: _Saved, dhidden: Tensor) -> Tensor:
        part = self.part
        dout = dhidden if part.residual_scale == 1 else dhidden * part.residual_scale
        if saved.unnormed is not None:
            dout = norm_backward("attention_post_norm", weights, gradients, dout, saved.unnormed, part.eps)
        gated = saved.gated_fp8 or self._gated(_joined(saved.results), saved.qkv)
        dgated = linear_backward(self.weights["out"], weights, gradients, dout, gated, saved.lora_saved)
        return dgated.unflatten(1, (part.heads, -1))

    def _heads_backward(
        self, weights: Weights, gradients: Gradients, saved: _Saved, dhidden: Tensor, batch: Batch
    ) -> Tensor:
        """Returns the gradient of the QKV projection's output. It is allocated only once a kernel writes it."""
        dattn = self._out_backward(weights, gradients, saved, dhidden)
        dqkv = cache(lambda: torch.empty_like(saved.qkv))
        inputs = self._split(saved.qkv)
        for_sinks = "sinks" in gradients
        dsinks = []
        if self.part.gate:
            gate_backward = sigmoid_gate_backward if self.part.gate == "sigmoid" else softplus_gate_backward
            dattn = gate_backward(dattn, _joined(saved.results), inputs.gate, self._split(dqkv()).gate)
        dgroups = list(dattn.chunk(self.groups, 1))
        del dattn
        for number, heads in enumerate(inputs.groups(self.groups)):
            _, attend_backward = saved.results[number]
            group_gradients = continuing(gradients) if number else gradients
            if rope := self._fused_rope(weights, heads, saved.angles, batch):
                operands = heads.q, *self._keys_and_values(weights, heads, saved.angles)
                rest = rope, self._split(dqkv()).groups(self.groups)[number].q, "q_norm" in gradients
                dnorm, dk, dv, dsink = attend_backward(dgroups.pop(0).contiguous(), *operands, *rest, for_sinks)
                dq = None
                if dnorm is not None:
                    group_gradients["q_norm"].add(dnorm)
            else:
                operands = self._operands(weights, heads, saved.angles)
                dq, dk, dv, dsink = attend_backward(dgroups.pop(0).contiguous(), *operands, for_sinks)
            del operands
            if dsink is not None:
                dsinks.append(dsink)
            dheads = self._split(dqkv()).groups(self.groups)[number]
            self._operands_backward(weights, group_gradients, saved, [dq, dk, dv], heads, dheads)
            del dq, dk, dv
        if dsinks:
            gradients["sinks"].add(torch.cat(dsinks))
        return dqkv()

    def _operands_backward(
        self,
        weights: Weights,
        gradients: Gradients,
        saved: _Saved,
        doperands: list[Any],
        inputs: _Heads,
        dinputs: _Heads,
    ) -> None:
        """Writes `dinputs`. The gradient of q is None if attention has already written it there."""
        eps = self.part.eps
        clip = self.part.clip
        dv = doperands[2]
        for role, drotated, x, dx in zip(("q_norm", "k_norm"), doperands, inputs, dinputs, strict=False):
            if drotated is None:
                continue
            dnorm = norm_rope_backward(
                drotated, x, weights.get(role), *saved.angles, eps, clip, dx, role in gradients, self.part.interleaved
            )
            if dnorm is not None:
                gradients[role].add(dnorm)
        if self.part.value_norm:
            dnormed = dv
            dv = dv.new_empty(dv.shape)
            norm_rope_backward(dnormed, inputs.v, *self._value_norm(dv), dv, False)
        if clip is not None:
            dv = dv.masked_fill(inputs.v.abs() > clip, 0)
        if self.part.keys_are_values:
            dinputs.v.add_(dv)
        else:
            dinputs.v.copy_(dv)

    def cost(self, sizes: Sizes) -> StageCost:
        part = self.part
        hidden = sizes.hidden
        q = sizes.of(part.heads * part.head_dim)
        k = sizes.of(part.kv_heads * part.head_dim)
        v = sizes.of(part.kv_heads * part.v_dim)
        out = sizes.of(part.heads * part.v_dim)
        qkv = sizes.of(sum(self.widths.values()))
        gated = part.gate is not None
        operands = q + k + k * part.value_norm
        # cuDNN sums the gradient of q in fp32, and under GQA holds those of k and v for each query head.
        workspace = sizes.tokens * part.heads * part.head_dim * FP32 + (q + out) * (part.kv_heads < part.heads)
        keys = mean_keys_per_query(sizes.seq_len, part.window)
        scores = 2 * sizes.tokens * keys * sizes.local_heads(part.heads) * (part.head_dim + part.v_dim)
        masked = sizes.mask and sizes.mask + q + out  # With a mask, k and v are repeated for each head.
        extras = 3 * out * gated + 2 * k * part.value_norm + 4 * hidden * part.post_norm  # traffic
        matmuls = matmul_cost(self.weights.values(), sizes)
        grouped = self.groups > 1  # The groups' results are then joined in a copy.
        forward = Work(
            attention=scores,
            traffic=4 * hidden + 2 * (q + k) + extras,
            kernels=7,
            transient=max(hidden + out * grouped, (operands + masked) // self.groups),
        )
        of_group = out * grouped + operands + (q + k + v) + masked + workspace * (part.head_dim <= 192)
        in_kernel = hidden + out + qkv * (gated or grouped) + of_group // self.groups
        fp8_inputs = sum(sizes.tokens * x.shape[1] for x in self.weights.values() if x.saves_fp8_input)
        backward = Work(
            attention=2 * scores,
            traffic=6 * hidden + 5 * (q + k) + 2 * k + 2 * extras - 3 * fp8_inputs,
            kernels=20,
            transient=max(in_kernel, 3 * hidden + qkv),
        )
        result = out + sizes.tokens * part.heads * FP32
        saved = hidden * (1 + part.post_norm) + qkv + result + fp8_inputs
        recompute = matmuls.forward + Work(traffic=4 * hidden + extras, kernels=3, transient=hidden + out * grouped)
        cost = StageCost(
            matmuls.forward + forward,
            matmuls.backward + backward,
            saved,
            attention_output=result,
            from_attention_output=recompute,
            output=hidden,
            output_work=matmul_cost([self.weights["out"]], sizes).forward,
        )
        return with_context_parallel(cost, sizes, part.heads, part.kv_heads, part.head_dim, part.v_dim)

    def flops(self, context: float) -> float:
        part = self.part
        return super().flops(context) + causal_flops(part.heads * (part.head_dim + part.v_dim), context, part.window)

    def attention_backend(self, device: torch.device, dtype: torch.dtype, packing: Packing, cp_size: int) -> str:
        part = self.part
        heads = -(-part.heads // (self.groups * cp_size))
        return choose_backend(device, dtype, part.head_dim, part.window, packing, part.v_dim, heads)


def _no_angles(x: Tensor) -> tuple[Tensor, Tensor]:
    empty = x.new_empty(len(x), 0, dtype=torch.float32)
    return empty, empty
