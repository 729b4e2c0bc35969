"""What happens to queries and keys between their projection and attention: an optional norm, a clamp, and RoPE."""

from typing import Any

import torch
from torch import Tensor

from headrace.kernels.basic.norm import normalize
from headrace.kernels.dispatch import clamp, kernel, vjp


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """RoPE on x [T, heads, P], with cos and sin [T, P / 2]. It pairs neighbours if `interleaved`, and else halves."""
    shape, axis = ((cos.shape[1], 2), -1) if interleaved else ((2, cos.shape[1]), -2)
    first, second = x.unflatten(-1, shape).unbind(axis)
    cos, sin = cos[:, None], sin[:, None]
    return torch.stack([first * cos - second * sin, second * cos + first * sin], dim=axis).flatten(-2)


def _rotate(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, clip: float | None, interleaved: bool
) -> Tensor:
    if weight is not None:
        x = normalize(x.reshape(len(x), -1, len(weight)), weight, eps).view(x.shape)
    if clip is not None:
        x = clamp(x, -clip, clip)
    turned = 2 * cos.shape[1]
    return torch.cat([apply_rope(x[..., :turned], cos, sin, interleaved), x[..., turned:]], dim=-1)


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
    """x [T, heads, D], whose tokens and heads may lie apart; cos and sin [T, P / 2].

    RoPE turns the first P values of each head.
    A weight [D] norms each head, and a weight [heads * D] norms all heads as one vector.
    """
    return _rotate(x.float(), None if weight is None else weight.float(), cos, sin, eps, clip, interleaved).to(x.dtype)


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
    _, pullback = vjp(lambda x, weight=None: _rotate(x, weight, cos, sin, eps, clip, interleaved), *inputs)
    gradients = pullback(dy.float())
    dx.copy_(gradients[0])
    return None if weight is None or not trained else gradients[1]


@kernel
def rope_inplace(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> None:
    """x [T, heads, D] is contiguous, and cos and sin are [T, P / 2]. A `sign` of -1 turns back."""
    ends = x[..., x.shape[2] - 2 * cos.shape[1] :]
    ends.copy_(apply_rope(ends.float(), cos, sign * sin, interleaved=True))


def _turned(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    rope_inplace(x.detach().view(len(x), -1, x.shape[-1]), cos, sin, sign)
    return x.detach()


class RopeInplace(torch.autograd.Function):
    """Nothing else may need x, or the gradient of the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: int = 1) -> Tensor:
        ctx.back = cos, sin, -sign
        return _turned(x, cos, sin, sign)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None, None, None]:
        return _turned(dy[0].contiguous(), *ctx.back), None, None, None
