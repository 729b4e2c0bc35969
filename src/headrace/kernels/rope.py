"""What happens to queries and keys between their projection and attention: an optional norm, a clamp, and RoPE."""

import torch
from torch import Tensor

from headrace.kernels.dispatch import kernel
from headrace.kernels.norm import normalize


def _rotate(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, clip: float | None) -> Tensor:
    if weight is not None:
        x = normalize(x.reshape(len(x), -1, len(weight)), weight, eps).view(x.shape)
    if clip is not None:
        x = x.clamp(-clip, clip)
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


@kernel
def norm_rope(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, clip: float | None) -> Tensor:
    """x [T, heads, D], which may be a column range of a wider tensor; cos and sin [T, D / 2].

    A weight [D] norms each head, and a weight [heads * D] norms all heads as one vector.
    """
    return _rotate(x.float(), None if weight is None else weight.float(), cos, sin, eps, clip).to(x.dtype)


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
) -> Tensor | None:
    """Writes the gradient of x to `dx`, which is laid out like x. Returns a `trained` weight's, in fp32."""
    inputs = [x.float()] if weight is None else [x.float(), weight.float()]
    _, pullback = torch.func.vjp(lambda x, weight=None: _rotate(x, weight, cos, sin, eps, clip), *inputs)[:2]
    gradients = pullback(dy.float())
    dx.copy_(gradients[0])
    return None if weight is None or not trained else gradients[1]
