"""Grouped-query attention over the keys that a `GroupIndexer` has chosen.

Few heads share a KV head, so gathering a query's keys is bound by memory. Up to long documents, it is faster to run
flash attention over all keys, and to mask those that were not chosen.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.attention.backend import Packing
from headrace.kernels.attention.chosen_attention import Band, chosen_attention, most_pairs
from headrace.kernels.attention.sparse_attention import sparse_attention
from headrace.kernels.attention.varlen_attention import AttentionGradients, Backward, Choice
from headrace.kernels.cache.entries import write_entries
from headrace.kernels.cache.paged_attention import attend_splits, merge_splits
from headrace.model.core.attention_costs import causal_flops
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import FP32, Sizes
from headrace.model.core.part import Site
from headrace.model.core.sequence_ops import attend
from headrace.model.core.stage import Flow, Stage, StageBase, Tape, Weights, without
from headrace.model.parts.attention import Attention, AttentionStage
from headrace.model.parts.group_indexer import CHOSEN, GroupIndexer
from headrace.model.parts.indexer import sparse_attention_cost

_MASKED_BUDGETS = 32  # Documents of up to so many times the budget take the mask. It is an estimate for the H100.
_MAX_MASKED_HEAD_DIM = 256
_STORED_HEAD_DIM = 256  # Such heads take `chosen_attention`, whose backward stores the pairs.


@dataclass(frozen=True, kw_only=True)
class IndexedAttention(Attention):
    indexer: GroupIndexer

    reads = ("hidden", CHOSEN)
    takes = (CHOSEN,)

    def gathers(self, length: int) -> bool:
        """True if documents of up to this length have their chosen keys gathered."""
        is_long = length > _MASKED_BUDGETS * self.indexer.budget
        return self.indexer.chooses(length) and (is_long or self.head_dim > _MAX_MASKED_HEAD_DIM)

    def stages(self, site: Site) -> list[Stage]:
        return [IndexedAttentionStage(self, site)]


def _attend_gathered(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, scale: float) -> tuple[Tensor, Backward]:
    size = k.shape[2]
    out, sparse_backward = sparse_attention(q, torch.cat([k, v], 2), chosen, slice(size, 2 * size), scale)

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, for_sinks: bool) -> AttentionGradients:
        dq, dkv = sparse_backward(dout, q, torch.cat([k, v], 2))
        return dq, dkv[..., :size], dkv[..., size:], None

    return out, backward


class IndexedAttentionStage(AttentionStage):
    part: IndexedAttention
    cp_support = "needs all"
    sees_all_keys = False

    def attend_heads(
        self, operands: tuple[Tensor, Tensor, Tensor], sinks: Tensor | None, flow: Flow, batch: Batch
    ) -> tuple[Tensor, Backward]:
        if self.part.gathers(batch.packing.longest):
            return _attend_gathered(*operands, flow[CHOSEN], self.part.scale)
        if CHOSEN in flow and self.part.head_dim == _STORED_HEAD_DIM:
            choice = Choice(flow[CHOSEN], batch.packing.longest)
            return chosen_attention(*operands, batch.forest, choice, self.part.scale)
        return attend(*operands, batch, self.part.scale, None, chosen=flow.get(CHOSEN))

    def attend_cached(
        self, operands: tuple[Tensor, Tensor, Tensor], sinks: Tensor | None, flow: Flow, batch: Batch
    ) -> Tensor:
        cache = batch.cache
        if cache is None or CHOSEN not in flow:
            return super().attend_cached(operands, sinks, flow, batch)
        q, k, v = operands
        keys = cache[self.layer, "keys"]
        values = cache[self.layer, "values"]
        write_entries(k, keys, cache.places)
        write_entries(v, values, cache.places)
        if not cache.decodes:
            return self.attend_heads(operands, sinks, flow, batch)[0]
        # The kernel takes the number of a token's keys from its position.
        places = cache.places._replace(positions=self.part.indexer.count_chosen(cache.places.positions) - 1)
        return merge_splits(attend_splits(q, keys, values, places, self.part.scale, flow[CHOSEN]), None, q.dtype)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        return without(super().forward(weights, flow, batch, tape, loss_sums), CHOSEN)

    def cost(self, sizes: Sizes) -> StageCost:
        part = self.part
        cost = super().cost(sizes)
        if not part.indexer.chooses(sizes.seq_len):
            return cost
        if part.head_dim > _MAX_MASKED_HEAD_DIM:
            return self._with_gathering(cost, sizes)
        masked = self._with_mask(cost, sizes, min(sizes.seq_len, _MASKED_BUDGETS * part.indexer.budget))
        if not part.gathers(sizes.seq_len):
            return masked
        # The longest document chooses the path, so a long row must have the memory for either.
        gathered = self._with_gathering(cost, sizes)
        return replace(
            masked,
            forward=replace(gathered.forward, transient=max(x.forward.transient for x in (masked, gathered))),
            backward=replace(gathered.backward, transient=max(x.backward.transient for x in (masked, gathered))),
        )

    def _with_gathering(self, cost: StageCost, sizes: Sizes) -> StageCost:
        part = self.part
        heads = part.heads // self.groups
        kv_width = 2 * part.kv_heads * part.head_dim // self.groups
        works = sparse_attention_cost(sizes, heads, part.head_dim, part.head_dim, kv_width, part.indexer.slots)
        forward, backward = (work.repeated(self.groups) + Work(transient=sizes.of(kv_width)) for work in works)
        forward += replace(cost.forward, attention=0)
        return replace(cost, forward=forward, backward=backward + replace(cost.backward, attention=0))

    def _with_mask(self, cost: StageCost, sizes: Sizes, span: int) -> StageCost:
        """Adds what masking takes, in documents of up to `span` tokens."""
        if self.part.head_dim == _STORED_HEAD_DIM and not sizes.masked:
            return self._with_stored_pairs(cost, sizes, span)
        bits = sizes.tokens * span // 8
        masking = Work(traffic=self.part.indexer.chosen_bytes(sizes) + 4 * bits, kernels=2, transient=bits)
        return replace(cost, forward=cost.forward + masking, backward=cost.backward + masking.repeated(2))

    def _with_stored_pairs(self, cost: StageCost, sizes: Sizes, span: int) -> StageCost:
        """Adds what `chosen_attention` takes beyond flash attention. Each group of heads keeps a mask of its own."""
        part = self.part
        heads = part.heads // self.groups
        band = Band.of(sizes.tokens, span, heads)
        bits = sizes.tokens * band.keys // 8
        pairs = 2 * most_pairs(sizes.tokens, span, heads) * sizes.element
        sums = 2 * sizes.tokens * part.kv_heads * part.head_dim * FP32 // self.groups
        marking = Work(traffic=part.indexer.chosen_bytes(sizes) + 4 * bits, kernels=2)
        chunks = Work(traffic=3 * sums, kernels=3 * -(-sizes.tokens // band.chunk), transient=pairs + sums)
        return replace(
            cost,
            forward=cost.forward + marking.repeated(self.groups),
            backward=cost.backward + chunks.repeated(self.groups),
            saved=cost.saved + self.groups * bits,
            attention_output=cost.attention_output + self.groups * bits,
        )

    def flops(self, context: float) -> float:
        """The model FLOPs, of the chosen keys alone."""
        part = self.part
        attention = causal_flops(2 * part.heads * part.head_dim, context, part.indexer.budget)
        return StageBase.flops(self, context) + attention

    def attention_backend(self, device: torch.device, dtype: torch.dtype, packing: Packing, cp_size: int) -> str:
        if self.part.gathers(packing.longest):
            return "gathered"
        plain = packing.one_per_row and not self.part.indexer.chooses(packing.longest)
        return super().attention_backend(device, dtype, replace(packing, one_per_row=plain), cp_size)
