"""Causal attention within the documents of packed rows. Arguments are those of `attend`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from headrace.kernels.dispatch import kernel


def attend_with_mask(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """The reference. Unlike its twin, it takes memory that grows with the square of the row."""
    index = torch.arange(positions.shape[1], device=q.device)
    distance = index[:, None] - index
    reach = (positions if window is None else positions.clamp(max=window - 1)).where(lengths > 0, 0)
    visible = (distance >= 0) & (distance <= reach[:, None, :, None])
    q, k, v = (x.unflatten(0, positions.shape).transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if sinks is None:
        out = scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
    else:
        scores = torch.where(visible, q.float() @ k.float().mT * scale, -torch.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
        out = (scores.softmax(-1)[..., :-1] @ v.float()).to(v.dtype)
    return out.transpose(1, 2).flatten(0, 1)


@kernel
def attend_documents(q: Tensor, *rest: Any) -> Tensor:
    return attend_with_mask(q, *rest)
