"""The last stage: final norm, head and cross-entropy, a chunk of tokens at a time."""

import torch
from torch import Tensor

from headrace.kernels.dense import accumulate_product
from headrace.kernels.loss import cross_entropy
from headrace.kernels.norm import rms_norm, rms_norm_backward
from headrace.model.spec import Spec
from headrace.model.stage import Batch, Flow, Gradients, Tally, Weight, Weights

# Every chunk adds to the whole gradient of the head, so smaller chunks cost bandwidth.
_MOST_TOKENS, _MOST_LOGITS = 4096, 1 << 29


class Head:
    def __init__(self, spec: Spec, embedding: Weight) -> None:
        self.spec = spec
        self.chunk = min(_MOST_TOKENS, max(_MOST_LOGITS // spec.vocab_size // 256, 1) * 256)
        self.weights = {
            "final_norm": Weight("final_norm", None, (spec.hidden_size,), "ones"),
            "head": embedding if spec.tied_head else Weight("head", None, embedding.shape),
        }

    def _project(self, x: Tensor, head: Tensor) -> Tensor:
        # Aligned rows keep cuBLAS and the loss on their fast paths when the vocabulary is odd.
        logits = x.new_empty(len(x), -(-len(head) // 64) * 64)[:, : len(head)]
        return logits.addmm_(x, head.T, beta=0)

    def loss(self, weights: Weights, gradients: Gradients | None, flow: Flow, batch: Batch, tally: Tally) -> Flow:
        spec, hidden, head = self.spec, flow["hidden"], weights["head"]
        x = rms_norm(hidden, weights["final_norm"], spec.norm_eps)
        dx = torch.empty_like(x)
        weight = None if gradients is None else batch.target_weight
        for start in range(0, len(x), self.chunk):
            part = slice(start, start + self.chunk)
            logits = self._project(x[part], head)
            tally.loss.add_(cross_entropy(logits, batch.targets[part], spec.logit_scale, weight).sum())
            if gradients is not None:  # `logits` now holds their gradient.
                torch.mm(logits, head, out=dx[part])
                accumulate_product(
                    logits.T, x[part], gradients["head"].buffer, gradients["head"].accumulate or start > 0
                )
            del logits
        if gradients is None:
            return {}
        dhidden, dnorm = rms_norm_backward(dx, hidden, weights["final_norm"], spec.norm_eps)
        gradients["final_norm"].add(dnorm)
        return {"hidden": dhidden}
