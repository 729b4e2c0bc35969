"""Fused kernels as differentiable functions, for stages that are written as a plain forward."""

from typing import Any

import torch
from torch import Tensor

from headrace.kernels import norm, swiglu


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return norm.rms_norm(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        return *norm.rms_norm_backward(dy[0].contiguous(), x, weight, ctx.eps, None, ctx.needs_input_grad[1]), None


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, form: swiglu.Activation) -> Tensor:
        ctx.save_for_backward(x)
        ctx.form = form
        return swiglu.swiglu(x, form=form)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None]:
        return swiglu.swiglu_backward(dy[0].contiguous(), ctx.saved_tensors[0], form=ctx.form)[0], None


def _turn(x: Tensor, turns: Tensor) -> Tensor:
    kept = x.shape[-1] - 2 * turns.shape[-1]
    pairs = torch.view_as_complex(x[..., kept:].float().contiguous().unflatten(-1, (-1, 2)))
    return torch.cat([x[..., :kept], torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)], -1)


class Turn(torch.autograd.Function):
    """Autograd's own backward would fill a tensor of the heads' size for each of the two slices."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, turns: Tensor) -> Tensor:
        ctx.turns = turns
        return _turn(x, turns)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None]:
        return _turn(dy[0], ctx.turns.conj()), None
