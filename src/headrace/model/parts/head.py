"""The LM head, which is the last stage: final norm, logits and loss, a chunk of tokens at a time."""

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
from headrace.model.core.lora import HeadAdapter, HeadTokenRows
from headrace.model.core.part import Part, Site
from headrace.model.core.stage import Flow, Gradients, LossStage, Stage, Tape, Weights
from headrace.model.core.weight import Weight, norm_weight
from headrace.model.objectives.cross_entropy import CROSS_ENTROPY, TokenWise
from headrace.model.parts.norm import norm_backward

# Every chunk adds to the whole gradient of the head, so smaller chunks cost bandwidth. Qwen3's get 4,096 tokens.
_MAX_CHUNK_TOKENS = 4096
_MAX_CHUNK_LOGITS = 5 << 27
# A frozen head's chunk need only fill the GPU. On an H100, Qwen3's GEMMs are as fast on 1,024 tokens.
_MIN_FROZEN_CHUNK_TOKENS = 1024
_MAX_FROZEN_CHUNK_LOGITS = 5 << 25
_ALIGNMENT = 64
_SCORE_BYTES = 4 + 1  # of a token: its loss, and whether it is a hit
_SCORING_BYTES = 4 + 8 + 8 + 1  # of a token in a chunk: its loss, the likeliest token, the target in int64, and the hit
_WORTH_SKIPPING = 0.9  # the share of a sequence that may have targets


