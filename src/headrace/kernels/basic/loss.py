"""Fused cross-entropy, which overwrites the logits with their gradient."""

import torch
from torch import Tensor

from headrace.kernels.selection import kernel


@kernel
def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    scale: float,
    weight: Tensor | None = None,
    softcap: float | None = None,
    z_losses: Tensor | None = None,
    z_loss_coef: float = 0.0,
    temperatures: Tensor | None = None,
) -> Tensor:
    """Each token's loss [T], in fp32, for scale * logits [T, V]. A negative target has no loss and no gradient.

    With `weight`, [1] or [T], the logits are overwritten by the gradient of (weight * loss).sum().
    With `softcap`, the scaled logits first become softcap * tanh(logits / softcap).
    With `temperatures` [T], they are then divided by those.
    `z_losses` [T] gets each token's squared log-sum-exp. The gradient is then that of loss + z_loss_coef * z_losses.
    """
    has_target = targets[:, None] >= 0
    index = targets[:, None].clamp(min=0).long()
    scaled = logits.float() * scale
    if softcap is not None:
        scaled = softcap * (scaled / softcap).tanh()
    tempered = scaled if temperatures is None else scaled / temperatures[:, None]
    log_probs = tempered.log_softmax(-1)
    losses = -log_probs.gather(1, index).where(has_target, 0)[:, 0]
    if z_losses is not None:
        lse = tempered.logsumexp(-1, keepdim=True)
        z_losses.copy_(lse.square().where(has_target, 0)[:, 0])
    if weight is not None:
        gradient = log_probs.exp_()
        if z_losses is not None:
            gradient *= 1 + 2 * z_loss_coef * lse
        gradient.scatter_add_(1, index, torch.full_like(losses[:, None], -1))
        if softcap is not None:
            gradient *= 1 - (scaled / softcap).square()
        if temperatures is not None:
            gradient /= temperatures[:, None]
        logits.copy_(gradient.mul_(weight[:, None] * scale).where(has_target, 0))
    return losses
