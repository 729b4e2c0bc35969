"""A short causal convolution of each channel, which reads nothing from before the start of a token's document."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from headrace.kernels.dispatch import kernel, vjp

MAX_KERNEL_SIZE = 4
UNIT_EPS = 1e-6


class ConvEpilogue(NamedTuple):
    """What follows the convolution."""

    silu: bool = False
    unit: int | None = None  # Each run of so many channels is then scaled to length 1.


def _convolve(x: Tensor, taps: Tensor, bias: Tensor, positions: Tensor, finish: ConvEpilogue) -> Tensor:
    y = bias.expand_as(x)
    for back, tap in enumerate(reversed(taps.unbind(1))):
        y = y + x.roll(back, 0).where(positions[:, None] >= back, 0) * tap
    y = silu(y) if finish.silu else y
    if finish.unit:
        heads = y.unflatten(1, (-1, finish.unit))
        y = (heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + UNIT_EPS)).flatten(1)
    return y


def _in_fp32(x: Tensor, taps: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return x.float(), taps.float(), taps.new_zeros(len(taps)).float() if bias is None else bias.float()


@kernel
def causal_conv1d(x: Tensor, taps: Tensor, bias: Tensor | None, positions: Tensor, finish: ConvEpilogue) -> Tensor:
    """x [T, C] may be a column range of a wider tensor. taps [C, K] end with the token's own. positions are [T]."""
    return _convolve(*_in_fp32(x, taps, bias), positions, finish).to(x.dtype)


@kernel
def causal_conv1d_backward(
    dy: Tensor,
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    positions: Tensor,
    finish: ConvEpilogue,
    dx: Tensor,
    trained: bool = True,
) -> tuple[Tensor, Tensor] | None:
    """Writes the gradient of x to `dx`, and may spoil `dy`. Returns those of `trained` taps and their bias, in fp32."""
    forward = partial(_convolve, positions=positions, finish=finish)
    _, pullback = vjp(forward, *_in_fp32(x, taps, bias))
    dinput, dtaps, dbias = pullback(dy.float())
    dx.copy_(dinput)
    return (dtaps, dbias) if trained else None
