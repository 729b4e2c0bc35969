"""LoRA (Hu et al., 2021) on dense weights and on the head, with its dropout, and the head's trainable token rows.

In forward, `lora_hidden` is scale * x @ A.T, and the result gains lora_hidden @ B.T. In backward, `dlora_hidden` is
scale * dy @ B, and the input's gradient gains dlora_hidden @ A. With the scale in these two, the gradients of B and A
are just dy.T @ lora_hidden and dlora_hidden.T @ x.

What LoRA adds to the head makes no copy of its weight. It lives for one use of the head, which takes it through a chunk
of tokens at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.basic.gemm import matmul_into
from headrace.kernels.basic.rng import dropout_mask, make_key
from headrace.kernels.moe.dense_lora import block_diagonal, dense_b_backward
from headrace.model.core.batch import Batch
from headrace.model.core.stage import Gradients, Weights
from headrace.model.core.weight import Adapter, TokenRows, Weight


@dataclass(frozen=True)
class Lora:
    """A run's LoRA settings. Adapters add (alpha / rank) * B @ A to frozen weights."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    dropout: float = 0.0


class LoraSaved(dict[str, Tensor]):
    """The `lora_hidden` of each adapter, by role, saved from one micro-batch's forward for its backward."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch = batch


class LoraDropout(NamedTuple):
    """Dropout on an adapter's input in one micro-batch. Backward draws the same mask again.

    `scale` is the adapter's own, raised to make up for the dropped elements.
    """

    mask: Tensor | None
    scale: float

    @classmethod
    def of(cls, weight: Weight, batch: Batch) -> "LoraDropout":
        adapter = weight.adapter
        assert adapter is not None
        if not adapter.dropout or batch.noise is None:
            return cls(None, adapter.scale)
        mask = dropout_mask(batch.noise, make_key(weight.name), weight.shape[1], adapter.dropout)
        return cls(mask, adapter.scale / (1 - adapter.dropout))

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.mask is None else x.masked_fill(self.mask, 0)


def lora_factors(
    weight: Weight, adapter: Adapter, weights: Weights, x: Tensor, lora_saved: LoraSaved
) -> tuple[Tensor, Tensor]:
    """Returns `lora_hidden` and B.T, whose product the adapter adds to the output. It saves the first for backward."""
    dropout = LoraDropout.of(weight, lora_saved.batch)
    lora_hidden = x.new_empty(len(x), adapter.a.shape[0])
    matmul_into(dropout(x), weights[adapter.a.role].T, lora_hidden, accumulate=False, scale=dropout.scale)
    lora_saved[weight.role] = lora_hidden
    return lora_hidden, block_diagonal(weights[adapter.b.role], weight.sides[0], adapter.skipped).T


def lora_backward(
    weight: Weight,
    adapter: Adapter,
    weights: Weights,
    gradients: Gradients,
    dy: Tensor,
    x: Tensor,
    lora_saved: LoraSaved,
) -> tuple[Tensor, LoraDropout]:
    """Adds the adapter's gradients, and returns `dlora_hidden`."""
    dropout = LoraDropout.of(weight, lora_saved.batch)
    b = (weights[adapter.b.role], weight.sides[0], adapter.skipped)
    db = gradients[adapter.b.role]
    dlora_hidden = dense_b_backward(dy, *b, dropout.scale, lora_saved[weight.role], db.buffer, db.accumulate)
    gradients[adapter.a.role].add_matmul(dlora_hidden.T, dropout(x))
    return dlora_hidden, dropout


class HeadAdapter:
    """The head's LoRA adapter. `vocabulary` has the ranges of ids that the head multiplies separately."""

    def __init__(
        self, head: Weight, adapter: Adapter, weights: Weights, x: Tensor, batch: Batch, vocabulary: Sequence[slice]
    ) -> None:
        self.adapter = adapter
        self.vocabulary = vocabulary
        self.a = weights[adapter.a.role]
        self.b = weights[adapter.b.role]
        self.dropout = LoraDropout.of(head, batch)
        self.x = self.dropout(x)
        self.lora_hidden = x.new_empty(len(x), adapter.rank)
        self.dlora_hidden = torch.empty_like(self.lora_hidden)
        matmul_into(self.x, self.a.T, self.lora_hidden, accumulate=False, scale=self.dropout.scale)

    def start_logits(self, chunk: slice, logits: Tensor) -> None:
        for ids in self.vocabulary:
            matmul_into(self.lora_hidden[chunk], self.b[ids].T, logits[:, ids], accumulate=False)

    def backward(self, gradients: Gradients, chunk: slice, dlogits: Tensor) -> None:
        db = gradients[self.adapter.b.role]
        for ids in self.vocabulary:
            matmul_into(dlogits[:, ids], self.b[ids], self.dlora_hidden[chunk], ids.start > 0, self.dropout.scale)
            matmul_into(dlogits[:, ids].T, self.lora_hidden[chunk], db.buffer[ids], db.accumulate or chunk.start > 0)

    def finish(self, gradients: Gradients, dx: Tensor) -> None:
        gradients[self.adapter.a.role].add_matmul(self.dlora_hidden.T, self.x)
        dx += self.dropout(self.dlora_hidden @ self.a)


class HeadTokenRows:
    """The head's trainable token rows. `tokens` are their ids, on the device."""

    def __init__(self, rows: TokenRows, tokens: Tensor, weights: Weights, x: Tensor) -> None:
        self.role = rows.weight.role
        self.tokens = tokens
        self.x = x
        self.values = weights[self.role]
        self.dlogits = x.new_empty(len(x), len(tokens))

    def replace_logits(self, chunk: slice, logits: Tensor, adapter: HeadAdapter | None) -> None:
        """Overwrites the logits of these tokens. An adapter adds to them, as it does to all others."""
        row_logits = self.x[chunk] @ self.values.T
        if adapter:
            row_logits.addmm_(adapter.lora_hidden[chunk], adapter.b.index_select(0, self.tokens).T)
        logits.index_copy_(1, self.tokens, row_logits)

    def backward(self, gradients: Gradients, chunk: slice, dlogits: Tensor) -> None:
        """Takes its columns out of `dlogits`, so that nothing flows back through the rows that it replaces."""
        self.dlogits[chunk] = dlogits[:, self.tokens]
        dlogits.index_fill_(1, self.tokens, 0)

    def finish(self, gradients: Gradients, dx: Tensor) -> None:
        gradients[self.role].add_matmul(self.dlogits.T, self.x)
        dx.addmm_(self.dlogits, self.values)
