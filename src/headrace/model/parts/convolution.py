"""A gated short convolution, which LFM2 has in place of most attention layers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.base.matrices import Band
from headrace.kernels.scan.causal_conv import MAX_KERNEL_SIZE, ConvEpilogue
from headrace.model.core.autograd_stage import AutogradStage, Call
from headrace.model.core.batch import Batch
from headrace.model.core.cache import CacheShape
from headrace.model.core.cached_ops import convolve_cached
from headrace.model.core.costs import Sizes, matmul_cost
from headrace.model.core.part import Part, Site, require
from headrace.model.core.sequence_ops import convolve, convolve_backward
from headrace.model.core.stage import Stage
from headrace.model.core.weight import Weight, bias, matrix, norm_weight


def conv_weight(layer: int | None, channels: int, kernel_size: int) -> Weight:
    """A convolution's weight, in the shape of torch's depthwise `Conv1d`."""
    return Weight("taps", layer, (channels, 1, kernel_size), "vector", decays=True)


def require_kernel_size(kernel_size: int) -> None:
    require({f"A convolution must have from 1 to {MAX_KERNEL_SIZE} taps": 1 <= kernel_size <= MAX_KERNEL_SIZE})


@dataclass(frozen=True, kw_only=True)
class GatedConvolution(Part):
    kernel_size: int
    eps: float
    biases: bool = False

    section = "attention"

    def __post_init__(self) -> None:
        require_kernel_size(self.kernel_size)

    def stages(self, site: Site) -> list[Stage]:
        return [GatedConvolutionStage(self, site)]


class Convolve(torch.autograd.Function):
    """The short convolution without an epilogue, for autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.batch = batch
        return convolve(x, weight, bias, batch, ConvEpilogue())

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        x, weight, bias = ctx.saved_tensors
        dx = torch.empty_like(x)
        trained = ctx.needs_input_grad[1]
        gradients = convolve_backward(dy[0].contiguous(), x, weight, bias, ctx.batch, ConvEpilogue(), dx, trained)
        dweight, dbias = gradients or (None, None)
        return dx, dweight, None if bias is None else dbias, None


class GatedConvolutionStage(AutogradStage):
    kind = "convolution"
    cp_support = "exchanges"

    def __init__(self, part: GatedConvolution, site: Site) -> None:
        self.part = part
        layer = site.layer
        size = site.hidden_size
        weights = [
            matrix("mixer_in", layer, 3 * size, size, bands=(Band((size,) * 3),), adaptable=True),
            conv_weight(layer, size, part.kernel_size),
            matrix("mixer_out", layer, size, size, adaptable=True),
        ]
        self._cached = CacheShape("conv inputs", layer, (size,), latest=part.kernel_size)
        biases = map(bias, weights) if part.biases else ()
        super().__init__(norm_weight("attention_norm", layer, size), *weights, *biases)

    def cache_shapes(self, max_length: int) -> list[CacheShape]:
        return [self._cached]

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        (hidden,) = inputs
        b, c, x = call.project("mixer_in", call.norm("attention_norm", hidden, self.part.eps)).chunk(3, 1)
        conv_bias = call.vector("taps_bias") if self.part.biases else None
        operands = (b * x, call.vector("taps")[:, 0], conv_bias, call.batch)
        if call.batch.cache:
            convolved = convolve_cached(*operands, ConvEpilogue(), self._cached)
        else:
            convolved = Convolve.apply(*operands)
        return hidden + call.project("mixer_out", c * convolved)

    def cost(self, sizes: Sizes) -> StageCost:
        hidden = sizes.hidden
        matmuls = matmul_cost(self.weights.values(), sizes)
        return StageCost(
            matmuls.forward
            + Work(traffic=13 * hidden, kernels=8, transient=2 * hidden)
            + sizes.conv_exchange_cost(sizes.hidden_size),
            matmuls.backward
            + Work(traffic=30 * hidden, kernels=18 + sizes.forks, transient=5 * hidden)
            + sizes.conv_exchange_cost(sizes.hidden_size, backward=True),
            saved=8 * hidden,
        )
