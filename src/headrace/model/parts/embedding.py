"""The embedding, which is the first stage. It also inserts images' features, and computes each RoPE's cos and sin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.embedding import embedding_backward, gather_rows
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import FP32, Sizes
from headrace.model.core.part import Site, require
from headrace.model.core.rope import RopeTable
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights
from headrace.model.core.weight import Weight


@dataclass(frozen=True, kw_only=True)
class Embedding:
    vocab_size: int
    pad_token: int | None  # Its embedding starts at zero and gets no gradient from the lookup.
    scale: float = 1.0
    rounds_scale: bool = False  # to the run's precision, as Gemma was trained
    hc_mult: int = 1  # residual streams of hyper-connections, each of which starts as the embedding

    def __post_init__(self) -> None:
        known = self.pad_token is None or 0 <= self.pad_token < self.vocab_size
        require({"`pad_token_id` must be in the vocabulary": known})

    def stage(self, site: Site, tables: Sequence[RopeTable], keeps: bool) -> "EmbeddingStage":
        """Builds the stage. With `keeps`, the flow also carries its output as "embedded", for a later part."""
        return EmbeddingStage(self, site, tables, keeps)


class EmbeddingStage(Stage):
    kind = "embedding"

    def __init__(self, part: Embedding, site: Site, tables: Sequence[RopeTable], keeps: bool) -> None:
        self.part = part
        self.tables = tables
        self.keeps = keeps
        self.device = site.device
        self.writes = ["hidden", *(entry for table in tables for entry in table.rope.entries)]
        if keeps:
            self.writes.append("embedded")
        shape = (part.vocab_size, site.hidden_size)
        table = Weight("embedding", None, shape, "table", zero_row=part.pad_token, chain="dense", decays=True)
        super().__init__(replace(table, section="embedding"))

    def revise(self, change: Callable[[Weight], Weight]) -> None:
        super().revise(change)
        if rows := self.weights["embedding"].token_rows:
            indices = torch.full((self.part.vocab_size,), -1, dtype=torch.int32)
            indices[list(rows.tokens)] = torch.arange(len(rows.tokens), dtype=torch.int32)
            self._row_index = indices.to(self.device)  # of each token among the trained rows, or -1

    def _scale(self, dtype: torch.dtype) -> float:
        return torch.tensor(self.part.scale, dtype=dtype).item() if self.part.rounds_scale else self.part.scale

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        embedded = gather_rows(batch.tokens, weights["embedding"])
        if rows := self.weights["embedding"].token_rows:
            indices = self._row_index.index_select(0, batch.tokens)
            trained = weights[rows.weight.role].index_select(0, indices.clamp(min=0))
            torch.where(indices[:, None] >= 0, trained, embedded, out=embedded)
        if self.part.scale != 1:
            embedded *= self._scale(embedded.dtype)
        images = batch.images
        if images and images.is_feature is not None and images.features is not None:
            torch.where(images.is_feature, images.features[0], embedded, out=embedded)
        flow = {"hidden": embedded if self.part.hc_mult == 1 else torch.cat([embedded] * self.part.hc_mult, 1)}
        if self.keeps:
            flow["embedded"] = embedded
        for table in self.tables:
            flow |= table(batch)
        return flow

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        rows = self.weights["embedding"].token_rows
        gradient = gradients.get(rows.weight.role if rows else "embedding")
        if gradient is None:
            return {}
        dembedded = dflow["hidden"]
        if self.part.hc_mult > 1:
            dembedded = dembedded.unflatten(1, (self.part.hc_mult, -1)).sum(1)
        if self.keeps:
            dembedded = dembedded + dflow["embedded"]
        if not gradient.accumulate:
            gradient.buffer.zero_()
        skipped = batch.lengths.flatten() == 0
        if self.part.pad_token is not None:
            skipped |= batch.tokens == self.part.pad_token
        if batch.images and batch.images.is_feature is not None:
            skipped |= batch.images.is_feature.flatten()
        indices = self._row_index.index_select(0, batch.tokens) if rows else batch.tokens
        embedding_backward(dembedded, indices.masked_fill(skipped, -1), gradient.buffer, self._scale(dembedded.dtype))
        return {}

    def cost(self, sizes: Sizes) -> StageCost:
        hidden = sizes.hidden
        angles = sizes.tokens * sum(table.rope.rotary_dim for table in self.tables) * FP32
        rows = Work(traffic=4 * hidden, kernels=5, transient=hidden) if self.weights["embedding"].token_rows else Work()
        return StageCost(
            Work(traffic=2 * hidden + 4 * angles, kernels=1 + 8 * len(self.tables), transient=hidden) + rows,
            Work(traffic=3 * hidden, kernels=8, transient=hidden * self.part.hc_mult),
            saved=angles + hidden * self.keeps,
            sweeps=0,
        )

    def flops(self, context: float) -> float:
        return 0
