"""What LoRA adds to the head: an adapter, and the trained rows of some tokens. Neither makes a copy of the table.

Each lives for one use of the head, which takes it through a chunk of tokens at a time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.kernels.basic.gemm import matmul_into
from headrace.model.linear import Dropout
from headrace.model.stage import Batch, Gradients, Weights
from headrace.model.weight import Adapter, TokenRows, Weight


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
