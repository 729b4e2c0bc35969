"""RMSNorm, computed in fp32 and rounded once."""

import torch
from torch import Tensor

from headrace.kernels.dispatch import kernel
from headrace.kernels.pullback import vjp


def normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The differentiable fp32 definition, over the last axis."""
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


@kernel
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x [T, H], weight [H]."""
    return normalize(x.float(), weight.float(), eps).to(x.dtype)


@kernel
def rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, trained: bool = True
) -> tuple[Tensor, Tensor | None]:
    """The gradient of x, plus the gradient that bypassed the norm in `residual`; and a `trained` weight's, in fp32."""
    _, pullback = vjp(lambda x, weight: normalize(x, weight, eps), x.float(), weight.float())
    dx, dweight = pullback(dy.float())
    return (dx if residual is None else dx + residual).to(x.dtype), dweight if trained else None
