"""Multi-head latent attention (MLA; DeepSeek-V2): from its up-projections to q, k and v, and back.

A head of q or k is N values without position (NoPE) and then P that RoPE rotates. All heads of k share those P.
q [T, heads, N + P]; kv [T, heads, N + Dv]; `k_rope` [T, P], which may be a column range; cos and sin [T, P / 2].
"""

import torch
from torch import Tensor

from headrace.kernels.attention.rope import apply_rope
from headrace.kernels.selection import kernel


@kernel
def mla_qkv(
    q: Tensor, kv: Tensor, k_rope: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Applies RoPE to q in place, and returns k and v."""
    nope_dim = q.shape[2] - k_rope.shape[1]
    q[..., nope_dim:] = apply_rope(q[..., nope_dim:].float(), cos, sin, interleaved)
    rotated = apply_rope(k_rope[:, None].float(), cos, sin, interleaved).to(kv.dtype).expand(-1, q.shape[1], -1)
    return torch.cat([kv[..., :nope_dim], rotated], dim=-1), kv[..., nope_dim:].contiguous()


@kernel
def mla_qkv_backward(
    dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Rotates dq back in place, and returns the gradients of kv and of `k_rope`."""
    nope_dim = dq.shape[2] - 2 * cos.shape[1]
    dq[..., nope_dim:] = apply_rope(dq[..., nope_dim:].float(), cos, -sin, interleaved)
    dk_rope = apply_rope(dk[..., nope_dim:].float().sum(1, keepdim=True), cos, -sin, interleaved)
    return torch.cat([dk[..., :nope_dim], dv], dim=-1), dk_rope[:, 0].to(dk.dtype)
