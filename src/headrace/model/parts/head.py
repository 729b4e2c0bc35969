"""The last stage: final norm, head and loss, a chunk of tokens at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.gemm import matmul_into
from headrace.kernels.basic.norm import rms_norm
from headrace.model.core.batch import Batch, Logits, LossSums
from headrace.model.core.costs import Sizes, matmul_cost
from headrace.model.core.lora import HeadAdapter, HeadRows
from headrace.model.core.part import Part, Site
from headrace.model.core.stage import Flow, Gradients, LossStage, Stage, Tape, Weights
from headrace.model.core.weight import Weight, norm_weight
from headrace.model.objectives.cross_entropy import CROSS_ENTROPY, TokenWise
from headrace.model.parts.norm import norm_backward

# Every chunk adds to the whole gradient of the head, so smaller chunks cost bandwidth. Qwen3's get 4,096 tokens.
_MOST_TOKENS, _MOST_LOGITS = 4096, 5 << 27
_ALIGNMENT = 64
_SCORE_BYTES = 4 + 1  # of a token: its loss, and whether it is a hit
_SCORING_BYTES = 4 + 8 + 8 + 1  # of a token in a chunk: its loss, the likeliest token, the target as wide, and the hit
_WORTH_SKIPPING = 0.9  # the share of a row that may have targets


def _places_of_targets(batch: Batch) -> Tensor | None:
    """As many tokens as could have a target, with all that do among them. None where the head is to take every one."""
    most, (rows, length) = batch.packing.targets, batch.positions.shape
    token_wise = isinstance(batch.objective or CROSS_ENTROPY, TokenWise) and batch.scores is None
    if most is None or most > _WORTH_SKIPPING * length or not token_wise:
        return None
    return (batch.targets < 0).to(torch.uint8).argsort(stable=True)[: rows * (most // 8 + 1) * 8]


@dataclass(frozen=True, kw_only=True)
class Head:
    eps: float
    tied: bool
    scale: float = 1.0  # of the logits
    cap: float | None = None  # They then become cap * tanh(logits / cap).
    norm: str = "final_norm"
    before: Part | None = None  # One stage that runs within the head's use, as the collapse of several streams does.

    def stage(self, site: Site, table: Weight) -> LossStage:
        head = HeadStage(self, site, table)
        return head if self.before is None else _PrecededHead(*self.before.stages(site), head=head)


class HeadStage(LossStage):
    def __init__(self, part: Head, site: Site, table: Weight) -> None:
        self.part, words = part, site.vocab_size
        self.chunk = min(_MOST_TOKENS, max(_MOST_LOGITS // words // 256, 1) * 256)
        # cuBLAS is several times slower on odd sizes, so the last few words of an odd vocabulary go apart.
        even = words // _ALIGNMENT * _ALIGNMENT if words % 8 else 0
        self.vocabulary = [slice(*ends) for ends in pairwise(sorted({0, even, words}))]
        super().__init__(norm_weight(part.norm, site.layer, site.hidden_size))
        own = replace(table, role="head", zero_row=None, section="head", adaptable=True)
        self.weights["head"], self.device = table if part.tied else own, site.device

    def revise(self, change: Callable[[Weight], Weight]) -> None:
        super().revise(change)
        if rows := self.weights["head"].token_rows:
            self._tokens = torch.tensor(rows.tokens).to(self.device)

    def _additions(self, weights: Weights, x: Tensor, batch: Batch) -> tuple[HeadAdapter | None, HeadRows | None]:
        head = self.weights["head"]
        adapter = HeadAdapter(head, head.adapter, weights, x, batch, self.vocabulary) if head.adapter else None
        return adapter, HeadRows(head.token_rows, self._tokens, weights, x) if head.token_rows else None

    def loss(
        self, weights: Weights, gradients: Gradients | None, flow: Flow, batch: Batch, loss_sums: LossSums
    ) -> Flow:
        hidden = flow["hidden"]
        if gradients is None or (places := _places_of_targets(batch)) is None:
            return self._loss(weights, gradients, hidden, batch, loss_sums)
        columns = {name: column.index_select(0, places) for name, column in batch.columns.items()}
        noise = None if batch.noise is None else batch.noise.index_select(1, places)
        scored = replace(batch, targets=batch.targets.index_select(0, places), noise=noise, columns=columns)
        dflow = self._loss(weights, gradients, hidden.index_select(0, places), scored, loss_sums)
        return {"hidden": torch.zeros_like(hidden).index_copy_(0, places, dflow["hidden"])}

    def _loss(
        self, weights: Weights, gradients: Gradients | None, hidden: Tensor, batch: Batch, loss_sums: LossSums
    ) -> Flow:
        part, head = self.part, weights["head"]
        x = rms_norm(hidden, weights[part.norm], part.eps)
        dx = torch.empty_like(x)
        adapter, rows = self._additions(weights, x, batch)
        # Zeros, because a CPU's bf16 product reads the padding behind a row, and NaN times 0 is NaN.
        buffer = x.new_zeros(min(self.chunk, len(x)), -(-len(head) // _ALIGNMENT) * _ALIGNMENT)

        def sweep() -> Iterator[Logits]:
            for start in range(0, len(x), self.chunk):
                chunk = slice(start, start + self.chunk)
                logits = buffer[: len(x[chunk]), : len(head)]
                if adapter:
                    adapter.start_logits(chunk, logits)
                for words in self.vocabulary:
                    matmul_into(x[chunk], head[words].T, logits[:, words], accumulate=adapter is not None)
                if rows:
                    rows.replace_logits(chunk, logits, adapter)
                yield Logits(logits, chunk, batch.targets[chunk], part.scale, part.cap)

        objective = batch.objective or CROSS_ENTROPY
        if gradients is None:
            objective.score(sweep, batch, loss_sums)
            return {}
        additions = [addition for addition in (adapter, rows) if addition]  # The rows clear columns, and so go last.
        for found in objective.differentiate(sweep, batch, loss_sums):
            chunk, dlogits = found.tokens, found.values
            for addition in additions:
                addition.backward(gradients, chunk, dlogits)
            for words in self.vocabulary:
                matmul_into(dlogits[:, words], head[words], dx[chunk], accumulate=words.start > 0)
            if dhead := gradients.get("head"):
                matmul_into(dlogits.T, x[chunk], dhead.buffer, dhead.accumulate or chunk.start > 0)
        for addition in additions:
            addition.finish(gradients, dx)
        return {"hidden": norm_backward(part.norm, weights, gradients, dx, hidden, part.eps)}

    def cost(self, sizes: Sizes) -> StageCost:
        hidden, chunks = sizes.hidden, -(-sizes.tokens // self.chunk)
        logits = self.weights["head"].shape[0] * sizes.element  # of a token
        held = min(self.chunk, sizes.tokens) * logits
        products = matmul_cost(self.weights.values(), sizes)
        forward = Work(traffic=2 * hidden + sizes.tokens * logits, kernels=1 + 4 * chunks, transient=3 * hidden + held)
        both = Work(traffic=5 * hidden + 3 * sizes.tokens * logits, kernels=4 + 6 * chunks, transient=4 * hidden + held)
        scoring = Work(
            traffic=sizes.tokens * logits, kernels=4 * chunks, transient=min(self.chunk, sizes.tokens) * _SCORING_BYTES
        )
        return StageCost(
            products.forward + forward + scoring,
            products.forward + products.backward + both,
            sweeps=chunks,
            scores=sizes.tokens * _SCORE_BYTES,
        )


class _PrecededHead(LossStage):
    def __init__(self, first: Stage, *, head: HeadStage) -> None:
        self.first, self.head = first, head
        self.weights = first.weights | head.weights

    def revise(self, change: Callable[[Weight], Weight]) -> None:
        self.first.revise(change)
        self.head.revise(change)
        self.weights = self.first.weights | self.head.weights

    def loss(
        self, weights: Weights, gradients: Gradients | None, flow: Flow, batch: Batch, loss_sums: LossSums
    ) -> Flow:
        tape = Tape(saving=gradients is not None)
        flow = self.first.forward(weights, flow, batch, tape, loss_sums)
        dflow = self.head.loss(weights, gradients, flow, batch, loss_sums)
        return {} if gradients is None else self.first.backward(weights, gradients, dflow, batch, tape)

    def cost(self, sizes: Sizes) -> StageCost:
        first, head = self.first.cost(sizes), self.head.cost(sizes)
        forward = replace(first.forward, transient=2 * first.saved)  # Its input, and the gradient of that.
        backward = replace(first.backward, transient=0)
        return replace(head, forward=forward + head.forward, backward=forward + head.backward + backward)
