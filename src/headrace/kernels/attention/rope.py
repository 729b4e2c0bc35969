"""Rotary position embeddings (RoPE; Su et al., 2021), fused with the optional norm and clamp of queries and keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.basic.norm import normalize
from headrace.kernels.selection import clamp, kernel, vjp


class QueryRope(NamedTuple):
    """The arguments of a `norm_rope` that attention applies to q itself.

    A weight norms each head, nothing is clamped, and the two halves of a head rotate into each other.
    """

    weight: Tensor | None
    cos: Tensor
    sin: Tensor
    eps: float


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """RoPE on x [T, heads, P], with cos and sin [T, P / 2]. It pairs neighbours if `interleaved`, and else halves."""
    shape, axis = ((cos.shape[1], 2), -1) if interleaved else ((2, cos.shape[1]), -2)
    first, second = x.unflatten(-1, shape).unbind(axis)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.stack([first * cos - second * sin, second * cos + first * sin], dim=axis).flatten(-2)


def _norm_rope(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, clip: float | None, interleaved: bool
) -> Tensor:
    if weight is not None:
        x = normalize(x.reshape(len(x), -1, len(weight)), weight, eps).view(x.shape)
    if clip is not None:
        x = clamp(x, -clip, clip)
    rotary_dim = 2 * cos.shape[1]
    return torch.cat([apply_rope(x[..., :rotary_dim], cos, sin, interleaved), x[..., rotary_dim:]], dim=-1)


@kernel
def norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    clip: float | None,
    interleaved: bool = False,
) -> Tensor:
    """RMSNorm, clamp and RoPE on x [T, heads, D], whose tokens and heads may be strided. cos and sin are [T, P / 2].

    RoPE rotates the first P values of each head.
    A weight [D] norms each head, and a weight [heads * D] norms all heads as one vector.
    """
    weight = None if weight is None else weight.float()
    return _norm_rope(x.float(), weight, cos, sin, eps, clip, interleaved).to(x.dtype)


@kernel
def norm_rope_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    clip: float | None,
    dx: Tensor,
    trained: bool = True,
    interleaved: bool = False,
) -> Tensor | None:
    """Writes the gradient of x to `dx`. Returns a `trained` weight's, in fp32."""
    inputs = [x.float()] if weight is None else [x.float(), weight.float()]
    _, pullback = vjp(lambda x, weight=None: _norm_rope(x, weight, cos, sin, eps, clip, interleaved), *inputs)
    gradients = pullback(dy.float())
    dx.copy_(gradients[0])
    return None if weight is None or not trained else gradients[1]


@kernel
def rope_inplace(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> None:
    """In-place partial RoPE, on the interleaved pairs that end each head. DeepSeek-V4 rotates only an eighth of a head.

    x [T, heads, D] is contiguous, and cos and sin are [T, P / 2]. A `sign` of -1 rotates back.
    """
    rotary = x[..., x.shape[2] - 2 * cos.shape[1] :]
    rotary.copy_(apply_rope(rotary.float(), cos, sign * sin, interleaved=True))


def _rotate_inplace(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    rope_inplace(x.detach().view(len(x), -1, x.shape[-1]), cos, sin, sign)
    return x.detach()


class RopeInplace(torch.autograd.Function):
    """`rope_inplace` for autograd. Nothing else may need x, or the gradient of the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: int = 1) -> Tensor:
        ctx.inverse = cos, sin, -sign
        return _rotate_inplace(x, cos, sin, sign)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None, None, None]:
        return _rotate_inplace(dy[0].contiguous(), *ctx.inverse), None, None, None
