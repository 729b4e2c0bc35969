"""The short depthwise causal convolution of linear-attention mixers. A token reads only its ancestors."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from headrace.kernels.forest import Forest
from headrace.kernels.selection import kernel, vjp

MAX_KERNEL_SIZE = 4
L2_NORM_EPS = 1e-6


class ConvEpilogue(NamedTuple):
    """The operations that are fused after the convolution."""

    silu: bool = False
    l2_norm_dim: int | None = None  # Each run of so many channels is then scaled to length 1.


def _causal_conv1d(x: Tensor, conv_weight: Tensor, bias: Tensor, forest: Forest, epilogue: ConvEpilogue) -> Tensor:
    positions = forest.positions.reshape(-1, 1)
    places = torch.arange(len(x), device=x.device)
    parents = places - forest.parent_offsets.flatten() if forest.forks else places.roll(1)
    y = bias.expand_as(x)
    for lag, weight in enumerate(reversed(conv_weight.unbind(1))):
        y = y + x.index_select(0, places).where(positions >= lag, 0) * weight
        places = parents[places]
    y = silu(y) if epilogue.silu else y
    if epilogue.l2_norm_dim:
        heads = y.unflatten(1, (-1, epilogue.l2_norm_dim))
        y = (heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + L2_NORM_EPS)).flatten(1)
    return y


def _in_fp32(x: Tensor, conv_weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.float(),
        conv_weight.float(),
        conv_weight.new_zeros(len(conv_weight)).float() if bias is None else bias.float(),
    )


@kernel
def causal_conv1d(
    x: Tensor, conv_weight: Tensor, bias: Tensor | None, forest: Forest, epilogue: ConvEpilogue
) -> Tensor:
    """Convolves x [T, C], which may be a column range, with `conv_weight` [C, K].

    The last of the K weights is that of the token itself. Of a forest without forks, only the positions are read.
    """
    return _causal_conv1d(*_in_fp32(x, conv_weight, bias), forest, epilogue).to(x.dtype)


@kernel
def causal_conv1d_backward(
    dy: Tensor,
    x: Tensor,
    conv_weight: Tensor,
    bias: Tensor | None,
    forest: Forest,
    epilogue: ConvEpilogue,
    dx: Tensor,
    trained: bool = True,
) -> tuple[Tensor, Tensor] | None:
    """Writes the gradient of x to `dx`. Returns those of a `trained` weight and bias, in fp32. May overwrite `dy`."""
    forward = partial(_causal_conv1d, forest=forest, epilogue=epilogue)
    _, pullback = vjp(forward, *_in_fp32(x, conv_weight, bias))
    dinput, dconv_weight, dbias = pullback(dy.float())
    dx.copy_(dinput)
    return (dconv_weight, dbias) if trained else None
