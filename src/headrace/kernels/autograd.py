"""Fused kernels as differentiable functions, for stages that are written as a plain forward."""

from typing import Any

import torch
from torch import Tensor

from headrace.kernels import norm, swiglu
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
