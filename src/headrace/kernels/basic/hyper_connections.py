"""The arithmetic of hyper-connections: each token's own linear map between residual streams."""

import torch
from torch import Tensor

from headrace.kernels.dispatch import kernel


def _mixed(x: Tensor, matrix: Tensor) -> Tensor:
    return (matrix @ x.float().unflatten(1, (matrix.shape[2], -1))).flatten(1)


@kernel
def hc_mix(x: Tensor, matrix: Tensor, other: Tensor | None = None, other_matrix: Tensor | None = None) -> Tensor:
    """Streams x [T, N * H] and a matrix [T, M, N] in fp32 give streams [T, M * H].

    To those are added `other` streams, by their own matrix.
    """
    y = _mixed(x, matrix)
    if other is not None and other_matrix is not None:
        y += _mixed(other, other_matrix)
    return y.to(x.dtype)


@kernel
def hc_mix_grad(dy: Tensor, x: Tensor, width: int) -> Tensor:
    """That of the matrix, for streams of H = `width`."""
    return dy.float().unflatten(1, (-1, width)) @ x.float().unflatten(1, (-1, width)).mT


@kernel
def hc_post_backward(
    dy: Tensor, streams: Tensor, carry: Tensor, result: Tensor, spread: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the other arguments, for y = mix(streams, carry.mT, result, spread)."""
    dcarry, dspread = (hc_mix_grad(dy, x, result.shape[1]) for x in (streams, result))
    return hc_mix(dy, carry), dcarry.mT, hc_mix(dy, spread.mT), dspread


@kernel
def hc_pre_backward(
    dy: Tensor,
    shares: Tensor,
    streams: Tensor,
    through_norm: Tensor,
    dproduct: Tensor,
    projection: Tensor,
    base: Tensor | None,
) -> Tensor:
    """The gradient of the streams, added to `base`. It comes by three ways.

    They were summed by `shares` [T, N], were projected, and gave a norm, whose gradient is `through_norm` times them.
    """
    total = _mixed(dy, shares[:, :, None]) + through_norm * streams + dproduct.float() @ projection.float()
    return (total if base is None else total + base).to(dy.dtype)


@kernel
def sinkhorn(x: Tensor, iterations: int, eps: float) -> tuple[Tensor, Tensor]:
    """Divides positive matrices [T, N, N] by their column sums and row sums in turn, from columns to columns.

    Also returns the divisors [T, 2 * iterations - 1, N], with which backward retraces the steps.
    """
    divisors = []
    for step in range(2 * iterations - 1):
        divisors.append(x.sum(1 + step % 2) + eps)
        x = x / divisors[-1].unsqueeze(1 + step % 2)
    return x, torch.stack(divisors, 1)


@kernel
def sinkhorn_backward(dy: Tensor, y: Tensor, divisors: Tensor) -> Tensor:
    for step in reversed(range(divisors.shape[1])):
        axis = 1 + step % 2
        divisor = divisors[:, step].unsqueeze(axis)
        dy, y = (dy - (dy * y).sum(axis, keepdim=True)) / divisor, y * divisor
    return dy