def _target_indices(batch: Batch) -> Tensor | None:
    """The indices of the tokens that need logits, or None if the head is to take all.

    Their number is fixed: as many as could have a target, with all that do among them.
    """
    max_targets = batch.packing.targets
    sequences, length = batch.positions.shape
    token_wise = isinstance(batch.objective or CROSS_ENTROPY, TokenWise) and batch.scores is None
    if max_targets is None or max_targets > _WORTH_SKIPPING * length or not token_wise:
        return None
    return (batch.targets < 0).to(torch.uint8).argsort(stable=True)[: sequences * (max_targets // 8 + 1) * 8]


@dataclass(frozen=True, kw_only=True)
class Head:
    eps: float
    tied: bool
    scale: float = 1.0  # of the logits
    cap: float | None = None  # Soft-capping: they then become cap * tanh(logits / cap).
    norm: str | None = "final_norm"  # Its role. Without one, the part `before` has normed.
    before: Part | None = None  # One stage that runs within the head's use, as the last `HcPre` does.

    def stage(self, site: Site, table: Weight) -> LossStage:
        head = HeadStage(self, site, table)
        return head if self.before is None else _PrecededHead(*self.before.stages(site), head=head)


class HeadStage(LossStage):
    def __init__(self, part: Head, site: Site, table: Weight) -> None:
        self.part = part
        vocab_size = site.vocab_size
        self.chunk = min(_MAX_CHUNK_TOKENS, max(_MAX_CHUNK_LOGITS // vocab_size // 256, 1) * 256)
        # cuBLAS is several times slower on odd sizes, so the last few ids of an odd vocabulary get their own matmuls.
        even = vocab_size // _ALIGNMENT * _ALIGNMENT if vocab_size % 8 else 0
        self.vocabulary = [slice(*ends) for ends in pairwise(sorted({0, even, vocab_size}))]
        super().__init__(*([norm_weight(part.norm, site.layer, site.hidden_size)] if part.norm else []))
        untied = replace(table, role="head", zero_row=None, section="head", adaptable=True)
        self.weights["head"] = table if part.tied else untied
        self.device = site.device

    def revise(self, change: Callable[[Weight], Weight]) -> None:
        super().revise(change)
        if self.weights["head"].frozen:
            filling = _MAX_FROZEN_CHUNK_LOGITS // self.weights["head"].shape[0] // 256 * 256
            self.chunk = min(self.chunk, max(filling, _MIN_FROZEN_CHUNK_TOKENS))
        if rows := self.weights["head"].token_rows:
            self._tokens = torch.tensor(rows.tokens).to(self.device)

    def _additions(self, weights: Weights, x: Tensor, batch: Batch) -> tuple[HeadAdapter | None, HeadTokenRows | None]:
        head = self.weights["head"]
        adapter = HeadAdapter(head, head.adapter, weights, x, batch, self.vocabulary) if head.adapter else None
        return adapter, HeadTokenRows(head.token_rows, self._tokens, weights, x) if head.token_rows else None

    def loss(
        self, weights: Weights, gradients: Gradients | None, flow: Flow, batch: Batch, loss_sums: LossSums
    ) -> Flow:
        hidden = flow["hidden"]
        indices = None if gradients is None else _target_indices(batch)
        if indices is None:
            return self._loss(weights, gradients, hidden, batch, loss_sums)
        columns = {name: column.index_select(0, indices) for name, column in batch.columns.items()}
        noise = None if batch.noise is None else batch.noise.index_select(1, indices)
        scored = replace(batch, targets=batch.targets.index_select(0, indices), noise=noise, columns=columns)
        dflow = self._loss(weights, gradients, hidden.index_select(0, indices), scored, loss_sums)
        return {"hidden": torch.zeros_like(hidden).index_copy_(0, indices, dflow["hidden"])}

    def _loss(
        self, weights: Weights, gradients: Gradients | None, hidden: Tensor, batch: Batch, loss_sums: LossSums
    ) -> Flow:
        part = self.part
        head = weights["head"]
        x = rms_norm(hidden, weights[part.norm], part.eps) if part.norm else hidden
        dx = torch.empty_like(x)
        adapter, rows = self._additions(weights, x, batch)
        buffer = x.new_empty(min(self.chunk, len(x)), -(-len(head) // _ALIGNMENT) * _ALIGNMENT)
        if buffer.is_cpu:  # Its bf16 matmul reads the padding behind a row, and NaN times 0 is NaN.
            buffer.zero_()

        def sweep() -> Iterator[Logits]:
            for start in range(0, len(x), self.chunk):
                chunk = slice(start, start + self.chunk)
                logits = buffer[: len(x[chunk]), : len(head)]
                if adapter:
                    adapter.start_logits(chunk, logits)
                for ids in self.vocabulary:
                    matmul_into(x[chunk], head[ids].T, logits[:, ids], accumulate=adapter is not None)
                if rows:
                    rows.replace_logits(chunk, logits, adapter)
                yield Logits(logits, chunk, batch.targets[chunk], part.scale, part.cap)

        objective = batch.objective or CROSS_ENTROPY
        if gradients is None:
            objective.score(sweep, batch, loss_sums)
            return {}
        additions = [addition for addition in (adapter, rows) if addition]  # The rows clear columns, and so go last.
        for logits in objective.differentiate(sweep, batch, loss_sums):
            chunk = logits.tokens
            dlogits = logits.values
            for addition in additions:
                addition.backward(gradients, chunk, dlogits)
            for ids in self.vocabulary:
                matmul_into(dlogits[:, ids], head[ids], dx[chunk], accumulate=ids.start > 0)
                if dhead := gradients.get("head"):
                    matmul_into(dlogits[:, ids].T, x[chunk], dhead.buffer[ids], dhead.accumulate or chunk.start > 0)
        for addition in additions:
            addition.finish(gradients, dx)
        return {"hidden": norm_backward(part.norm, weights, gradients, dx, hidden, part.eps) if part.norm else dx}

    def cost(self, sizes: Sizes) -> StageCost:
        hidden = sizes.hidden
        chunks = -(-sizes.tokens // self.chunk)
        logits = self.weights["head"].shape[0] * sizes.element  # of a token
        held = min(self.chunk, sizes.tokens) * logits
        matmuls = matmul_cost(self.weights.values(), sizes)
        forward = Work(traffic=2 * hidden + sizes.tokens * logits, kernels=1 + 4 * chunks, transient=3 * hidden + held)
        both = Work(traffic=5 * hidden + 3 * sizes.tokens * logits, kernels=4 + 6 * chunks, transient=4 * hidden + held)
        scoring = Work(
            traffic=sizes.tokens * logits, kernels=4 * chunks, transient=min(self.chunk, sizes.tokens) * _SCORING_BYTES
        )
        return StageCost(
            matmuls.forward + forward + scoring,
            matmuls.forward + matmuls.backward + both,
            sweeps=chunks,
            scores=sizes.tokens * _SCORE_BYTES,
        )


class _PrecededHead(LossStage):
    """A head that runs one more stage before it, within its own use."""

    def __init__(self, first: Stage, *, head: HeadStage) -> None:
        self.first = first
        self.head = head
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
        first = self.first.cost(sizes)
        head = self.head.cost(sizes)
        forward = replace(first.forward, transient=2 * first.saved)  # Its input, and the gradient of that.
        backward = replace(first.backward, transient=0)
        return replace(head, forward=forward + head.forward, backward=forward + head.backward + backward)
