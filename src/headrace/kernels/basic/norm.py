"""RMSNorm, computed in fp32 and rounded once."""

from typing import Any

import torch
from torch import Tensor

from headrace.kernels.quant.fp8 import Operand
from headrace.kernels.selection import kernel, vjp


def normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The differentiable fp32 definition, over the last axis."""
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return normalize(x.unflatten(-1, weight.shape), weight, eps).view(x.shape)


@kernel
def rms_norm_into(x: Tensor, weight: Tensor, eps: float, y: Operand) -> None:
    """Writes the RMSNorm of x [T, H], times weight [H], to y. A weight [N, H] norms each stream of x [T, N * H]."""
    y.write(_rms_norm(x.float(), weight.float(), eps))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y = torch.empty_like(x)
    rms_norm_into(x, weight, eps, Operand(y))
    return y


@kernel
def rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, trained: bool = True
) -> tuple[Tensor, Tensor | None]:
    """The gradient of x, plus the gradient that bypassed the norm in `residual`; and a `trained` weight's.

    The weight's is left as partial sums in fp32, for `sum_rows`.
    """
    _, pullback = vjp(lambda x, weight: _rms_norm(x, weight, eps), x.float(), weight.float())
    dx, dweight = pullback(dy.float())
    return (dx if residual is None else dx + residual).to(x.dtype), dweight.view(1, -1) if trained else None


@kernel
def sum_rows(x: Tensor, out: Tensor, accumulate: bool) -> None:
    """Writes, or adds, the sum of the few rows of x [P, N] to the N elements of `out`."""
    total = x.sum(0).view(out.shape)
    out.copy_(out + total if accumulate else total)


class RMSNorm(torch.autograd.Function):
    """`rms_norm` for autograd, in stages that are written as a plain forward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return rms_norm(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        dx, partials = rms_norm_backward(dy[0].contiguous(), x, weight, ctx.eps, None, ctx.needs_input_grad[1])
        if partials is None:
            return dx, None, None
        dweight = partials.new_empty(weight.shape)
        sum_rows(partials, dweight, accumulate=False)
        return dx, dweight, None
