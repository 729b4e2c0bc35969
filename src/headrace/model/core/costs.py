"""The sizes from which a stage estimates its cost, and the cost of its linear layers.

Traffic is that of activations in memory-bound kernels: a GEMM's is part of its efficiency. Sequences are taken to be
full and to hold one document each, and routing to be balanced.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from headrace.base.cost import Work, sequential
from headrace.kernels.arch import M_TILE
from headrace.kernels.moe.lora_backward import MAX_ONE_PASS_RANK
from headrace.model.core.context_parallel import HALO, kv_replicas, local_seq_len
from headrace.model.core.weight import Weight

FP32 = 4
_FP4_SLOWDOWN = 1.25  # of a bf16 GEMM that dequantises its weight


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The sizes of one micro-batch on one rank."""

    sequences: int
    seq_len: int
    hidden_size: int
    element: int  # bytes of an activation's element
    masked: bool  # Whether attention takes a mask, as on a CPU.
    cp_size: int = 1  # ranks that share a sequence
    forks: bool = False  # Whether the sequences may hold branches of prefix trees.

    # Expert kernels work on the slots that are filled, in tensors that are sized for the capacity. A slot holds
    # one token for one of its experts.
    slots: int
    filled: float
    top_k: int
    ep_size: int
    message: int  # tokens to each of those ranks
    sent: float  # those of them that cross a link

    def sliced(self, count: int) -> "Sizes":
        """The sizes of one slice of the tokens, for token-wise stages that do not communicate."""
        tokens = -(-self.tokens // count)
        slots = tokens * self.top_k
        return replace(self, sequences=1, seq_len=tokens, cp_size=1, slots=slots, filled=slots, message=tokens)

    @property
    def tokens(self) -> int:
        return self.sequences * local_seq_len(self.seq_len, self.cp_size)

    def of(self, width: int) -> int:
        """The bytes of [T, width]."""
        return self.tokens * width * self.element

    def local_heads(self, heads: int) -> int:
        """The heads that give this rank's work when counted on its own tokens. Context parallelism may pad them."""
        return heads + -heads % self.cp_size

    def local_kv_heads(self, heads: int, kv_heads: int) -> int:
        """The same as `local_heads` for KV heads, which context parallelism may also replicate."""
        return self.local_heads(kv_heads * kv_replicas(heads, kv_heads, self.cp_size))

    def all_to_all_cost(self, *widths: int) -> Work:
        """The cost of the Ulysses all-to-alls of tensors [T, width]. Each is copied before and after."""
        if self.cp_size == 1:
            return Work()
        sizes = [self.of(width) for width in widths]
        messages = tuple(size // self.cp_size for size in sizes)
        return Work(traffic=4 * sum(sizes), kernels=2 * len(sizes), transient=2 * max(sizes), messages=messages)

    def all_gather_cost(self, width: int) -> Work:
        """The cost of gathering a tensor [T, width] from all ranks that share its sequences, or of the reverse."""
        if self.cp_size == 1:
            return Work()
        whole = self.cp_size * self.of(width)
        return Work(traffic=4 * whole, kernels=2, transient=2 * whole, messages=(self.of(width),))

    def conv_exchange_cost(self, width: int, backward: bool = False) -> Work:
        """The cost that context parallelism adds to a convolution: copies with a halo, or with forks all-to-alls."""
        if self.cp_size == 1:
            return Work()
        times = 1 + backward
        if self.forks:
            return self.all_to_all_cost(*[width] * (times + 1)) + Work(transient=self.of(width) * backward)
        size = self.of(width) * times
        message = self.sequences * HALO * width * self.element
        return Work(traffic=4 * size, kernels=4 * times, transient=2 * size, messages=(message,) * times)

    @property
    def token_bytes(self) -> int:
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
        return self.ep_size * self.message * self.token_bytes

    @property
    def exchanged(self) -> int:
        """The same as `received` under expert parallelism, where those tokens are a copy, and otherwise 0."""
        return self.received if self.ep_size > 1 else 0


class MatmulCost(NamedTuple):
    forward: Work
    backward: Work


def _quantize_cost(weight: Weight, sizes: Sizes) -> MatmulCost:
    """The work around FP8 GEMMs: quantising the activations, and transposing those and the weight."""
    heights, inputs = weight.sides
    routed = weight.kind == "experts"
    outputs = sum(heights)
    experts = weight.shape[0] // sizes.ep_size if routed else 1
    matrices = experts * outputs * inputs
    rows = sizes.slots if routed else sizes.tokens
    per_use = 0 if weight.quant and weight.quant.direct else matrices
    quantized = 0 if routed else sizes.tokens  # The experts' stages count their own.
    shared = round(matrices * weight.quant.element_bytes) if weight.quant and weight.shares_transpose else 0
    transposing = Work(traffic=2 * matrices, kernels=3, transient=matrices, transposed=shared)
    wgrad = Work()
    if not weight.frozen:
        held = (rows + experts * M_TILE) * (inputs + outputs) + quantized * inputs
        wgrad = Work(traffic=2 * rows * (inputs + outputs) + quantized * inputs * 3, kernels=7, transient=held)

    def quantizing(width: int) -> Work:
        return Work(traffic=3 * (quantized * width + per_use), kernels=3, transient=quantized * width + per_use)

    if weight.quant and weight.in_4_bits:
        requantizing = Work(traffic=matrices * (weight.quant.element_bytes + 1), kernels=5, transient=matrices)
        return MatmulCost(requantizing, requantizing)
    if weight.transposed:
        return MatmulCost(quantizing(inputs) + transposing, quantizing(outputs) + wgrad)
    return MatmulCost(quantizing(inputs), quantizing(outputs) + sequential([transposing, wgrad]))


def matmul_cost(weights: Iterable[Weight], sizes: Sizes) -> MatmulCost:
    """The cost of taking each token through each matrix, and each slot through its expert. Other weights are free."""
    weights = list(weights)
    lora_roles = {x.role for weight in weights if weight.adapter for x in (weight.adapter.a, weight.adapter.b)}
    forward = Work()
    backward = Work()
    for weight in weights:
        if weight.kind not in ("matrix", "table", "experts") or weight.role in lora_roles:
            continue
        routed = weight.kind == "experts"
        rows = sizes.filled if routed else sizes.tokens
        flops = 2 * rows * weight.shape[-2] * weight.shape[-1]
        matmul = Work(fp8=flops) if weight.matmul else Work(grouped=flops) if routed else Work(dense=flops)
        if weight.quant and weight.in_4_bits and not weight.matmul:
            scales = weight.size // sizes.ep_size // weight.quant.format.block * sizes.element
            matmul = Work(grouped=flops * _FP4_SLOWDOWN, traffic=1.5 * scales, kernels=1, transient=scales)
        forward += matmul
        backward += matmul if weight.frozen else matmul + matmul
        if adapter := weight.adapter:
            # LoRA's matmuls are bound by their traffic. The second of each pair is fused into the GEMM, as on Hopper.
            inputs, outputs = (rows * sizes.element * width for width in (adapter.a.shape[-1], adapter.b.shape[-2]))
            forward += Work(traffic=inputs, kernels=2)
            passes = 1.3 if adapter.rank <= MAX_ONE_PASS_RANK else 2  # over dy, with its partial sums
            backward += Work(traffic=inputs + passes * outputs, kernels=4)
    quantize_costs = [_quantize_cost(weight, sizes) for weight in weights if weight.matmul]
    forward += sequential(x.forward for x in quantize_costs)
    backward += sequential(x.backward for x in quantize_costs)
    masks = [sizes.tokens * x.shape[1] for x in weights if x.adapter and x.adapter.dropout]
    # An element takes 4 bytes of noise and one of the mask. One mask is held at a time.
    drawing = Work(traffic=9 * sum(masks), kernels=20 * len(masks), transient=5 * max(masks, default=0))
    masking = Work(traffic=(1 + 4 * sizes.element) * sum(masks), kernels=2 * len(masks))
    return MatmulCost(forward + drawing + masking, backward + drawing + masking + masking)
