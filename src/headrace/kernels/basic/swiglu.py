"""SwiGLU and its kin, times the router's weight.

Weighting the narrow activation instead of the expert's output gives the same result, and the output then need not be
kept for the router's gradient.
"""

from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from headrace.kernels.dispatch import clamp, kernel, vjp
from headrace.kernels.quant.fp8 import Operand


class Activation(NamedTuple):
    """gate * sigmoid(slope * gate) * (up + shift), once gate is clamped from above and up from both sides."""

    limit: float | None = None
    slope: float = 1.0
    shift: float = 0.0
    interleaved: bool = False  # Columns alternate between gate and up. Otherwise the gate has the first half.
    kind: Literal["silu", "gelu", "relu2"] = "silu"  # GELU is tanh's. The squared ReLU has no gate.

    @property
    def inputs(self) -> int:
        """For each output."""
        return 1 if self.kind == "relu2" else 2


PLAIN = Activation()


def _activate(x: Tensor, gates: Tensor, form: Activation) -> Tensor:
    if form.kind == "relu2":
        return x.relu().square() * gates[:, None]
    gate, up = x.unflatten(1, (-1, 2)).unbind(2) if form.interleaved else x.chunk(2, dim=-1)
    if form.limit is not None:
        gate, up = clamp(gate, None, form.limit), clamp(up, -form.limit, form.limit)
    if form.kind == "gelu":
        smooth = gelu(gate, approximate="tanh")
    else:
        smooth = silu(gate) if form.slope == 1 else gate * (form.slope * gate).sigmoid()
    return smooth * (up + form.shift if form.shift else up) * gates[:, None]


@kernel
def swiglu_into(x: Tensor, gates: Tensor | None, count: Tensor | None, form: Activation, y: Operand) -> None:
    """x [A, form.inputs * I] and gates [A] give [A, I]. Rows from `count` [1] on are undefined."""
    y.write(_activate(x.float(), x.new_ones(len(x)) if gates is None else gates, form))


@kernel
def swiglu_backward(
    dy: Tensor, x: Tensor, gates: Tensor | None, count: Tensor | None, form: Activation, dx: Operand, y: Operand
) -> Tensor:
    """Writes the gradient of x and the forward's result, which may overwrite dy. Returns that of the gates, in fp32."""
    gates = x.new_ones(len(x)).float() if gates is None else gates
    again, pullback = vjp(partial(_activate, form=form), x.float(), gates)
    found, dgates = pullback(dy.float())
    dx.write(found)
    y.write(again.detach())
    return dgates


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, form: Activation) -> Tensor:
        ctx.save_for_backward(x)
        ctx.form = form
        swiglu_into(x, None, None, form, Operand(y := x.new_empty(len(x), x.shape[1] // form.inputs)))
        return y

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        swiglu_backward(dy[0].contiguous(), x, None, None, ctx.form, Operand(dx := torch.empty_like(x)), Operand())
        return dx, None
