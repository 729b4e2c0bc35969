"""From the projections of latent attention to its q, k and v, and back.

A head of q or k is N values without position and then P that RoPE turns. Those P are the same in all heads of k.
q [T, heads, N + P]; kv [T, heads, N + Dv]; `shared` [T, P], which may be a column range; cos and sin [T, P / 2].
"""

import torch
from torch import Tensor

from headrace.kernels.attention.rope import apply_rope
from headrace.kernels.dispatch import kernel


@kernel
def mla_qkv(
    q: Tensor, kv: Tensor, shared: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Turns q in place, and returns k and v."""
    plain = q.shape[2] - shared.shape[1]
    q[..., plain:] = apply_rope(q[..., plain:].float(), cos, sin, interleaved)
    turned = apply_rope(shared[:, None].float(), cos, sin, interleaved).to(kv.dtype).expand(-1, q.shape[1], -1)
    return torch.cat([kv[..., :plain], turned], dim=-1), kv[..., plain:].contiguous()


@kernel
def mla_qkv_backward(
    dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Turns dq back in place, and returns the gradients of kv and of `shared`."""
    plain = dq.shape[2] - 2 * cos.shape[1]
    dq[..., plain:] = apply_rope(dq[..., plain:].float(), cos, -sin, interleaved)
    dshared = apply_rope(dk[..., plain:].float().sum(1, keepdim=True), cos, -sin, interleaved)
    return torch.cat([dk[..., :plain], dv], dim=-1), dshared[:, 0].to(dk.dtype)
