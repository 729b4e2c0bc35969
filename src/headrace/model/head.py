"""The last stage: final norm, head and cross-entropy, a chunk of tokens at a time."""

from itertools import pairwise

import torch

from headrace.kernels.dense import accumulate_product
from headrace.kernels.loss import cross_entropy
from headrace.kernels.norm import rms_norm, rms_norm_backward
from headrace.model.lora import declare
from headrace.model.spec import Lora, Spec
from headrace.model.stage import Batch, Flow, Gradients, Tally, Weight, Weights

# Every chunk adds to the whole gradient of the head, so smaller chunks cost bandwidth. Qwen3's get 4,096 tokens.
_MOST_TOKENS, _MOST_LOGITS = 4096, 5 << 27
_ALIGNMENT = 64


def chunk_size(spec: Spec) -> int:
    return min(_MOST_TOKENS, max(_MOST_LOGITS // spec.vocab_size // 256, 1) * 256)


class Head:
    def __init__(self, spec: Spec, embedding: Weight, lora: Lora | None, mtp: bool = False) -> None:
        self.spec = spec
        self.chunk = chunk_size(spec)
        # cuBLAS is several times slower on odd sizes, so the last few words of an odd vocabulary go apart.
        even = spec.vocab_size // _ALIGNMENT * _ALIGNMENT if spec.vocab_size % 8 else 0
        self.vocabulary = [slice(*ends) for ends in pairwise(sorted({0, even, spec.vocab_size}))]
        self.norm, layer = ("mtp_norm", spec.layers) if mtp else ("final_norm", None)
        norm = Weight(self.norm, layer, (spec.hidden_size,), "ones")
        self.weights = declare(lora, norm, Weight("head", None, embedding.shape, chain="dense"))
        if spec.tied_head:
            self.weights["head"] = embedding

    def loss(self, weights: Weights, gradients: Gradients | None, flow: Flow, batch: Batch, tally: Tally) -> Flow:
        spec, hidden, head = self.spec, flow["hidden"], weights["head"]
        x = rms_norm(hidden, weights[self.norm], spec.norm_eps)
        dx = torch.empty_like(x)
        weight = None if gradients is None else batch.target_weight
        # Zeros, because a CPU's bf16 product reads the padding behind a row, and NaN times 0 is NaN.
        buffer = x.new_zeros(min(self.chunk, len(x)), -(-len(head) // _ALIGNMENT) * _ALIGNMENT)
        for start in range(0, len(x), self.chunk):
            part = slice(start, start + self.chunk)
            logits = buffer[: len(x[part]), : len(head)]
            for words in self.vocabulary:
                accumulate_product(x[part], head[words].T, logits[:, words], accumulate=False)
            tally.loss.add_(cross_entropy(logits, batch.targets[part], spec.logit_scale, weight).sum())
            if gradients is not None:  # `logits` now holds their gradient.
                for words in self.vocabulary:
                    accumulate_product(logits[:, words], head[words], dx[part], accumulate=words.start > 0)
                if dhead := gradients.get("head"):
                    accumulate_product(logits.T, x[part], dhead.buffer, dhead.accumulate or start > 0)
        if gradients is None:
            return {}
        dhidden, dnorm = rms_norm_backward(dx, hidden, weights[self.norm], spec.norm_eps, None, self.norm in gradients)
        if dnorm is not None:
            gradients[self.norm].add(dnorm)
        return {"hidden": dhidden}
