"""Fused kernels as differentiable functions, for stages that are written as a plain forward."""

from typing import Any

import torch
from torch import Tensor

from headrace.kernels import norm, swiglu
from headrace.kernels.rope import norm_rope
from headrace.kernels.scaled import Operand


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
        swiglu.write_swiglu(x, None, None, form, Operand(y := x.new_empty(len(x), x.shape[1] // form.inputs)))
        return y

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        swiglu.swiglu_backward(
            dy[0].contiguous(), x, None, None, ctx.form, Operand(dx := torch.empty_like(x)), Operand()
        )
        return dx, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    ends = x.detach().view(len(x), -1, x.shape[-1])[..., x.shape[-1] - 2 * cos.shape[1] :]
    ends.copy_(norm_rope(ends, None, cos, sin, 0.0, None, interleaved=True))
    return x.detach()


class Turn(torch.autograd.Function):
    """RoPE on the neighbouring pairs that end each head, in place. Nothing else may need x, or the result's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _turn(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return _turn(dy[0].contiguous(), cos, -sin), None, None
