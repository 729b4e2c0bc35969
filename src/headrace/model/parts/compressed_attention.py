"""DeepSeek-V4's attention. Each query sees a window of tokens and, by the layer's kind, pooled entries of its document:

sliding attention       none
compressed attention    all, each of which stands for many tokens
sparse attention        those that the indexer ranks highest, each of which stands for a few tokens

It has no residual of its own. Its kernels are plain products over chunks, so they cost as dense GEMMs do.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.attention.backend import Packing
from headrace.kernels.attention.kv_compressor import TokenBlocks, compress_kv, find_blocks
from headrace.kernels.attention.mqa import QUERY_CHUNK, Mask, MultiQueryAttention, TopkIndices, indexer_topk
from headrace.kernels.attention.rope import RopeInplace
from headrace.kernels.basic.norm import RMSNorm
from headrace.model.core.autograd_stage import AutogradStage, Call
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.part import Part, Site
from headrace.model.core.rope import Rope
from headrace.model.core.stage import Stage
from headrace.model.core.weight import Section, Weight, matrix, norm_weight
from headrace.model.parts.attention import causal_flops

_Angles = tuple[Tensor, Tensor]


class Indexer(NamedTuple):
    heads: int
    head_dim: int
    top_k: int


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(Part):
    heads: int
    head_dim: int
    query_rank: int
    out_groups: int
    out_rank: int  # of each group
    window: int
    eps: float
    rope: Rope
    hc_mult: int  # of the residual, which waits meanwhile
    rate: int = 0  # tokens for each entry, if it pools
    indexer: Indexer | None = None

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
        return [CompressedAttentionStage(self, site)]


class CompressedAttentionStage(AutogradStage):
    cp_support = "needs all"

    def __init__(self, part: CompressedAttention, site: Site) -> None:
        self.part = part
        self.kind = f"{'sparse' if part.indexer else 'compressed' if part.rate else 'sliding'} attention"
        layer, hidden = site.layer, site.hidden_size
        heads, narrow = part.heads * part.head_dim, part.out_groups * part.out_rank
        super().__init__(
            norm_weight("attention_norm", layer, hidden),
            matrix("query_down", layer, part.query_rank, hidden, adaptable=True),
            norm_weight("query_norm", layer, part.query_rank),
            matrix("query_up", layer, heads, part.query_rank, adaptable=True),
            matrix("key_value", layer, part.head_dim, hidden, adaptable=True),
            norm_weight("key_value_norm", layer, part.head_dim),
            *(self._pool_weights("pool", site, part.head_dim) if part.rate else ()),
            Weight("sinks", layer, (part.heads,), "vector", "zeros"),
            matrix("out_groups", layer, narrow, heads // part.out_groups, groups=part.out_groups),
            matrix("out", layer, hidden, narrow, adaptable=True),
            *(self._indexer_weights(site, part.indexer) if part.indexer else ()),
        )

    def _pool_weights(self, role: str, site: Site, size: int) -> list[Weight]:
        width = 2 * size if self.part.indexer else size  # There, an entry also pools the span before its own.
        return [
            matrix(role, site.layer, (width, width), site.hidden_size),
            Weight(f"{role}_positions", site.layer, (self.part.rate, width), "vector", "zeros"),
            norm_weight(f"{role}_norm", site.layer, size),
        ]

    def _indexer_weights(self, site: Site, indexer: Indexer) -> list[Weight]:
        weights = [
            *self._pool_weights("index_pool", site, indexer.head_dim),
            matrix("index_query", site.layer, indexer.heads * indexer.head_dim, self.part.query_rank),
            matrix("index_heads", site.layer, indexer.heads, site.hidden_size, chain=None),
        ]
        return [replace(weight, frozen=True) for weight in weights]  # It only chooses, and a choice has no gradient.

    def _entries(self, call: Call, role: str, x: Tensor, spans: TokenBlocks, turns: _Angles) -> Tensor:
        """An entry has the position of its first token."""
        pooled = compress_kv(
            call.project(role, x), call.vector(f"{role}_positions"), spans, overlap=bool(self.part.indexer)
        )
        normed = call.norm(f"{role}_norm", pooled, self.part.eps)
        return RopeInplace.apply(normed, *(each.index_select(0, spans.members[:, 0]) for each in turns))

    @torch.no_grad()
    def _choose(
        self, call: Call, x: Tensor, low: Tensor, spans: TokenBlocks, turns: _Angles, reach: Mask
    ) -> TopkIndices:
        """The scores' constant factors are left out, since they change no ranking."""
        indexer = self.part.indexer
        assert indexer is not None
        q = RopeInplace.apply(call.project("index_query", low).unflatten(1, (-1, indexer.head_dim)), *turns)
        keys = self._entries(call, "index_pool", x, spans, turns)
        return indexer_topk(q, call.project("index_heads", x), keys, reach, indexer.top_k)

    def _ranks(self, length: float) -> bool:
        """Whether documents so long have more entries than a query may see."""
        return self.part.indexer is not None and length // self.part.rate > self.part.indexer.top_k

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        part, eps, batch = self.part, self.part.eps, call.batch
        cos, sin = turns = part.rope.angles(call.flow)
        x = call.norm("attention_norm", inputs[0], eps)
        low = call.norm("query_norm", call.project("query_down", x), eps)
        tokens = RopeInplace.apply(call.norm("key_value_norm", call.project("key_value", x), eps), cos, sin)
        reach, entries = Mask(batch.positions, part.window), tokens.new_empty(0, part.head_dim)
        if part.rate:
            spans = find_blocks(batch.positions.flatten(), part.rate)
            reach = replace(reach, rate=part.rate, ends=spans.ends)
            entries = self._entries(call, "pool", x, spans, turns)
            if call.tape.kept is None and self._ranks(batch.packing.longest):
                call.tape.kept = self._choose(call, x, low, spans, turns, reach)

        ones = x.new_ones(part.head_dim, dtype=torch.float32)
        q = RMSNorm.apply(call.project("query_up", low).view(-1, part.head_dim), ones, eps)
        q = RopeInplace.apply(q.view(len(x), part.heads, -1), cos, sin)
        sinks = call.vector("sinks")
        mixed = MultiQueryAttention.apply(q, tokens, entries, sinks, reach, call.tape.kept, part.head_dim**-0.5)
        # The values are the keys, and so are turned too. Turning back leaves only their distance from the query.
        mixed = RopeInplace.apply(mixed, cos, sin, -1)
        return call.project("out", call.project("out_groups", mixed.flatten(1)))

    def cost(self, sizes: Sizes) -> StageCost:
        part, hidden, streams = self.part, sizes.hidden, sizes.hidden * self.part.hc_mult
        queries, most_entries = min(QUERY_CHUNK, sizes.seq_len), sizes.seq_len // part.rate if part.rate else 0
        scores = sizes.tokens * part.heads * (queries + part.window + most_entries / 2)
        product, chunks = 2 * scores * part.head_dim, sizes.sequences * -(-sizes.seq_len // queries)
        chunk = queries * part.heads * (queries + part.window + most_entries) * FP32
        q = sizes.of(part.heads * part.head_dim)
        pooled = sizes.of(self.weights["pool_positions"].shape[1]) if part.rate else 0
        chosen = 2 * sizes.tokens * part.indexer.top_k if part.indexer and self._ranks(sizes.seq_len) else 0
        products = matmul_cost(self.weights.values(), sizes)
        forward = Work(
            dense=2 * product,
            traffic=4 * hidden + 5 * q + 3 * FP32 * scores,
            kernels=60 + 4 * chunks,
            transient=streams + 3 * chunk // 2,
        )
        backward = Work(
            dense=5 * product,
            traffic=6 * hidden + 9 * q + 7 * FP32 * scores,
            kernels=120 + 9 * chunks,
            transient=2 * streams + q + 3 * chunk,
        )
        # The heads before their norm, after RoPE and after attention, which a frozen `out_groups` does not need.
        heads = (2 if self.weights["out_groups"].frozen else 3) * q
        narrow = sizes.of(2 * part.query_rank + part.out_groups * part.out_rank)
        saved = 2 * hidden + heads + narrow + 8 * pooled + chosen
        return StageCost(products.forward + forward, products.backward + backward, saved, always_saved=chosen)

    def flops(self, context: float) -> float:
        part, width = self.part, 2 * self.part.heads * self.part.head_dim
        total = super().flops(context) + causal_flops(width, context, part.window)
        if part.rate:
            total += causal_flops(width, context / part.rate, part.indexer and part.indexer.top_k)
        return total

    def attention_backend(self, device: torch.device, dtype: torch.dtype, packing: Packing) -> str:
        return "chunked"
