"""DeepSeek Sparse Attention (DSA; DeepSeek-V3.2, 2025): MLA in which an indexer chooses each query's keys.

The longest document decides, before capture, how attention runs:

    up to top k             as plain MLA, without the indexer
    up to a few times that  as MLA with a mask, since dense tiles are still the fastest
    beyond                  on gathered latents, with the up-projection absorbed, in time that follows the chosen keys

Context parallelism takes no mask, since each rank would have to hold the choices of all ranks' queries.

The choice passes down the flow, for layers without an indexer of their own (IndexCache; arXiv 2603.12201).
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from headrace.base.cost import StageCost, Work, sequential
from headrace.kernels.attention.backend import Packing
from headrace.kernels.attention.rope import norm_rope
from headrace.kernels.cache.entries import write_entries
from headrace.kernels.cache.indexer import cached_indexer_topk, indexer_bytes
from headrace.model.core.absorbed import AbsorbedProjection
from headrace.model.core.attention_costs import causal_flops
from headrace.model.core.batch import Batch
from headrace.model.core.cache import CacheShape
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.linear import linear
from headrace.model.core.part import Site, require
from headrace.model.core.sparse_ops import attend_gathered, choose_keys
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, training_flops
from headrace.model.core.weight import Weight, bias, matrix, norm_weight
from headrace.model.parts.indexer import Indexer, sparse_attention_cost
from headrace.model.parts.mla import CHOSEN, Attended, MlaInputs, MlaStage, MultiLatentAttention

_KEY_NORM_EPS = 1e-6
_MAX_HEAD_DIM = 256
_MASKED_UP_TO = 6  # times top k. It is an estimate from the kernels' FLOPs and traffic on an H100.


@dataclass(frozen=True, kw_only=True)
class SparseLatentAttention(MultiLatentAttention):
    indexer: Indexer
    indexer_interleaved: bool  # Its RoPE pairs neighbours, and turns the start of a head.
    reuses_choice: bool = False  # It has no indexer, and takes the choice of the last layer that has.

    def __post_init__(self) -> None:
        super().__post_init__()
        widest = max(self.head_dim, self.value_dim, self.indexer.head_dim)
        require({f"Heads must be at most {_MAX_HEAD_DIM} wide": widest <= _MAX_HEAD_DIM})

    @property
    def reads(self) -> tuple[str, ...]:
        return ("hidden", CHOSEN) if self.reuses_choice else ("hidden",)

    @property
    def writes(self) -> tuple[str, ...]:
        return ("hidden", CHOSEN)

    def stages(self, site: Site) -> list[Stage]:
        return [SparseMlaStage(self, site)]


def _declare_indexer(part: SparseLatentAttention, site: Site) -> list[Weight]:
    assert part.q_lora_rank is not None
    heads, head_dim, _ = part.indexer
    key_norm = norm_weight("index_key_norm", site.layer, head_dim)
    weights = [
        matrix("index_query", site.layer, heads * head_dim, part.q_lora_rank),
        matrix("index_key", site.layer, head_dim, site.hidden_size),
        key_norm,
        bias(key_norm),
        matrix("index_heads", site.layer, heads, site.hidden_size, chain=None),
    ]
    return [replace(weight, frozen=True) for weight in weights]  # It only chooses, and top-k has no gradient.


class SparseMlaStage(MlaStage):
    part: SparseLatentAttention

    def __init__(self, part: SparseLatentAttention, site: Site) -> None:
        super().__init__(part, site)
        self.kind = "sparse attention" if part.reuses_choice else "indexed attention"
        if not part.reuses_choice:
            self.weights |= {weight.role: weight for weight in _declare_indexer(part, site)}

    def _indexes(self, length: int) -> bool:
        """True if this layer runs its indexer on documents of this length."""
        return not self.part.reuses_choice and length > self.part.indexer.top_k

    def _gathers(self, length: int, cp_size: int) -> bool:
        """True if documents of up to this length have their chosen keys gathered."""
        return length > self.part.indexer.top_k * (_MASKED_UP_TO if cp_size == 1 else 1)

    def _gathers_in(self, batch: Batch) -> bool:
        return self._gathers(batch.packing.longest, batch.cp.size if batch.cp else 1)

    def cache_shapes(self, max_length: int) -> list[CacheShape]:
        keys = CacheShape("index keys", self.layer, (1, self.part.indexer.head_dim))
        return super().cache_shapes(max_length) + [keys] * self._indexes(max_length)

    def decode_transient(self, sizes: Sizes, max_length: int) -> int:
        heads, head_dim, top_k = self.part.indexer
        indexing = indexer_bytes(sizes.tokens, heads, head_dim, max_length, top_k) * self._indexes(max_length)
        return max(super().decode_transient(sizes, max_length), indexing) + 2 * sizes.tokens * top_k * FP32

    def _run_indexer(self, weights: Weights, inputs: MlaInputs, batch: Batch) -> Tensor | None:
        """The chosen keys, or None where only the cache needs the indexer. Constant factors change no ranking."""
        part = self.part
        _, head_dim, top_k = part.indexer
        assert inputs.query is not None

        def project(role: str, x: Tensor) -> Tensor:
            return linear(self.weights[role], weights, x, inputs.lora_saved)

        def rotated(x: Tensor) -> Tensor:
            return norm_rope(
                x.view(len(x), -1, head_dim), None, *inputs.angles, part.eps, None, part.indexer_interleaved
            )

        key_norm = weights["index_key_norm"], weights["index_key_norm_bias"]
        keys = rotated(layer_norm(project("index_key", inputs.x), (head_dim,), *key_norm, _KEY_NORM_EPS))
        if cache := batch.cache:
            write_entries(keys, cache[self.layer, "index keys"], cache.places)
        if not self._indexes(batch.packing.longest):
            return None
        q = rotated(project("index_query", inputs.query.normed))
        head_weights = project("index_heads", inputs.x)
        if cache and cache.decodes:
            return cached_indexer_topk(q, head_weights, cache[self.layer, "index keys"], cache.places, top_k)
        return choose_keys(q, head_weights, keys[:, 0], batch, top_k)

    def _choose(self, weights: Weights, inputs: MlaInputs, flow: Flow, batch: Batch, tape: Tape) -> Flow:
        if tape.kept.chosen is None and self._indexes(batch.cache.max_length if batch.cache else batch.packing.longest):
            tape.kept.chosen = self._run_indexer(weights, inputs, batch)
        return flow if tape.kept.chosen is None else {**flow, CHOSEN: tape.kept.chosen}

    def _attend(
        self, weights: Weights, inputs: MlaInputs, q: Tensor, chosen: Tensor | None, batch: Batch, tape: Tape
    ) -> Attended:
        if not self._gathers_in(batch):
            return super()._attend(weights, inputs, q, chosen, batch, tape)
        assert chosen is not None
        part = self.part
        up = AbsorbedProjection(self.weights["kv_up"], weights, q.dtype)
        entries = self._entries(inputs)
        result = tape.kept.result or attend_gathered(
            self._absorb(up, q, inputs), entries, chosen, slice(0, part.kv_lora_rank), batch, part.scale
        )
        return Attended(self._expand(up, result[0]), (q, entries), result)

    def _attend_backward(
        self, weights: Weights, gradients: Gradients, dout: Tensor, inputs: MlaInputs, attended: Attended
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not self._gathers_in(inputs.lora_saved.batch):
            return super()._attend_backward(weights, gradients, dout, inputs, attended)
        rank = self.part.kv_lora_rank
        nope_dim = self.part.nope_dim
        q, entries = attended.operands
        latents, attend_backward = attended.result
        up = AbsorbedProjection(self.weights["kv_up"], weights, q.dtype)
        dlatents = torch.empty_like(latents)
        up.to_latents("values", dout, dlatents)
        dabsorbed, dentries = attend_backward(dlatents, self._absorb(up, q, inputs), entries)
        del dlatents

        up.add_gradients(gradients, keys=(q[..., :nope_dim], dabsorbed[..., :rank]), values=(dout, latents))
        cos, sin = inputs.angles
        dq = torch.empty_like(q)
        up.to_heads("keys", dabsorbed[..., :rank], dq[..., :nope_dim])
        dq[..., nope_dim:] = self._rotated(dabsorbed[..., rank:], (cos, -sin))
        return dq, dentries[:, 0, :rank].contiguous(), self._rotated(dentries[..., rank:], (cos, -sin))[:, 0]

    def _gathered_cost(self, sizes: Sizes) -> StageCost:
        part = self.part
        hidden = sizes.hidden
        width = part.kv_lora_rank + part.rope.rotary_dim
        q, v, absorbed, latents = (
            sizes.of(part.heads * size) for size in (part.head_dim, part.value_dim, width, part.kv_lora_rank)
        )
        forward, backward = sparse_attention_cost(
            sizes, part.heads, width, part.kv_lora_rank, width, part.indexer.top_k
        )
        matmuls = matmul_cost(self._attention_weights, sizes)
        around = matmuls.forward + Work(traffic=4 * hidden + latents + v, kernels=14, transient=hidden)
        forward += Work(traffic=q + 2 * absorbed + latents, transient=absorbed - v) + sizes.all_gather_cost(width)
        backward += sizes.all_gather_cost(width) + sizes.all_gather_cost(width)
        backward += Work(
            dense=2 * sizes.tokens * part.heads * part.nope_dim * part.kv_lora_rank,  # The queries absorb it again.
            traffic=4 * hidden + 3 * (q + v) + 7 * absorbed + 4 * latents,
            kernels=30,
            transient=hidden + v + latents + 2 * absorbed,
        )
        result = latents + sizes.tokens * part.heads * FP32
        saved = 2 * hidden + sizes.of(3 * width + 2 * (part.q_lora_rank or 0)) + q + v + result
        return StageCost(
            around + forward, matmuls.backward + backward, saved, attention_output=result, from_attention_output=around
        )

    def cost(self, sizes: Sizes) -> StageCost:
        indexer = self.part.indexer
        cost = self._gathered_cost(sizes) if self._gathers(sizes.seq_len, sizes.cp_size) else super().cost(sizes)
        if not self._indexes(sizes.seq_len):
            return cost
        projections = (self.weights[role] for role in ("index_query", "index_key", "index_heads"))
        indexing = matmul_cost(projections, sizes).forward + indexer.cost(sizes)
        chosen = indexer.chosen_bytes(sizes)
        forward = sequential([indexing + sizes.all_gather_cost(indexer.head_dim), cost.forward])
        return replace(cost, forward=forward, recompute=cost.forward, saved=cost.saved + chosen, always_saved=chosen)

    def flops(self, context: float) -> float:
        """The model FLOPs count only the chosen keys, and nothing of the indexer."""
        part = self.part
        matrices = sum(training_flops(weight) for weight in self._attention_weights if weight.kind == "matrix")
        return matrices + causal_flops(part.heads * (part.head_dim + part.value_dim), context, part.indexer.top_k)

    def attention_backend(self, device: torch.device, dtype: torch.dtype, packing: Packing, cp_size: int) -> str:
        if self._gathers(packing.longest, cp_size):
            adapter = self.weights["kv_up"].adapter
            return "gathered (no dropout on kv_b_proj)" if adapter and adapter.dropout else "gathered"
        plain = packing.one_per_row and packing.longest <= self.part.indexer.top_k
        return super().attention_backend(device, dtype, replace(packing, one_per_row=plain), cp_size)
