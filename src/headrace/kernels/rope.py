"""What happens to queries and keys between their projection and attention: an optional norm, a clamp, and RoPE."""

import torch
from torch import Tensor

from headrace.kernels.dispatch import kernel
from headrace.kernels.limits import clamp
from headrace.kernels.norm import normalize
from headrace.kernels.pullback import vjp


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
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
    return torch.cat([turn(x[..., :turned], cos, sin, interleaved), x[..., turned:]], dim=-1)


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
