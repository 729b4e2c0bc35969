"""SwiGLU (Shazeer, 2020), GeGLU and the squared ReLU, times the router's top-k weight.

Weighting the activation instead of the expert's output gives the same result, and the output then need not be kept
for the router's gradient.
"""

from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from headrace.kernels.quant.fp8 import Operand
from headrace.kernels.selection import clamp, kernel, vjp


class Activation(NamedTuple):
    """gate * sigmoid(slope * gate) * (up + shift), once gate is clamped from above and up from both sides."""

    limit: float | None = None
    slope: float = 1.0
    shift: float = 0.0
    interleaved: bool = False  # Columns alternate between gate and up. Otherwise the gate has the first half.
    kind: Literal["silu", "gelu", "relu2"] = "silu"  # GELU is tanh's. The squared ReLU has no gate.

    @property
    def inputs(self) -> int:
        """The number of input columns for each output column."""
        return 1 if self.kind == "relu2" else 2


PLAIN = Activation()


def _activate(x: Tensor, topk_weights: Tensor, activation: Activation) -> Tensor:
    if activation.kind == "relu2":
        return x.relu().square() * topk_weights[:, None]
    gate, up = x.unflatten(1, (-1, 2)).unbind(2) if activation.interleaved else x.chunk(2, dim=-1)
    if activation.limit is not None:
        gate = clamp(gate, None, activation.limit)
        up = clamp(up, -activation.limit, activation.limit)
    if activation.kind == "gelu":
        act_gate = gelu(gate, approximate="tanh")
    else:
        act_gate = silu(gate) if activation.slope == 1 else gate * (activation.slope * gate).sigmoid()
    return act_gate * (up + activation.shift if activation.shift else up) * topk_weights[:, None]


@kernel
def swiglu_into(
    x: Tensor, topk_weights: Tensor | None, count: Tensor | None, activation: Activation, y: Operand
) -> None:
    """Writes the activation [A, I] of x [A, activation.inputs * I], times `topk_weights` [A], to y.

    Rows from `count` [1] on are undefined.
    """
    y.write(_activate(x.float(), x.new_ones(len(x)) if topk_weights is None else topk_weights, activation))


@kernel
def swiglu_backward(
    dy: Tensor,
    x: Tensor,
    topk_weights: Tensor | None,
    count: Tensor | None,
    activation: Activation,
    dx: Operand,
    y: Operand,
) -> Tensor:
    """Writes the gradient of x, and the forward's result y, which may overwrite dy. Returns the weights', in fp32."""
    topk_weights = x.new_ones(len(x)).float() if topk_weights is None else topk_weights
    recomputed, pullback = vjp(partial(_activate, activation=activation), x.float(), topk_weights)
    dx_fp32, dtopk_weights = pullback(dy.float())
    dx.write(dx_fp32)
    y.write(recomputed.detach())
    return dtopk_weights


class SwiGLU(torch.autograd.Function):
    """The activation for autograd, in stages that are written as a plain forward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        y = x.new_empty(len(x), x.shape[1] // activation.inputs)
        swiglu_into(x, None, None, activation, Operand(y))
        return y

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        swiglu_backward(dy[0].contiguous(), x, None, None, ctx.activation, Operand(dx), Operand())
        return dx, None
