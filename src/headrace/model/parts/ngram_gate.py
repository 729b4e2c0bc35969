"""Qwen4's per-layer embedding (PLE), which adds a token's n-gram embedding to the residual streams.

The embedding gives one value, and a key for each stream. A stream takes the value by how well it matches its key,
and then a dilated convolution of what it and its earlier tokens took.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import silu

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.norm import RMSNorm
from headrace.kernels.cache.entries import latest_entries, write_entries
from headrace.kernels.scan.causal_conv import MAX_KERNEL_SIZE
from headrace.model.core.autograd_stage import AutogradStage, Call
from headrace.model.core.batch import Batch
from headrace.model.core.cache import CacheShape
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.part import Part, Site, require
from headrace.model.core.stage import Stage
from headrace.model.core.weight import matrix, norm_weight
from headrace.model.parts.convolution import Convolve, conv_weight

_LEAST_MATCH = 1e-6  # Its square root has a finite slope.


@dataclass(frozen=True, kw_only=True)
class NgramGate(Part):
    width: int  # of the embedding
    streams: int
    kernel_size: int
    dilation: int
    eps: float

    reads = ("hidden", "ngrams")
    takes = ("ngrams",)
    branch_multiple = None  # Its convolution takes tokens by their distance in the sequence.

    def __post_init__(self) -> None:
        require(
            {f"`ple_conv_kernel_size` must be from 1 to {MAX_KERNEL_SIZE}": 1 <= self.kernel_size <= MAX_KERNEL_SIZE}
        )

    def stages(self, site: Site) -> list[Stage]:
        return [NgramGateStage(self, site)]


def _dilated_convolution(x: Tensor, weight: Tensor, dilation: int, batch: Batch) -> Tensor:
    """The causal convolution, on the tokens in an order that puts each next to the one `dilation` before it."""
    order = torch.cat(
        [torch.arange(first, len(x), dilation, device=x.device) for first in range(min(dilation, len(x)))]
    )
    positions = batch.positions.flatten().index_select(0, order) // dilation
    reordered = replace(batch, forest=batch.forest._replace(positions=positions[None]))
    convolved = Convolve.apply(x.index_select(0, order), weight, None, reordered)
    return torch.empty_like(convolved).index_copy_(0, order, convolved)


class NgramGateStage(AutogradStage):
    kind = "n-gram gate"
    cp_support = "needs all"
    inputs = ("hidden", "ngrams")
    takes = ("ngrams",)

    def __init__(self, part: NgramGate, site: Site) -> None:
        self.part = part
        layer = site.layer
        streams = part.streams * site.hidden_size
        super().__init__(
            matrix("ngram_key_value", layer, (streams, site.hidden_size), part.width),
            *(norm_weight(f"ngram_{x}_norm", layer, streams) for x in ("key", "query", "conv")),
            replace(conv_weight(layer, streams, part.kernel_size), role="ngram_taps", init="zeros"),
        )
        self._cached = CacheShape("n-gram inputs", layer, (streams,), latest=(part.kernel_size - 1) * part.dilation + 1)

    def cache_shapes(self, max_length: int) -> list[CacheShape]:
        return [self._cached]

    def decode_transient(self, sizes: Sizes, max_length: int) -> int:
        taps = self.weights["ngram_taps"]
        return sizes.of(taps.shape[0]) * (self._cached.latest or 0) + 2 * sizes.tokens * taps.size * FP32

    def _norm(self, call: Call, name: str, x: Tensor) -> Tensor:
        """Each of the streams [T, N * H] normed by itself."""
        return RMSNorm.apply(x, call.vector(f"ngram_{name}_norm").view(self.part.streams, -1), self.part.eps)

    def _convolve(self, call: Call, x: Tensor) -> Tensor:
        weight = call.vector("ngram_taps")[:, 0]
        if cache := call.batch.cache:
            ring = cache[self._cached.layer, self._cached.role]
            write_entries(x, ring, cache.places)
            if cache.decodes:
                return (latest_entries(ring, cache.places)[:, :: self.part.dilation] * weight.T).sum(1).to(x.dtype)
        return _dilated_convolution(x, weight, self.part.dilation, call.batch)

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        streams, embedded = inputs
        projected = call.project("ngram_key_value", embedded)
        keys, value = (x.contiguous() for x in projected.split(list(self.weights["ngram_key_value"].parts), 1))
        products = self._norm(call, "key", keys) * self._norm(call, "query", streams)
        match = products.unflatten(1, (self.part.streams, -1)).sum(2, keepdim=True).float() * value.shape[1] ** -0.5
        del projected, products
        gates = (match.abs().clamp(min=_LEAST_MATCH).sqrt() * match.sign()).sigmoid()
        taken = (gates.to(value.dtype) * value[:, None]).flatten(1)
        return streams + (taken + silu(self._convolve(call, self._norm(call, "conv", taken))))

    def cost(self, sizes: Sizes) -> StageCost:
        hidden = sizes.hidden
        streams = self.part.streams * hidden
        matmuls = matmul_cost(self.weights.values(), sizes)
        return StageCost(
            matmuls.forward + Work(traffic=29 * streams + 3 * hidden, kernels=35, transient=3 * streams),
            matmuls.backward + Work(traffic=45 * streams + 5 * hidden, kernels=60, transient=4 * streams),
            saved=7 * streams + hidden + sizes.of(self.part.width),
        )
