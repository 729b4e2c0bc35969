"""DeepSeek-V4's attention: multi-query attention over a sliding window and a compressed KV cache.

Beside its window, a query sees these compressed entries of its document, by the layer's kind:

    sliding attention       none
    compressed attention    all, each of which stands for many tokens (HCA)
    sparse attention        the indexer's top-k, each of which stands for a few tokens (CSA)

It has no residual connection of its own. Its kernels are matmuls over chunks, so they cost as dense GEMMs do.

The sampler caches the window in the slot, and the entries in pages. The slot also holds the compressors' latest inputs,
from which each decode step pools an entry. Only the token that ends a block writes that.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.attention.backend import Packing
from headrace.kernels.attention.indexer import indexer_topk
from headrace.kernels.attention.kv_compressor import TokenBlocks, compress_kv, find_blocks, pool_blocks
from headrace.kernels.attention.mqa import QUERY_CHUNK, Mask, MultiQueryAttention
from headrace.kernels.attention.rope import RopeInplace
from headrace.kernels.basic.norm import RMSNorm
from headrace.kernels.cache.entries import latest_entries, write_entries
from headrace.kernels.cache.indexer import cached_indexer_topk, indexer_bytes
from headrace.kernels.cache.paged_attention import attend_splits, merge_splits, splits_bytes
from headrace.model.core.attention_costs import causal_flops
from headrace.model.core.autograd_stage import AutogradStage, Call
from headrace.model.core.cache import CacheAccess, CacheShape, windowed
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.part import Part, Site
from headrace.model.core.rope import Rope
from headrace.model.core.stage import Stage
from headrace.model.core.weight import Weight, matrix, norm_weight
from headrace.model.parts.indexer import Indexer

_Angles = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(Part):
    heads: int
    head_dim: int
    q_lora_rank: int
    out_groups: int
    out_rank: int  # of each group
    window: int
    eps: float
    rope: Rope
    hc_mult: int  # residual streams, which stay in memory meanwhile
    compress_ratio: int = 0  # tokens for each compressed KV entry; 0 without compression
    indexer: Indexer | None = None

    section = "attention"
    branch_multiple = None  # Its windows and compressed blocks are runs of neighbours in the sequence.

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    def stages(self, site: Site) -> list[Stage]:
        return [CompressedAttentionStage(self, site)]


class CompressedAttentionStage(AutogradStage):
    cp_support = "needs all"

    def __init__(self, part: CompressedAttention, site: Site) -> None:
        self.part = part
        variant = "sparse" if part.indexer else "compressed" if part.compress_ratio else "sliding"
        self.kind = f"{variant} attention"
        self.layer = layer = site.layer
        hidden = site.hidden_size
        heads = part.heads * part.head_dim
        low_rank = part.out_groups * part.out_rank
        super().__init__(
            norm_weight("attention_norm", layer, hidden),
            matrix("query_down", layer, part.q_lora_rank, hidden, adaptable=True),
            norm_weight("query_norm", layer, part.q_lora_rank),
            matrix("query_up", layer, heads, part.q_lora_rank, adaptable=True),
            matrix("key_value", layer, part.head_dim, hidden, adaptable=True),
            norm_weight("key_value_norm", layer, part.head_dim),
            *(self._compressor_weights("pool", site, part.head_dim) if part.compress_ratio else ()),
            Weight("sinks", layer, (part.heads,), "vector", "zeros"),
            matrix("out_groups", layer, low_rank, heads // part.out_groups, groups=part.out_groups),
            matrix("out", layer, hidden, low_rank, adaptable=True),
            *(self._indexer_weights(site, part.indexer) if part.indexer else ()),
        )

    def _compressor_weights(self, role: str, site: Site, size: int) -> list[Weight]:
        width = 2 * size if self.part.indexer else size  # There, an entry also covers the block before its own.
        return [
            matrix(role, site.layer, (width, width), site.hidden_size),
            Weight(f"{role}_positions", site.layer, (self.part.compress_ratio, width), "vector", "zeros"),
            norm_weight(f"{role}_norm", site.layer, size),
        ]

    def _indexer_weights(self, site: Site, indexer: Indexer) -> list[Weight]:
        weights = [
            *self._compressor_weights("index_pool", site, indexer.head_dim),
            matrix("index_query", site.layer, indexer.heads * indexer.head_dim, self.part.q_lora_rank),
            matrix("index_heads", site.layer, indexer.heads, site.hidden_size, chain=None),
        ]
        return [replace(weight, frozen=True) for weight in weights]  # It only selects, and top-k has no gradient.

    def _compress(self, call: Call, role: str, x: Tensor, blocks: TokenBlocks, angles: _Angles) -> Tensor:
        """The KV compressor, with its norm and RoPE. An entry has the position of its first token."""
        projected = call.project(role, x)
        compressed = compress_kv(projected, call.vector(f"{role}_positions"), blocks, overlap=bool(self.part.indexer))
        normed = call.norm(f"{role}_norm", compressed, self.part.eps)
        entries = RopeInplace.apply(normed, *(each.index_select(0, blocks.members[:, 0]) for each in angles))
        if cache := call.batch.cache:
            write_entries(projected, cache[self.layer, f"{role} inputs"], cache.places)
            write_entries(entries, cache[self.layer, role], cache.places.at(blocks.ends))
        return entries

    def _index_query(self, call: Call, q_latent: Tensor, angles: _Angles) -> Tensor:
        assert self.part.indexer is not None
        q = call.project("index_query", q_latent).unflatten(1, (self.part.indexer.heads, -1))
        return RopeInplace.apply(q, *angles)

    @torch.no_grad()
    def _select_topk(self, call: Call, x: Tensor, q_latent: Tensor, blocks: TokenBlocks, angles: _Angles) -> Tensor:
        """The indexer's top-k entries for each query. Constant factors change no ranking, and are left out."""
        indexer = self.part.indexer
        assert indexer is not None
        q = self._index_query(call, q_latent, angles)
        keys = self._compress(call, "index_pool", x, blocks, angles)
        head_weights = call.project("index_heads", x)
        rate = self.part.compress_ratio
        return indexer_topk(q, head_weights, keys, call.batch.forest, indexer.top_k, rate, blocks.ends)

    def _needs_topk(self, length: float) -> bool:
        """True if documents of this length have more entries than a query may see."""
        return self.part.indexer is not None and length // self.part.compress_ratio > self.part.indexer.top_k

    def _query(self, call: Call, q_latent: Tensor, angles: _Angles) -> Tensor:
        part = self.part
        ones = q_latent.new_ones(part.head_dim, dtype=torch.float32)
        q = RMSNorm.apply(call.project("query_up", q_latent).view(-1, part.head_dim), ones, part.eps)
        return RopeInplace.apply(q.view(len(q_latent), part.heads, -1), *angles)

    def _attend(self, call: Call, x: Tensor, q_latent: Tensor, kv: Tensor, angles: _Angles) -> Tensor:
        part = self.part
        batch = call.batch
        mask = Mask(batch.positions, part.window)
        compressed_kv = kv.new_empty(0, part.head_dim)
        if part.compress_ratio:
            blocks = find_blocks(batch.positions.flatten(), part.compress_ratio)
            mask = replace(mask, rate=part.compress_ratio, ends=blocks.ends)
            compressed_kv = self._compress(call, "pool", x, blocks, angles)
            longest = batch.cache.max_length if batch.cache else batch.packing.longest
            if call.tape.kept is None and self._needs_topk(longest):
                call.tape.kept = self._select_topk(call, x, q_latent, blocks, angles)
        q = self._query(call, q_latent, angles)
        sinks = call.vector("sinks")
        return MultiQueryAttention.apply(q, kv, compressed_kv, sinks, mask, call.tape.kept, part.head_dim**-0.5)

    def cache_shapes(self, max_length: int) -> list[CacheShape]:
        part = self.part
        rate = part.compress_ratio
        shapes = [windowed("window", self.layer, (1, part.head_dim), part.window, max_length)]
        if not rate:
            return shapes
        shapes.append(CacheShape("angles", self.layer, (part.rope.rotary_dim,), latest=rate, fp32=True))
        pooled = 2 * rate if part.indexer else rate  # tokens for an entry
        for role in ("pool", "index_pool") if self._needs_topk(max_length) else ("pool",):
            shapes.append(CacheShape(f"{role} inputs", self.layer, self.weights[role].shape[:1], latest=pooled))
            shapes.append(CacheShape(role, self.layer, (1, self.weights[f"{role}_norm"].size), rate=rate))
        return shapes

    def decode_transient(self, sizes: Sizes, max_length: int) -> int:
        part = self.part
        window = splits_bytes(sizes.tokens, part.heads, part.head_dim, part.window)
        if not part.compress_ratio:
            return window
        entries = max_length // part.compress_ratio
        joined = 2 * (window + splits_bytes(sizes.tokens, part.heads, part.head_dim, entries))
        pooled = 2 * part.compress_ratio if part.indexer else part.compress_ratio
        pooling = sizes.tokens * pooled * self.weights["pool"].shape[0] * (sizes.element + 3 * FP32)
        if part.indexer and self._needs_topk(max_length):
            indexer = part.indexer
            pooling += indexer_bytes(sizes.tokens, indexer.heads, indexer.head_dim, entries, indexer.top_k)
        return max(joined, window + pooling)

    def _compress_latest(self, call: Call, cache: CacheAccess, role: str, x: Tensor, angles: _Angles) -> None:
        """`_compress` in a decode step, as if each token ended a block. `angles` are those of that block's start."""
        rate = self.part.compress_ratio
        inputs = cache[self.layer, f"{role} inputs"]
        write_entries(call.project(role, x), inputs, cache.places)
        blocks = latest_entries(inputs, cache.places).unflatten(1, (-1, rate))  # With overlap, two for each token.
        is_first = (cache.places.positions < rate)[:, None].expand(blocks.shape[:2]).flatten()
        pooled = pool_blocks(blocks.flatten(0, 1), call.vector(f"{role}_positions"), is_first, bool(self.part.indexer))
        normed = call.norm(f"{role}_norm", pooled.unflatten(0, (len(x), -1))[:, -1].contiguous(), self.part.eps)
        write_entries(RopeInplace.apply(normed, *angles), cache[self.layer, role], cache.places)

    def _decode(self, call: Call, cache: CacheAccess, x: Tensor, q_latent: Tensor, angles: _Angles) -> Tensor:
        part = self.part
        places = cache.places
        scale = part.head_dim**-0.5
        q = self._query(call, q_latent, angles)
        splits = attend_splits(q, cache[self.layer, "window"], part.head_dim, places, scale)
        if part.compress_ratio:
            cos, sin = latest_entries(cache[self.layer, "angles"], places)[:, 0].chunk(2, 1)
            block_angles = cos.contiguous(), sin.contiguous()
            self._compress_latest(call, cache, "pool", x, block_angles)
            selected = None
            if part.indexer and self._needs_topk(cache.max_length):
                self._compress_latest(call, cache, "index_pool", x, block_angles)
                operands = self._index_query(call, q_latent, angles), call.project("index_heads", x)
                selected = cached_indexer_topk(*operands, cache[self.layer, "index_pool"], places, part.indexer.top_k)
            splits = splits.joined(attend_splits(q, cache[self.layer, "pool"], part.head_dim, places, scale, selected))
        return merge_splits(splits, call.vector("sinks"), q.dtype)

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        part = self.part
        eps = part.eps
        batch = call.batch
        assert not batch.forest.forks, "Compressed attention takes a token's neighbours for its ancestors."
        angles = part.rope.angles(call.flow)
        cos, sin = angles
        x = call.norm("attention_norm", inputs[0], eps)
        q_latent = call.norm("query_norm", call.project("query_down", x), eps)
        kv = RopeInplace.apply(call.norm("key_value_norm", call.project("key_value", x), eps), cos, sin)
        if cache := batch.cache:
            write_entries(kv, cache[self.layer, "window"], cache.places)
            if part.compress_ratio:
                write_entries(torch.cat(angles, 1), cache[self.layer, "angles"], cache.places)
        if cache and cache.decodes:
            out = self._decode(call, cache, x, q_latent, angles)
        else:
            out = self._attend(call, x, q_latent, kv, angles)
        # The values are the keys, and so are rotated too. Rotating back leaves only their distance from the query.
        out = RopeInplace.apply(out, cos, sin, -1)
        return call.project("out", call.project("out_groups", out.flatten(1)))

    def cost(self, sizes: Sizes) -> StageCost:
        part = self.part
        hidden = sizes.hidden
        residual = sizes.hidden * self.part.hc_mult
        queries = min(QUERY_CHUNK, sizes.seq_len)
        max_compressed = sizes.seq_len // part.compress_ratio if part.compress_ratio else 0
        scores = sizes.tokens * part.heads * (queries + part.window + max_compressed / 2)
        matmul_flops = 2 * scores * part.head_dim
        chunks = sizes.sequences * -(-sizes.seq_len // queries)
        chunk = queries * part.heads * (queries + part.window + max_compressed) * FP32
        q = sizes.of(part.heads * part.head_dim)
        compressed = sizes.of(self.weights["pool_positions"].shape[1]) if part.compress_ratio else 0
        indexer = part.indexer if self._needs_topk(sizes.seq_len) else None
        topk_bytes = indexer.chosen_bytes(sizes, part.compress_ratio) if indexer else 0
        matmuls = matmul_cost(self.weights.values(), sizes)
        forward = Work(
            dense=2 * matmul_flops,
            traffic=4 * hidden + 5 * q + 3 * FP32 * scores,
            kernels=60 + 4 * chunks,
            transient=residual + 3 * chunk // 2,
        )
        backward = Work(
            dense=5 * matmul_flops,
            traffic=6 * hidden + 9 * q + 7 * FP32 * scores,
            kernels=120 + 9 * chunks,
            transient=2 * residual + q + 3 * chunk,
        )
        # The heads before their norm, after RoPE and after attention, which a frozen `out_groups` does not need.
        heads = (2 if self.weights["out_groups"].frozen else 3) * q
        low_rank = sizes.of(2 * part.q_lora_rank + part.out_groups * part.out_rank)
        saved = 2 * hidden + heads + low_rank + 8 * compressed + topk_bytes
        return StageCost(matmuls.forward + forward, matmuls.backward + backward, saved, always_saved=topk_bytes)

    def flops(self, context: float) -> float:
        part = self.part
        width = 2 * self.part.heads * self.part.head_dim
        total = super().flops(context) + causal_flops(width, context, part.window)
        if part.compress_ratio:
            total += causal_flops(width, context / part.compress_ratio, part.indexer and part.indexer.top_k)
        return total

    def attention_backend(self, device: torch.device, dtype: torch.dtype, packing: Packing, cp_size: int) -> str:
        return "chunked"
