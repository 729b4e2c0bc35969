"""SwiGLU, times the router's weight.

Weighting the narrow activation instead of the expert's output gives the same result, and the output then need not be
kept for the router's gradient.
"""

import torch
from torch import Tensor
from torch.nn.functional import silu

from headrace.kernels.dispatch import kernel


def _activate(x: Tensor, gates: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return silu(gate) * up * gates[:, None]


@kernel
def swiglu(x: Tensor, gates: Tensor | None = None, count: Tensor | None = None) -> Tensor:
    """x [A, 2I] (gate, then up) and gates [A] give [A, I]. Rows from `count` [1] on are undefined."""
    return _activate(x.float(), x.new_ones(len(x)) if gates is None else gates).to(x.dtype)


@kernel
def swiglu_backward(
    dy: Tensor, x: Tensor, gates: Tensor | None = None, count: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x and (in fp32) of the gates, and the forward's result again, which spares saving it."""
    y, pullback = torch.func.vjp(_activate, x.float(), x.new_ones(len(x)).float() if gates is None else gates)[:2]
    dx, dgates = pullback(dy.float())
    return dx.to(x.dtype), dgates, y.to(x.dtype)
