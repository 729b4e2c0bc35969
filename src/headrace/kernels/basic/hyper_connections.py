"""Manifold-constrained hyper-connections (mHC; Xie et al., 2025): each token's linear maps between residual streams."""

import torch
from torch import Tensor

from headrace.kernels.selection import kernel


def _mixed(x: Tensor, matrix: Tensor) -> Tensor:
    return (matrix @ x.float().unflatten(1, (matrix.shape[2], -1))).flatten(1)


@kernel
def hc_mix(x: Tensor, matrix: Tensor, other: Tensor | None = None, other_matrix: Tensor | None = None) -> Tensor:
    """Mixes residual streams x [T, N * H] by a matrix [T, M, N] in fp32, which gives [T, M * H].

    To those are added the `other` residual streams, mixed by their own matrix.
    """
    y = _mixed(x, matrix)
    if other is not None and other_matrix is not None:
        y += _mixed(other, other_matrix)
    return y.to(x.dtype)


@kernel
def hc_mix_grad(dy: Tensor, x: Tensor, width: int) -> Tensor:
    """The gradient of the matrix in `hc_mix`, where H is `width`."""
    return dy.float().unflatten(1, (-1, width)) @ x.float().unflatten(1, (-1, width)).mT


@kernel
def hc_post_backward(
    dy: Tensor, residual: Tensor, h_res: Tensor, layer_out: Tensor, h_post: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the other arguments, for y = hc_mix(residual, h_res.mT, layer_out, h_post)."""
    dh_res, dh_post = (hc_mix_grad(dy, x, layer_out.shape[1]) for x in (residual, layer_out))
    return hc_mix(dy, h_res), dh_res.mT, hc_mix(dy, h_post.mT), dh_post


@kernel
def hc_pre_backward(
    dy: Tensor,
    h_pre: Tensor,
    residual: Tensor,
    norm_grad_scale: Tensor,
    dproduct: Tensor,
    projection: Tensor,
    base: Tensor | None,
) -> Tensor:
    """The gradient of the residual streams before a layer, added to `base`.

    It has three terms: they were summed by `h_pre` [T, N], they were multiplied by `projection`, and they gave a norm,
    whose gradient is `norm_grad_scale` times them.
    """
    total = _mixed(dy, h_pre[:, :, None]) + norm_grad_scale * residual + dproduct.float() @ projection.float()
    return (total if base is None else total + base).to(dy.dtype)


@kernel
def sinkhorn(x: Tensor, iterations: int, eps: float) -> tuple[Tensor, Tensor]:
    """Sinkhorn-Knopp: divides positive matrices [T, N, N] by their column and row sums in turn, columns first and last.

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
        dy = (dy - (dy * y).sum(axis, keepdim=True)) / divisor
        y = y * divisor
    return dy
