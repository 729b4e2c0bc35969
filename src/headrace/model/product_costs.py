"""What the products of `linear.py` cost."""

from collections.abc import Iterable
from typing import NamedTuple

from headrace.base.cost import Work, sequential
from headrace.kernels.arch import M_TILE
from headrace.model.sizes import Sizes
from headrace.model.weight import Weight


class Products(NamedTuple):
    forward: Work
    backward: Work


def _quantizing(weight: Weight, sizes: Sizes) -> Products:
    """Beside the 8-bit GEMMs: codes of the activations, and transposes of those and of the weight."""
    (heights, inputs), routed = weight.sides, weight.kind == "experts"
    outputs, experts = sum(heights), weight.shape[0] // sizes.expert_ranks if routed else 1
    matrices, rows = experts * outputs * inputs, sizes.slots if routed else sizes.tokens
    per_use = 0 if weight.narrow and weight.narrow.direct else matrices
    quantized = 0 if routed else sizes.tokens  # The experts' stages count their own.
    shared = round(matrices * weight.narrow.element_bytes) if weight.narrow and weight.shares_transpose else 0
    turning, bands = Work(traffic=2 * matrices, kernels=3, transient=matrices, transposed=shared), Work()
    if not weight.frozen:
        held = (rows + experts * M_TILE) * (inputs + outputs) + quantized * inputs
        bands = Work(traffic=2 * rows * (inputs + outputs) + quantized * inputs * 3, kernels=7, transient=held)

    def codes(width: int) -> Work:
        return Work(traffic=3 * (quantized * width + per_use), kernels=3, transient=quantized * width + per_use)

    if weight.transposed:
        return Products(codes(inputs) + turning, codes(outputs) + bands)
    return Products(codes(inputs), codes(outputs) + sequential([turning, bands]))


def cost_of_products(weights: Iterable[Weight], sizes: Sizes) -> Products:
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
