"""The indexer of Qwen Sparse Attention (QSA), which chooses each query's keys in groups of neighbours.

A group's key is the mean of its tokens', at the position of the first. A query sees the whole groups that score
highest, and the tokens after the last whole one. The flow carries them as "chosen" [T, K], unless no document is long
enough to need a choice. In a decode step they are positions in the sequence, and `count_chosen` of them are valid.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.base.cost import StageCost, Work
from headrace.kernels.attention.indexer import index_dtype, indexer_topk
from headrace.kernels.attention.kv_compressor import TokenBlocks, find_blocks
from headrace.kernels.attention.rope import norm_rope
from headrace.kernels.cache.entries import latest_entries, write_entries
from headrace.kernels.cache.indexer import cached_indexer_topk, indexer_bytes
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.cache import CacheAccess, CacheShape
from headrace.model.core.costs import Sizes, matmul_cost
from headrace.model.core.linear import linear
from headrace.model.core.lora import LoraSaved
from headrace.model.core.part import Part, Site
from headrace.model.core.rope import Rope
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights
from headrace.model.core.weight import matrix, norm_weight
from headrace.model.parts.indexer import Indexer

CHOSEN = "chosen"


@dataclass(frozen=True, kw_only=True)
class GroupIndexer(Part):
    indexer: Indexer  # Its top k are groups.
    group: int  # tokens
    eps: float
    rope: Rope

    writes = (CHOSEN,)
    section = "attention"
    branch_multiple = None  # Its groups are runs of neighbours in the sequence.

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def budget(self) -> int:
        """The most tokens of whole groups that a query sees."""
        return self.indexer.top_k * self.group

    @property
    def slots(self) -> int:
        return self.budget + self.group - 1

    def chooses(self, length: float) -> bool:
        """True if documents of this length have more whole groups than a query may see."""
        return length > self.slots

    def count_chosen(self, positions: Tensor) -> Tensor:
        """The number of keys that the tokens at these positions see."""
        tail = (positions + 1) % self.group
        return (positions + 1 - tail).clamp(max=self.budget) + tail

    def chosen_bytes(self, sizes: Sizes) -> int:
        return sizes.tokens * self.slots * index_dtype(sizes.tokens).itemsize

    def stages(self, site: Site) -> list[Stage]:
        return [GroupIndexerStage(self, site)]


class GroupIndexerStage(Stage):
    """It only chooses, and top-k has no gradient, so its weights are frozen. Recompute reuses its choice."""

    kind = "indexer"
    cp_support = "needs all"

    def __init__(self, part: GroupIndexer, site: Site) -> None:
        self.part = part
        self.layer = layer = site.layer
        heads, size, _ = part.indexer
        weights = [
            matrix("index_qk", layer, (heads + 1) * size, site.hidden_size),
            norm_weight("index_q_norm", layer, size),
            norm_weight("index_k_norm", layer, size),
        ]
        super().__init__(*(replace(weight, frozen=True) for weight in weights))

    def cache_shapes(self, max_length: int) -> list[CacheShape]:
        part = self.part
        if not part.chooses(max_length):
            return []
        return [
            CacheShape("index inputs", self.layer, (1, part.indexer.head_dim), latest=part.group),
            CacheShape("index angles", self.layer, (part.rope.rotary_dim,), latest=part.group, fp32=True),
            CacheShape("index keys", self.layer, (1, part.indexer.head_dim), rate=part.group),
        ]

    def decode_transient(self, sizes: Sizes, max_length: int) -> int:
        part = self.part
        heads, size, top_k = part.indexer
        scoring = indexer_bytes(sizes.tokens, heads, size, max_length // part.group, top_k)
        return scoring + 4 * sizes.tokens * part.slots * torch.int32.itemsize if part.chooses(max_length) else 0

    def _pool(self, weights: Weights, members: Tensor, angles: Tensor) -> Tensor:
        """The groups' keys [C, 1, D], from their tokens' [C, group, 1, D] and the cos and sin of each one's first."""
        cos, sin = (x.contiguous() for x in angles.chunk(2, 1))
        return norm_rope(members.mean(1), weights["index_k_norm"], cos, sin, self.part.eps, None)

    def _tokens(self, groups: Tensor, blocks: TokenBlocks, positions: Tensor) -> Tensor:
        """Each query's keys: itself and its ancestors back to the last whole group, and then those of its `groups`."""
        size = self.part.group
        dtype = index_dtype(len(positions))
        lag = torch.arange(size - 1, device=positions.device)
        tail = torch.arange(len(positions), device=positions.device)[:, None] - lag
        tail.masked_fill_(lag >= (positions[:, None] + 1) % size, -1)
        members = pad(blocks.members.to(dtype), (0, 0, 0, 1), value=-1)  # The last row is that of group -1.
        return torch.cat([tail.to(dtype), members[groups.int()].flatten(1)], 1)

    def _choose(self, weights: Weights, q: Tensor, k: Tensor, angles: Tensor, batch: Batch) -> Tensor | None:
        part = self.part
        positions = batch.positions.flatten()
        blocks = find_blocks(positions, part.group)
        keys = self._pool(weights, k[blocks.members], angles[blocks.members[:, 0]])
        if cache := batch.cache:
            write_entries(keys, cache[self.layer, "index keys"], cache.places.at(blocks.ends))
        if not part.chooses(batch.packing.longest):
            return None
        groups = indexer_topk(q, None, keys[:, 0], batch.forest, part.indexer.top_k, part.group, blocks.ends)
        return self._tokens(groups, blocks, positions)

    def _choose_cached(self, weights: Weights, q: Tensor, cache: CacheAccess) -> Tensor:
        """Pools as if each token ended a group. Only one that does writes that key."""
        part = self.part
        places = cache.places
        keys = cache[self.layer, "index keys"]
        members, angles = (latest_entries(cache[self.layer, x], places) for x in ("index inputs", "index angles"))
        write_entries(self._pool(weights, members, angles[:, 0]), keys, places)
        groups = cached_indexer_topk(q, None, keys, places, part.indexer.top_k)

        slot = torch.arange(part.slots, dtype=torch.int32, device=q.device)
        in_groups = pad((groups[:, :, None] * part.group + slot[: part.group]).flatten(1), (0, part.group - 1))
        whole = (places.positions[:, None] + 1) // part.group * part.group
        kept = whole.clamp(max=part.budget)
        return torch.where(slot < kept, in_groups, slot - kept + whole)

    def _index(self, weights: Weights, flow: Flow, batch: Batch) -> Tensor | None:
        part = self.part
        cos, sin = part.rope.angles(flow)
        projected = linear(self.weights["index_qk"], weights, flow["hidden"], LoraSaved(batch))
        q, k = projected.unflatten(1, (-1, part.indexer.head_dim)).split([part.indexer.heads, 1], 1)
        q = norm_rope(q, weights["index_q_norm"], cos, sin, part.eps, None)
        angles = torch.cat([cos, sin], 1)
        if cache := batch.cache:
            write_entries(k, cache[self.layer, "index inputs"], cache.places)
            write_entries(angles, cache[self.layer, "index angles"], cache.places)
            if cache.decodes:
                return self._choose_cached(weights, q, cache)
        return self._choose(weights, q, k, angles, batch)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        if tape.kept is None and self.part.chooses(batch.cache.max_length if batch.cache else batch.packing.longest):
            tape.kept = self._index(weights, flow, batch)
        return flow if tape.kept is None else {**flow, CHOSEN: tape.kept}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        return dflow

    def cost(self, sizes: Sizes) -> StageCost:
        part = self.part
        if not part.chooses(sizes.seq_len):
            return StageCost(Work(), Work())
        chosen = part.chosen_bytes(sizes)
        projected = sizes.of(self.weights["index_qk"].shape[0])
        listing = Work(traffic=4 * chosen, kernels=35, transient=sizes.hidden + projected + chosen)
        forward = matmul_cost(self.weights.values(), sizes).forward + part.indexer.cost(sizes, part.group) + listing
        return StageCost(forward, Work(), saved=chosen, always_saved=chosen, recompute=Work())

    def flops(self, context: float) -> float:
        """The model FLOPs, which are those of the projection's forward. Scoring the keys does not count."""
        return 2 * self.weights["index_qk"].size * self.part.chooses(context)
