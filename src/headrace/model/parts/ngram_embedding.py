"""Hashed n-gram embeddings, which reach the flow as "ngrams" [T, width].

Each head hashes the n-gram that ends at a token into its own range of one table. Tokens before the document's start,
or before an end-of-text token, count as that token. A frozen table stays in host memory, where the lookup reads it.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count, islice

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.embedding import embedding_backward, gather_rows
from headrace.kernels.cache.entries import latest_entries, write_entries
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.cache import CacheShape
from headrace.model.core.costs import Sizes
from headrace.model.core.part import Part, Site, require
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights, without
from headrace.model.core.weight import Weight

# A larger table is frozen. The bound is fixed, so that what a run trains does not depend on its machine.
MAX_TRAINED_ELEMENTS = 1 << 30
MULTIPLIERS = "ngram_multipliers"
HASH_ROLES = (MULTIPLIERS, "ngram_sizes", "ngram_offsets")
_ID_BYTES = 8
_PCIE_SLOWDOWN = 80  # A row from the host takes about as long as so many in the GPU's memory.


def _splitmix64(seed: int, index: int) -> int:
    """That output of the generator SplitMix64 (Steele et al., 2014), counted from 1."""
    x = (seed + index * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> shift) * factor % 2**64
    return x ^ x >> 31


@dataclass(frozen=True, kw_only=True)
class NgramEmbedding(Part):
    longest: int  # It has n-grams from 2 tokens up to so many,
    heads_per_length: int  # and so many heads for each.
    width: int  # of all heads together
    end_token: int
    number: int  # among the model's tables, whose hashes and sizes all differ
    seed: int
    least_size: int  # of a head's range. The ranges' sizes are the primes from there on.
    row_multiple: int
    stored_parts: int  # the tensors that hold the table on disk

    reads = ()
    writes = ("ngrams",)
    section = "embedding"
    branch_multiple = None  # It takes a token's neighbours for its ancestors.

    def __post_init__(self) -> None:
        require({"Sizes must be positive": min(self.heads, self.least_size, self.row_multiple, self.stored_parts) > 0})

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_per_length

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        primes = (x for x in count(max(self.least_size, 2)) if all(x % n for n in range(2, math.isqrt(x) + 1)))
        return tuple(islice(primes, self.number * self.heads, (self.number + 1) * self.heads))

    def multipliers(self, vocab_size: int) -> tuple[int, ...]:
        """An odd factor for each token of an n-gram, the last first. No product with a token overflows int64."""
        bound = max((2**63 - 1) // vocab_size // 2, 1)
        draws = (_splitmix64(self.seed + 10007 * self.number, lag + 2) for lag in range(self.longest))
        return tuple(2 * (draw % bound) + 1 for draw in draws)

    def stages(self, site: Site) -> list[Stage]:
        return [NgramEmbeddingStage(self, site)]


class NgramEmbeddingStage(Stage):
    kind = "n-gram embedding"
    cp_support = "needs all"

    def __init__(self, part: NgramEmbedding, site: Site) -> None:
        self.part = part
        layer = site.layer
        *offsets, used = accumulate(part.sizes, initial=0)
        rows = used + -used % part.row_multiple
        height = -(-rows // part.stored_parts)
        parts = tuple(min(height, rows - start) for start in range(0, rows, height))
        shape = (rows, part.width // part.heads)
        frozen = math.prod(shape) > MAX_TRAINED_ELEMENTS
        constants = (part.multipliers(site.vocab_size), part.sizes, tuple(offsets))
        super().__init__(
            Weight("ngram_table", layer, shape, "ngrams", parts=parts, chain="dense", decays=True, frozen=frozen),
            *(
                Weight(role, layer, (len(values),), "buffer", constants=values, frozen=True, dtype="int64")
                for role, values in zip(HASH_ROLES, constants, strict=True)
            ),
        )
        self._cached = CacheShape("tokens", layer, (1,), latest=part.longest, fp32=True)  # It holds ids exactly.

    def cache_shapes(self, max_length: int) -> list[CacheShape]:
        return [self._cached]

    def _latest_tokens(self, batch: Batch) -> list[Tensor]:
        """Each token, and then those before it. They are undefined before a document's start."""
        if cache := batch.cache:
            ring = cache[self._cached.layer, self._cached.role]
            write_entries(batch.tokens.float()[:, None], ring, cache.places)
            if cache.decodes:
                return list(latest_entries(ring, cache.places)[:, :, 0].long().unbind(1))[::-1]
        tokens = batch.tokens.long()
        return [tokens.roll(lag) for lag in range(self.part.longest)]

    def _rows(self, weights: Weights, batch: Batch) -> Tensor:
        """The table's row for each token and head, [T * heads]."""
        part = self.part
        multipliers, sizes, offsets = (weights[role] for role in HASH_ROLES)
        positions = batch.positions.flatten()
        own, *earlier = self._latest_tokens(batch)
        hashes = [own * multipliers[0]]
        ended = torch.zeros_like(own, dtype=torch.bool)
        for lag, tokens in enumerate(earlier, 1):
            ended |= (positions < lag) | (tokens == part.end_token)
            hashes.append(hashes[-1] ^ tokens.masked_fill(ended, part.end_token) * multipliers[lag])
        by_head = torch.stack(hashes[1:], 1)[:, :, None] % sizes.view(-1, part.heads_per_length)
        return (by_head.flatten(1) + offsets).flatten()

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        tape.saved = self._rows(weights, batch)
        return {**flow, "ngrams": gather_rows(tape.saved, weights["ngram_table"]).view(-1, self.part.width)}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        if gradient := gradients.get("ngram_table"):
            if not gradient.accumulate:
                gradient.buffer.zero_()
            rows = tape.saved.view(-1, self.part.heads).masked_fill(batch.lengths.reshape(-1, 1) == 0, -1).flatten()
            embedding_backward(dflow["ngrams"].view(len(rows), -1), rows, gradient.buffer, 1.0)
        return without(dflow, "ngrams")

    def cost(self, sizes: Sizes) -> StageCost:
        table = self.weights["ngram_table"]
        embedded = sizes.of(self.part.width)
        rows = sizes.tokens * self.part.heads * _ID_BYTES
        read = embedded * (_PCIE_SLOWDOWN if table.hosted else 1)
        forward = Work(traffic=read + embedded + 4 * rows, kernels=7 * self.part.longest, transient=embedded + rows)
        backward = Work(traffic=3 * embedded + 10 * rows, kernels=10, transient=embedded + 5 * rows)
        return StageCost(forward, Work() if table.frozen else backward, saved=rows, sweeps=0)
