"""Variable-length causal attention, within the examples of packed sequences. `backend.attend` has the arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from headrace.kernels.attention.rope import QueryRope
from headrace.kernels.forest import Forest
from headrace.kernels.selection import kernel

AttentionGradients = tuple[Tensor, Tensor, Tensor, Tensor | None]  # of q, k, v and the sinks
Backward = Callable[[Tensor, Tensor, Tensor, Tensor, bool], AttentionGradients]
"""Attention's backward, given the result's contiguous gradient, q, k, v, and whether the sinks need a gradient.

It holds on to none of q, k and v, so a caller may compute them again instead of keeping them.
"""
RopeGradients = tuple[Tensor | None, Tensor, Tensor, Tensor | None]  # of q's norm, k, v and the sinks
RopeBackward = Callable[[Tensor, Tensor, Tensor, Tensor, QueryRope, Tensor, bool, bool], RopeGradients]
"""The same with q's RoPE. After v, it takes the RoPE, the place for q's gradient, and whether the norm needs one."""


class Choice(NamedTuple):
    """An indexer's choice among the keys that each query would see."""

    chosen: Tensor  # [T, K]; see `indexer`
    span: int  # A chosen key lies fewer than so many places before its query.

    def mask(self, seq_len: int) -> Tensor:
        """Which keys each query chose, [R, S queries, S keys]."""
        columns = (self.chosen.long() % seq_len).masked_fill_(self.chosen < 0, seq_len)
        marked = columns.new_zeros(len(columns), seq_len + 1, dtype=torch.bool).scatter_(1, columns, True)
        return marked[:, :seq_len].unflatten(0, (-1, seq_len))


def attention_mask(forest: Forest, window: int | None, earlier_queries: Tensor | None) -> Tensor:
    """Which keys each query sees, [R, S queries, S keys]."""
    positions = forest.positions
    index = torch.arange(positions.shape[1], device=positions.device)
    distance = index[:, None] - index
    least = 0 if earlier_queries is None else -earlier_queries[:, None]
    visible = (distance >= least) & (distance < forest.subtree_sizes[:, None])
    return visible if window is None else visible & (positions[:, :, None] - window < positions[:, None])


def _masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forest: Forest,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    earlier_queries: Tensor | None,
    choice: Choice | None = None,
) -> Tensor:
    visible = attention_mask(forest, window, earlier_queries)[:, None]
    if choice:
        visible = visible & choice.mask(visible.shape[-1])[:, None]
    q, k, v = (x.unflatten(0, forest.positions.shape).transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if sinks is None:
        out = scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
    else:
        scores = torch.where(visible, q.float() @ k.float().mT * scale, -torch.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
        out = (scores.softmax(-1)[..., :-1] @ v.float()).to(v.dtype)
    return out.transpose(1, 2).flatten(0, 1)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Backward]:
    """Attention with an explicit mask. Its memory grows with the square of the sequence, though it keeps none."""
    forest, scale, window, sinks, *masks = rest

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, for_sinks: bool) -> AttentionGradients:
        leaves = [x.detach().requires_grad_() for x in ((q, k, v, sinks) if for_sinks else (q, k, v))]
        with torch.enable_grad():
            logits = leaves[3] if for_sinks else sinks
            out = _masked(leaves[0], leaves[1], leaves[2], forest, scale, window, logits, *masks)
        gradients = torch.autograd.grad(out, leaves, dout)
        return gradients[0], gradients[1], gradients[2], gradients[3] if for_sinks else None

    return _masked(q, k, v, *rest), backward


@kernel
def varlen_attention(q: Tensor, *rest: Any) -> tuple[Tensor, Backward]:
    return masked_attention(q, *rest)
