"""SwiGLU and its kin, times the router's weight.

Weighting the narrow activation instead of the expert's output gives the same result, and the output then need not be
kept for the router's gradient.
"""

from functools import partial
from typing import Literal, NamedTuple

from torch import Tensor
from torch.nn.functional import gelu, silu

from headrace.kernels.dispatch import kernel
from headrace.kernels.limits import clamp
from headrace.kernels.pullback import vjp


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
def swiglu(x: Tensor, gates: Tensor | None = None, count: Tensor | None = None, form: Activation = PLAIN) -> Tensor:
    """x [A, form.inputs * I] and gates [A] give [A, I]. Rows from `count` [1] on are undefined."""
    return _activate(x.float(), x.new_ones(len(x)) if gates is None else gates, form).to(x.dtype)


@kernel
def swiglu_backward(
    dy: Tensor,
    x: Tensor,
    gates: Tensor | None = None,
    count: Tensor | None = None,
    form: Activation = PLAIN,
    again: bool = False,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and (in fp32) of the gates. With `again`, the forward's result overwrites dy."""
    gates = x.new_ones(len(x)).float() if gates is None else gates
    y, pullback = vjp(partial(_activate, form=form), x.float(), gates)
    dx, dgates = pullback(dy.float())
    if again:
        dy.copy_(y.detach())
    return dx.to(x.dtype), dgates
