"""What a stage reckons its cost from.

Traffic is that of activations in memory-bound kernels: a GEMM's is part of its efficiency. Rows are taken to be full
and to hold one document each, and routing to be balanced.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from headrace.base.cost import Work, sequential
from headrace.kernels.arch import M_TILE
from headrace.model.core.context_parallel import HALO, kv_replicas, local_seq_len
from headrace.model.core.weight import Weight

FP32 = 4


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Of one micro-batch on one rank."""

    sequences: int
    seq_len: int
    hidden_size: int
    element: int  # bytes
    masked: bool  # Whether attention takes a mask, as on a CPU.
    cp_size: int = 1  # ranks that a row spans

    # Expert kernels work on the slots that are filled, in tensors that have the size of the budget.
    slots: int
    filled: float
    top_k: int
    expert_ranks: int
    message: int  # tokens to each of those ranks
    sent: float  # those of them that cross a link

    def sliced(self, count: int) -> "Sizes":
        """Of one slice of the tokens, for token-wise stages that exchange nothing."""
        tokens = -(-self.tokens // count)
        slots = tokens * self.top_k
        return replace(self, sequences=1, seq_len=tokens, cp_size=1, slots=slots, filled=slots, message=tokens)

    @property
    def tokens(self) -> int:
        return self.sequences * local_seq_len(self.seq_len, self.cp_size)

    def of(self, width: int) -> int:
        """The bytes of [T, width]."""
        return self.tokens * width * self.element

    def own_heads(self, heads: int) -> int:
        """As many as give this rank's work on its own tokens. Where rows span ranks, those may be padded."""
        return heads + -heads % self.cp_size

    def own_keys(self, heads: int, groups: int) -> int:
        """Likewise, of the keys that groups of heads share."""
        return self.own_heads(groups * kv_replicas(heads, groups, self.cp_size))

    def all_to_all_cost(self, *widths: int) -> Work:
        """Tensors [T, width], whose tokens are traded for heads or back. Each is copied before and after."""
        if self.cp_size == 1:
            return Work()
        sizes = [self.of(width) for width in widths]
        messages = tuple(size // self.cp_size for size in sizes)
        return Work(traffic=4 * sum(sizes), kernels=2 * len(sizes), transient=2 * max(sizes), messages=messages)

    def halo(self, width: int, times: int = 1) -> Work:
        """A copy of [T, width] with a few tokens from the neighbours, and one without."""
        if self.cp_size == 1:
            return Work()
        size, message = self.of(width) * times, self.sequences * HALO * width * self.element
        return Work(traffic=4 * size, kernels=4 * times, transient=2 * size, messages=(message,) * times)

    @property
    def row(self) -> int:
        return self.hidden_size * self.element

    @property
    def hidden(self) -> int:
        return self.of(self.hidden_size)

    @property
    def mask(self) -> int:
        return self.tokens * self.seq_len * FP32 if self.masked and self.element == FP32 else 0

    @property
    def received(self) -> int:
        """The bytes of the tokens that this rank's experts get."""
        return self.expert_ranks * self.message * self.row

    @property
    def exchanged(self) -> int:
        """Those, if they are a copy."""
        return self.received if self.expert_ranks > 1 else 0


class Products(NamedTuple):
    forward: Work
    backward: Work


def _quantizing(weight: Weight, sizes: Sizes) -> Products:
    """Beside the 8-bit GEMMs: codes of the activations, and transposes of those and of the weight."""
    (heights, inputs), routed = weight.sides, weight.kind == "experts"
    outputs, experts = sum(heights), weight.shape[0] // sizes.expert_ranks if routed else 1
    matrices, rows = experts * outputs * inputs, sizes.slots if routed else sizes.tokens
    per_use = 0 if weight.quant and weight.quant.direct else matrices
    quantized = 0 if routed else sizes.tokens  # The experts' stages count their own.
    shared = round(matrices * weight.quant.element_bytes) if weight.quant and weight.shares_transpose else 0
    turning, bands = Work(traffic=2 * matrices, kernels=3, transient=matrices, transposed=shared), Work()
    if not weight.frozen:
        held = (rows + experts * M_TILE) * (inputs + outputs) + quantized * inputs
        bands = Work(traffic=2 * rows * (inputs + outputs) + quantized * inputs * 3, kernels=7, transient=held)

    def codes(width: int) -> Work:
        return Work(traffic=3 * (quantized * width + per_use), kernels=3, transient=quantized * width + per_use)

    if weight.transposed:
        return Products(codes(inputs) + turning, codes(outputs) + bands)
    return Products(codes(inputs), codes(outputs) + sequential([turning, bands]))


def matmul_cost(weights: Iterable[Weight], sizes: Sizes) -> Products:
    """Of taking each token through each matrix, and each slot through its expert. Other weights count nothing."""
    weights = list(weights)
    thin = {x.role for weight in weights if weight.adapter for x in (weight.adapter.a, weight.adapter.b)}
    forward = backward = Work()
    for weight in weights:
        if weight.kind not in ("matrix", "table", "experts") or weight.role in thin:
            continue
        routed = weight.kind == "experts"
        rows = sizes.filled if routed else sizes.tokens
        flops = 2 * rows * weight.shape[-2] * weight.shape[-1]
        product = Work(fp8=flops) if weight.matmul else Work(grouped=flops) if routed else Work(dense=flops)
        forward += product
        backward += product if weight.frozen else product + product
        if adapter := weight.adapter:
            # Thin products only stream activations. For experts, the second of each pair is part of the large one.
            inputs, outputs = (rows * sizes.element * width for width in (adapter.a.shape[-1], adapter.b.shape[-2]))
            forward += Work(traffic=inputs + (0 if routed else 2 * outputs), kernels=2)
            backward += Work(traffic=(1 if routed else 3) * inputs + 2 * outputs, kernels=4)
    eights = [_quantizing(weight, sizes) for weight in weights if weight.matmul]
    forward, backward = (
        forward + sequential(x.forward for x in eights),
        backward + sequential(x.backward for x in eights),
    )
    masks = [sizes.tokens * x.shape[1] for x in weights if x.adapter and x.adapter.dropout]
    # An element takes 4 bytes of noise and one of the mask. One mask is held at a time.
    drawing = Work(traffic=9 * sum(masks), kernels=20 * len(masks), transient=5 * max(masks, default=0))
    masking = Work(traffic=(1 + 4 * sizes.element) * sum(masks), kernels=2 * len(masks))
    return Products(forward + drawing + masking, backward + drawing + masking + masking)
