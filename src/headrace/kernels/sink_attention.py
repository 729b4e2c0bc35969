"""Attention with sinks, through cuDNN, which knows nothing of them. Tensors are [T, heads, D].

A fused backward rebuilds the probabilities from the log-sum-exp, and the softmax's own term from the result. Given
both with the sinks in them, it returns the exact gradients of q, k and v.
"""

from typing import Any

import torch
from torch import Tensor

from headrace.kernels.sinks import add_sinks, sinks_gradient

aten = torch.ops.aten


def _by_row(rows: int, *tensors: Tensor) -> list[Tensor]:
    return [x.unflatten(0, (rows, -1)).transpose(1, 2) for x in tensors]


class CudnnWithSinks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, rows: int, scale: float) -> Tensor:
        out, lse, *ctx.lengths, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            *_by_row(rows, q, k, v), None, True, 0.0, True, False, scale=scale
        )
        out = out.transpose(1, 2).contiguous().flatten(0, 1)
        total = add_sinks(out, lse.contiguous().view(rows, len(sinks), -1), sinks)
        ctx.save_for_backward(q, k, v, out, total, sinks, seed, offset)
        ctx.lse_shape, ctx.scale = lse.shape, scale
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks, seed, offset = ctx.saved_tensors
        dout = dout.contiguous()
        tensors = (*_by_row(len(lse), dout, q, k, v, out), lse.view(ctx.lse_shape), seed, offset)
        found = aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, None, *ctx.lengths, 0.0, True, scale=ctx.scale
        )
        dsinks = sinks_gradient(dout, out, lse, sinks) if ctx.needs_input_grad[3] else None
        return *(x.transpose(1, 2).flatten(0, 1) for x in found), dsinks, None, None
