"""What LoRA adds to the head: an adapter, and the trained rows of some tokens. Neither makes a copy of the table.

Each lives for one use of the head, which takes it through a chunk of tokens at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.basic.gemm import matmul_fp32, matmul_into
from headrace.kernels.basic.rng import dropout_mask, make_key
from headrace.model.core.batch import Batch
from headrace.model.core.stage import Gradients, Weights
from headrace.model.core.weight import Adapter, TokenRows, Weight


@dataclass(frozen=True)
class Lora:
    """Adapters add (alpha / rank) * B @ A to frozen weights."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    dropout: float = 0.0


class LoraSaved(dict[str, Tensor]):
    """What adapters keep of one micro-batch for backward, by role."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch = batch


class Dropout(NamedTuple):
    """How an adapter sees its input in one micro-batch."""

    mask: Tensor | None
    scale: float

    @classmethod
    def of(cls, weight: Weight, batch: Batch) -> "Dropout":
        adapter = weight.adapter
        assert adapter is not None
        if not adapter.dropout or batch.noise is None:
            return cls(None, adapter.scale)
        mask = dropout_mask(batch.noise, make_key(weight.name), weight.shape[1], adapter.dropout)
        return cls(mask, adapter.scale / (1 - adapter.dropout))

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.mask is None else x.masked_fill(self.mask, 0)


def _diagonal(weight: Weight, adapter: Adapter, weights: Weights) -> Tensor:
    b, (heights, _) = weights[adapter.b.role], weight.sides
    if not heights[1:]:
        return b
    blocks = list(b.split(list(adapter.b.parts)))
    for number in adapter.skipped:
        blocks.insert(number, b.new_empty(heights[number], 0))
    return torch.block_diag(*blocks)


def _thin(x: Tensor, thin: Tensor, scale: float) -> Tensor:
    out = x.new_empty(len(x), thin.shape[1])
    matmul_into(x, thin, out, accumulate=False, scale=scale)
    return out


def lora_factors(
    weight: Weight, adapter: Adapter, weights: Weights, x: Tensor, lora_saved: LoraSaved
) -> tuple[Tensor, Tensor]:
    """The two factors whose product the adapter adds to the projection of x. `lows` keeps the first for backward."""
    drop = Dropout.of(weight, lora_saved.batch)
    lora_saved[weight.role] = _thin(drop(x), weights[adapter.a.role].T, drop.scale)
    return lora_saved[weight.role], _diagonal(weight, adapter, weights).T


def lora_backward(
    weight: Weight,
    adapter: Adapter,
    weights: Weights,
    gradients: Gradients,
    dy: Tensor,
    x: Tensor,
    lora_saved: LoraSaved,
) -> tuple[Tensor, Dropout]:
    """Adds the adapter's gradients, and returns `dlow`."""
    drop = Dropout.of(weight, lora_saved.batch)
    dlow = _thin(dy, _diagonal(weight, adapter, weights), drop.scale)
    gradients[adapter.a.role].add_product(dlow.T, drop(x))
    stacked = matmul_fp32(dy.T, lora_saved[weight.role]).split(list(weight.sides[0]))
    bands = [band for number, band in enumerate(stacked) if number not in adapter.skipped]
    gradients[adapter.b.role].add(torch.cat([band.split(adapter.rank, 1)[n] for n, band in enumerate(bands)]))
    return dlow, drop


class HeadAdapter:
    """It follows the conventions of `dense`. `vocabulary` is the head's division of the words."""

    def __init__(
        self, head: Weight, adapter: Adapter, weights: Weights, x: Tensor, batch: Batch, vocabulary: Sequence[slice]
    ) -> None:
        self.adapter, self.vocabulary = adapter, vocabulary
        self.a, self.b = weights[adapter.a.role], weights[adapter.b.role]
        self.drop = Dropout.of(head, batch)
        self.x = self.drop(x)
        self.low = x.new_empty(len(x), adapter.rank)
        self.dlow = torch.empty_like(self.low)
        matmul_into(self.x, self.a.T, self.low, accumulate=False, scale=self.drop.scale)

    def start_logits(self, chunk: slice, logits: Tensor) -> None:
        for words in self.vocabulary:
            matmul_into(self.low[chunk], self.b[words].T, logits[:, words], accumulate=False)

    def backward(self, gradients: Gradients, chunk: slice, dlogits: Tensor) -> None:
        db = gradients[self.adapter.b.role]
        for words in self.vocabulary:
            matmul_into(dlogits[:, words], self.b[words], self.dlow[chunk], words.start > 0, self.drop.scale)
            matmul_into(dlogits[:, words].T, self.low[chunk], db.buffer[words], db.accumulate or chunk.start > 0)

    def finish(self, gradients: Gradients, dx: Tensor) -> None:
        gradients[self.adapter.a.role].add_product(self.dlow.T, self.x)
        dx += self.drop(self.dlow @ self.a)


class HeadRows:
    """`tokens` are those of `rows`, on the device."""

    def __init__(self, rows: TokenRows, tokens: Tensor, weights: Weights, x: Tensor) -> None:
        self.role, self.tokens, self.x = rows.weight.role, tokens, x
        self.values = weights[self.role]
        self.dlogits = x.new_empty(len(x), len(tokens))

    def replace_logits(self, chunk: slice, logits: Tensor, adapter: HeadAdapter | None) -> None:
        """An adapter adds to the rows, as it does to the table."""
        own = self.x[chunk] @ self.values.T
        if adapter:
            own.addmm_(adapter.low[chunk], adapter.b.index_select(0, self.tokens).T)
        logits.index_copy_(1, self.tokens, own)

    def backward(self, gradients: Gradients, chunk: slice, dlogits: Tensor) -> None:
        """Takes its columns out of `dlogits`, so that nothing flows back through the rows that it replaces."""
        self.dlogits[chunk] = dlogits[:, self.tokens]
        dlogits.index_fill_(1, self.tokens, 0)

    def finish(self, gradients: Gradients, dx: Tensor) -> None:
        gradients[self.role].add_product(self.dlogits.T, self.x)
        dx.addmm_(self.dlogits, self.values)
