"""Causal attention through cuDNN, for sequences of one document. Arguments are those of `backend.attend`.

cuDNN knows nothing of sinks. But its backward rebuilds the probabilities from the log-sum-exp, and the softmax's own
term from the result. Given both with the sinks in them, it returns the exact gradients of q, k and v.
"""

import torch
from torch import Tensor

from headrace.kernels import arch
from headrace.kernels.attention.sinks import add_sinks, sinks_gradient
from headrace.kernels.attention.varlen_attention import AttentionGradients, Backward

_forward = torch.ops.aten._scaled_dot_product_cudnn_attention
_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
_MLA_HEAD_DIMS = (192, 128)  # of q and of v. cuDNN has kernels for just this pair, from release 9.11 on.


def supports(device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int) -> bool:
    if dtype != torch.bfloat16:
        return False
    if (head_dim, value_dim) == _MLA_HEAD_DIMS:
        return arch.is_hopper(device) and (torch.backends.cudnn.version() or 0) >= 91100
    return head_dim == value_dim <= 128 and head_dim % 8 == 0


def _by_sequence(sequences: int, *tensors: Tensor) -> list[Tensor]:
    return [x.unflatten(0, (sequences, -1)).transpose(1, 2) for x in tensors]


def attend(
    q: Tensor, k: Tensor, v: Tensor, sequences: int, scale: float, sinks: Tensor | None
) -> tuple[Tensor, Backward]:
    out, lse, *lengths, seed, offset, _ = _forward(
        *_by_sequence(sequences, q, k, v), None, True, 0.0, True, False, scale=scale
    )
    out = out.transpose(1, 2).contiguous().flatten(0, 1)
    shape = lse.shape
    lse = lse.contiguous().view(sequences, q.shape[1], -1)
    if sinks is not None:
        lse = add_sinks(out, lse, sinks)

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, for_sinks: bool) -> AttentionGradients:
        tensors = (*_by_sequence(sequences, dout, q, k, v, out), lse.view(shape), seed, offset)
        gradients = _backward(*tensors, None, *lengths, 0.0, True, scale=scale)
        dq, dk, dv = (x.transpose(1, 2).flatten(0, 1) for x in gradients)
        return dq, dk, dv, sinks_gradient(dout, out, lse, sinks) if for_sinks and sinks is not None else None

    return out, backward
