"""RoPE in place, on the neighbouring pairs that end each head. DeepSeek-V4 turns only an eighth of its wide heads."""

from typing import Any

import torch
from torch import Tensor

from headrace.kernels.dispatch import kernel
from headrace.kernels.rope import turn


@kernel
def turn_ends(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> None:
    """x [T, heads, D] is contiguous, and cos and sin are [T, P / 2]. A `sign` of -1 turns back."""
    ends = x[..., x.shape[2] - 2 * cos.shape[1] :]
    ends.copy_(turn(ends.float(), cos, sign * sin, interleaved=True))


def _turned(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    turn_ends(x.detach().view(len(x), -1, x.shape[-1]), cos, sin, sign)
    return x.detach()


class Turn(torch.autograd.Function):
    """Nothing else may need x, or the gradient of the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: int = 1) -> Tensor:
        ctx.back = cos, sin, -sign
        return _turned(x, cos, sin, sign)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None, None, None]:
        return _turned(dy[0].contiguous(), *ctx.back), None, None, None
