"""Output gates of token mixers: gated RMSNorm, sigmoid and softplus. A gate may be a column range of a wider tensor."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from headrace.kernels.selection import kernel, vjp


class GatedNorm(NamedTuple):
    """RMSNorm of each run of `group` channels, times SiLU of the gate, or its sigmoid."""

    group: int
    eps: float
    gate_first: bool  # Whether the gate comes before the norm, as in Mamba2.
    sigmoid: bool = False


def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, config: GatedNorm) -> Tensor:
    gate = gate.sigmoid() if config.sigmoid else silu(gate)
    groups = (x * gate if config.gate_first else x).unflatten(1, (-1, config.group))
    normed = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + config.eps)
    y = (normed * weight.view(-1, config.group)).flatten(1)
    return y if config.gate_first else y * gate


@kernel
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, config: GatedNorm) -> Tensor:
    """Gated RMSNorm of x and gate [T, W]. The weight is [W], or [group] if the groups share it."""
    return _gated_norm(x.float(), gate.float(), weight.float(), config).to(x.dtype)


@kernel
def gated_norm_backward(
    dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, config: GatedNorm, dgate: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of x and (in fp32) of the weight. That of the gate goes to `dgate`, which is laid out like it."""
    _, pullback = vjp(partial(_gated_norm, config=config), x.float(), gate.float(), weight.float())
    dx, dgate_fp32, dweight = pullback(dy.float())
    dgate.copy_(dgate_fp32)
    return dx.to(x.dtype), dweight


@kernel
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate), both [T, heads, D]. The gate's heads may be strided."""
    return (x.float() * gate.float().sigmoid()).to(x.dtype)


@kernel
def sigmoid_gate_backward(dy: Tensor, x: Tensor, gate: Tensor, dgate: Tensor) -> Tensor:
    """The gradient of x. That of the gate goes to `dgate`, which is laid out like it."""
    sigmoid = gate.float().sigmoid()
    dgate.copy_(dy.float() * x.float() * sigmoid * (1 - sigmoid))
    return (dy.float() * sigmoid).to(x.dtype)


def softplus_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x [T, heads, D] * softplus(gate), which is [T, heads, D] or [T, heads, 1]."""
    return x * softplus(gate)


def softplus_gate_backward(dy: Tensor, x: Tensor, gate: Tensor, dgate: Tensor) -> Tensor:
    """The gradient of x. That of the gate goes to `dgate`."""
    torch.mul((dy * x).sum_to_size(gate.shape), gate.sigmoid(), out=dgate)
    return dy * softplus(gate)
