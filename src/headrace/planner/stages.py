"""What each kind of stage costs on one micro-batch. The counts follow the code in `model/` and `runtime/`.

Traffic here is that of activations in memory-bound kernels: a GEMM's is part of its efficiency. Rows are taken to be
full and to hold one document each, and routing to be balanced.
"""

import math
from dataclasses import replace

from headrace.model.build import Model
from headrace.model.head import chunk_size
from headrace.runtime.exchange import Budget, first_budget
from headrace.schedule.costs import StageCost, Work
from headrace.schedule.mesh import Mesh
from headrace.schedule.outline import StageOutline

FP32 = 4


class StageCosts:
    """A method for each kind of stage. Sizes are in bytes."""

    def __init__(self, model: Model, mesh: Mesh, rows: int, seq_len: int, element: int, masked: bool) -> None:
        self.spec = spec = model.spec
        self.mesh, self.seq_len, self.element, self.tokens = mesh, seq_len, element, rows * seq_len
        self.adapted, self.heads = model.lora is not None, 1 + bool(spec.mtp_loss_weight)
        self.chunk = min(chunk_size(spec), self.tokens)
        self.summed = self.tokens * spec.heads * spec.head_dim * FP32  # cuDNN's backward sums the gradient of q there.
        self.mask = self.tokens * seq_len * FP32 if masked and element == FP32 else 0
        self.row = spec.hidden_size * element
        self.hidden = self.tokens * self.row

        # Expert kernels work on the slots that are filled, in tensors that have the size of the budget.
        self.budget = Budget(self.tokens, self.tokens * spec.top_k)
        self.filled: float = self.budget.slots
        if mesh.ep > 1 and spec.moe_layers:
            self.budget = first_budget(self.tokens, mesh.ep, spec.experts, spec.top_k)
            self.filled *= mesh.ep * mesh.local_experts(spec.experts) / spec.experts
        self.received = mesh.ep * self.budget.message * self.row

    def of(self, stage: StageOutline) -> StageCost:
        cost: StageCost = getattr(self, stage.kind.replace("return", "return_").replace(" ", "_"))(stage)
        return self._adapted(stage, cost) if self.adapted and stage.weights else cost

    def _adapted(self, stage: StageOutline, cost: StageCost) -> StageCost:
        """Frozen weights spare one of backward's two products. An adapter's thin products only stream activations."""
        forward, backward = cost.forward, cost.backward
        backward = replace(backward, dense=backward.dense - forward.dense, grouped=backward.grouped - forward.grouped)
        for weight in stage.trained:
            # A passes over the projection's input, and B over its output. An expert's B is part of the large product.
            width = max(weight.shape[-2:]) * self.element
            size, fused = width * (self.filled if weight.is_expert else self.tokens), weight.is_expert
            passes = (1, 1 if fused else 3) if weight.name.endswith("_a") else (0 if fused else 2, 2)
            forward = replace(forward, traffic=forward.traffic + passes[0] * size, kernels=forward.kernels + 1)
            backward = replace(backward, traffic=backward.traffic + passes[1] * size, kernels=backward.kernels + 2)
        return replace(cost, forward=forward, backward=backward)

    def _gemms(self, stage: StageOutline) -> int:
        """The forward FLOPs of taking every token through each of the stage's matrices."""
        large = [weight for weight in stage.weights if weight.frozen or not self.adapted]  # Adapters are counted apart.
        matrices = [weight for weight in large if len(weight.shape) == 2 and weight.dtype is None]
        return 2 * self.tokens * sum(math.prod(weight.shape) for weight in matrices)

    def _keys(self, stage: StageOutline) -> float:
        """That a query sees, on average."""
        window = min(self.spec.windows[stage.block - 1] or self.seq_len, self.seq_len)
        return window - window * (window - 1) / (2 * self.seq_len)

    def embedding(self, stage: StageOutline) -> StageCost:
        angles = self.tokens * (self.spec.rotary_dim or self.spec.head_dim) * FP32
        forward = Work(traffic=2 * self.hidden + 4 * angles, kernels=9, transient=self.hidden)
        backward = Work(traffic=3 * self.hidden, kernels=8, transient=self.hidden * self.spec.streams)
        return StageCost(forward, backward, saved=angles + self.hidden * (self.heads - 1))

    def attention(self, stage: StageOutline) -> StageCost:
        spec, hidden, gemms = self.spec, self.hidden, self._gemms(stage)
        q, k = (self.tokens * heads * spec.head_dim * self.element for heads in (spec.heads, spec.kv_heads))
        qkv = q + 2 * k
        scores = 4 * self.tokens * self._keys(stage) * spec.heads * spec.head_dim
        masked = self.mask and self.mask + 2 * q  # With a mask, k and v are repeated for each head.
        return StageCost(
            Work(
                dense=gemms,
                attention=scores,
                traffic=4 * hidden + 2 * (q + k),
                kernels=7,
                transient=max(hidden, q + k + masked),
            ),
            Work(
                dense=2 * gemms,
                attention=2 * scores,
                traffic=6 * hidden + 5 * (q + k) + 2 * k,
                kernels=20,
                # In the attention kernel, which sums the gradient of q in fp32; or at the end.
                transient=max(hidden + q + (q + k) + self.summed + qkv + masked, 4 * hidden + qkv),
            ),
            # The input, the projection, and the result with its log-sum-exp.
            saved=hidden + qkv + q + self.tokens * spec.heads * FP32,
        )

    def latent_attention(self, stage: StageOutline) -> StageCost:
        spec, hidden, gemms, rows = self.spec, self.hidden, self._gemms(stage), self.tokens * self.element
        assert spec.latent is not None
        q, v = rows * spec.heads * spec.head_dim, rows * spec.heads * spec.latent.value_dim
        latents = 2 * rows * (spec.latent.key_value_rank + (spec.latent.query_rank or 0))
        scores = 2 * self.tokens * self._keys(stage) * spec.heads * (spec.head_dim + spec.latent.value_dim)
        return StageCost(
            Work(
                dense=gemms,
                attention=scores,
                traffic=4 * hidden + 2 * (q + v),
                kernels=11,
                transient=hidden + v + self.mask,
            ),
            Work(
                dense=2 * gemms,
                attention=2 * scores,
                traffic=4 * hidden + 3 * (q + v),
                kernels=22,
                transient=hidden + self.summed + 2 * (q + v) + self.mask,
            ),
            saved=2 * hidden + latents + 2 * (q + v) + self.tokens * spec.heads * FP32,
        )

    def mtp_input(self, stage: StageOutline) -> StageCost:
        hidden, streams, gemms = self.hidden, self.hidden * self.spec.streams, self._gemms(stage)
        gemms = gemms * (1 + self.spec.streams) // 2
        return StageCost(
            Work(dense=gemms, traffic=8 * hidden + 4 * streams, kernels=10, transient=2 * streams),
            Work(dense=2 * gemms, traffic=8 * hidden + 8 * streams, kernels=20, transient=2 * hidden + 4 * streams),
            saved=3 * hidden + 3 * streams,
        )

    def router(self, stage: StageOutline) -> StageCost:
        hidden, gemms, logits = self.hidden, self._gemms(stage), self.tokens * self.spec.experts * FP32
        choices = 4 * self.tokens * self.spec.top_k * FP32
        return StageCost(
            Work(dense=gemms, traffic=2 * hidden + 2 * logits, kernels=10),
            Work(dense=2 * gemms, traffic=6 * hidden + 2 * logits, kernels=8, transient=3 * hidden + logits),
            saved=2 * hidden + logits + choices,
            choice=choices,
            recompute=Work(dense=gemms, traffic=2 * hidden, kernels=2),  # It keeps its choice.
        )

    def _feed_forward(self, stage: StageOutline, width: int, inputs: int) -> StageCost:
        hidden, gemms, narrow = self.hidden, self._gemms(stage), self.tokens * width * self.element
        # Autograd returns the weights' gradients before they are added to their buffers.
        gradients = sum(math.prod(weight.shape) for weight in stage.trained) * self.element
        return StageCost(
            Work(dense=gemms, traffic=5 * hidden + 3 * narrow, kernels=6, transient=2 * hidden),
            Work(
                dense=2 * gemms,
                traffic=6 * hidden + 5 * narrow + 2 * gradients,
                kernels=12,
                transient=2 * hidden + (3 if self.adapted else 2) * narrow + gradients,  # A saved one is freed first.
            ),
            saved=inputs * hidden + (2 if self.adapted else 3) * narrow,
        )

    def mlp(self, stage: StageOutline) -> StageCost:
        return self._feed_forward(stage, self.spec.dense_width, inputs=2 - self.adapted)

    def shared_expert(self, stage: StageOutline) -> StageCost:
        return self._feed_forward(stage, self.spec.shared_expert_width or 0, inputs=1 + self.spec.shared_expert_gate)

    def fc1(self, stage: StageOutline) -> StageCost:
        spec, slots = self.spec, self.budget.slots
        flops = 4 * self.filled * spec.expert_width * spec.hidden_size
        wide = 2 * slots * spec.expert_width * self.element
        return StageCost(
            Work(grouped=flops, kernels=1, transient=wide),
            Work(
                grouped=2 * flops,
                traffic=self.filled * self.row + self.received,
                kernels=3,
                transient=self.hidden + wide + slots * self.row + self.received + self._exchanged,
            ),
            saved=self._exchanged,  # Without an exchange, its input is what the router has saved.
        )

    def fc2(self, stage: StageOutline) -> StageCost:
        spec, slots, hidden = self.spec, self.budget.slots, self.hidden
        flops, narrow = 2 * self.filled * spec.expert_width * spec.hidden_size, spec.expert_width * self.element
        return StageCost(
            Work(
                grouped=flops,
                traffic=self.filled * (3 * narrow + self.row) + (self._exchanged or 2 * hidden),
                kernels=3,
                transient=slots * self.row + max(slots * narrow, self.received),
            ),
            Work(
                grouped=2 * flops,
                traffic=6 * self.filled * narrow,
                kernels=3,
                transient=hidden + self._exchanged + 3 * slots * narrow,
            ),
            saved=2 * slots * narrow,
            saving_only=Work(),
        )

    @property
    def _exchanged(self) -> int:
        return self.received if self.mesh.ep > 1 else 0

    def _exchange(self) -> Work:
        """Spreading rows to the ranks that have their experts, or collecting them."""
        rows = self.budget.message * self.row
        return Work(traffic=2 * self.received, kernels=1, transient=self.hidden + 2 * self.received, messages=(rows,))

    def dispatch(self, stage: StageOutline) -> StageCost:
        rows, gates = self._exchange(), self.budget.message * self.spec.top_k * FP32
        routing = self.mesh.ep * gates + 2 * self.budget.slots * FP32
        return StageCost(
            replace(rows, kernels=60, messages=(2 * gates, *rows.messages)),  # Expert numbers travel with the gates.
            replace(rows, kernels=12, messages=(gates, *rows.messages)),
            saved=routing,
            choice=routing,
            recompute=rows,
        )

    def return_(self, stage: StageOutline) -> StageCost:
        return StageCost(self._exchange(), self._exchange())

    def head(self, stage: StageOutline) -> StageCost:
        """With MTP, it runs twice."""
        hidden, gemms, chunks = self.hidden * self.heads, self._gemms(stage) * self.heads, self.passes(stage)
        logits = self.spec.vocab_size * self.element
        forward = Work(
            dense=gemms,
            traffic=2 * hidden + self.heads * self.tokens * logits,
            kernels=1 + 4 * chunks,
            transient=3 * hidden + self.chunk * logits,
        )
        both = Work(
            dense=3 * gemms,
            traffic=5 * hidden + 3 * self.heads * self.tokens * logits,
            kernels=4 + 6 * chunks,
            transient=4 * hidden + self.chunk * logits,
        )
        return StageCost(forward, both)

    def passes(self, stage: StageOutline) -> int:
        """How often one use goes over the stage's weights."""
        return {"embedding": 0, "head": self.heads * -(-self.tokens // self.chunk)}.get(stage.name, 1)
