"""Qwen4's gated residual streams [T, N * H]: reading a layer's input from them, and adding its output to them."""

import torch
from torch import Tensor

from headrace.kernels.basic.norm import normalize
from headrace.kernels.selection import kernel


@kernel
def gated_mean(normed: Tensor, logits: Tensor, count: int) -> Tensor:
    """The mean [T, H] of `count` normed streams, in which each value has the sigmoid of its logit for a gate."""
    return (normed.float() * logits.float().sigmoid()).unflatten(1, (count, -1)).mean(1).to(normed.dtype)


@kernel
def gated_mean_backward(
    dy: Tensor, streams: Tensor, weight: Tensor, eps: float, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Norms the streams again, by `weight` [N, H], and returns them and their gradient. `logits` become their own."""
    normed = normalize(streams.float().unflatten(1, weight.shape), weight.float(), eps).flatten(1)
    gates = logits.float().sigmoid()
    dnormed = dy.float().repeat(1, len(weight)) * gates / len(weight)
    logits.copy_(dnormed * normed * (1 - gates))
    return normed.to(streams.dtype), dnormed.to(streams.dtype)


@kernel
def inject(streams: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    """The streams, each with y [T, H] added by its own gate. `gates` are [T, N] in fp32."""
    return (streams.float() + (gates[:, :, None] * y.float()[:, None]).flatten(1)).to(streams.dtype)


@kernel
def inject_backward(dstreams: Tensor, y: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of y and of the gates. That of the streams passes unchanged."""
    by_stream = dstreams.float().unflatten(1, (gates.shape[1], -1))
    return (by_stream * gates[:, :, None]).sum(1).to(y.dtype), torch.linalg.vecdot(by_stream, y.float()[:, None])
