"""Cross-entropy that leaves its gradient where the logits were."""

import torch
from torch import Tensor

from headrace.kernels.dispatch import kernel


@kernel
def cross_entropy(logits: Tensor, targets: Tensor, scale: float, weight: Tensor | None = None) -> Tensor:
    """Each token's loss [T], in fp32, for scale * logits [T, V]. A negative target has no loss and no gradient.

    With `weight` [1], the logits are overwritten by the gradient of weight * loss.sum().
    """
    scored = targets[:, None] >= 0
    index = targets[:, None].clamp(min=0).long()
    log_probs = (logits.float() * scale).log_softmax(-1)
    losses = -log_probs.gather(1, index).where(scored, 0)[:, 0]
    if weight is not None:
        gradient = log_probs.exp_().scatter_add_(1, index, torch.full_like(losses[:, None], -1))
        logits.copy_(gradient.mul_(weight * scale).where(scored, 0))
    return losses
