"""Causal attention within the documents of packed rows, through torch's fused kernels. Autograd differentiates it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

Backend = Literal["cudnn", "flash", "masked"]


@dataclass(frozen=True)
class Packing:
    """What holds for every row of a data set. It is known before capture, and so may choose kernels."""

    longest: int  # tokens in the longest document
    documents: int  # most documents in one micro-batch
    one_per_row: bool


def choose_backend(
    device: torch.device, dtype: torch.dtype, head_dim: int, window: int | None, packing: Packing
) -> Backend:
    """The fastest kernel that is right for this case."""
    if device.type != "cuda" or dtype != torch.bfloat16 or head_dim > 256:
        return "masked"
    # A causal mask alone hides the padding at the end of a row from its one document.
    plain_causal = packing.one_per_row and (window is None or window >= packing.longest)
    return "cudnn" if plain_causal and head_dim <= 128 else "flash"


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    boundaries: Tensor,
    packing: Packing,
    scale: float,
    window: int | None,
) -> Tensor:
    """q [T, heads, D] with k and v [T, kv_heads, D] give [T, heads, D]. A window counts the query's own position.

    positions [R, T / R] restart in each document. `boundaries` holds each document's first token, then T to its end.
    In both, a row's padding counts as one more document, which keeps its values finite.
    """
    head_dim = q.shape[-1]
    backend = choose_backend(q.device, q.dtype, head_dim, window, packing)
    if backend != "masked" and head_dim % 8:
        q, k, v = (pad(x, (0, -head_dim % 8)) for x in (q, k, v))
    if backend == "flash":
        out = _flash(q, k, v, boundaries, positions.shape[1], scale, window)
    else:
        q, k, v = (x.unflatten(0, positions.shape).transpose(1, 2) for x in (q, k, v))
        out = _cudnn(q, k, v, scale) if backend == "cudnn" else _masked(q, k, v, positions, scale, window)
        out = out.transpose(1, 2).flatten(0, 1)
    return out[..., :head_dim] if out.shape[-1] != head_dim else out


def _cudnn(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)


def _flash(
    q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor, length: int, scale: float, window: int | None
) -> Tensor:
    # The operator under `varlen_attn`, whose own arguments differ between the supported releases of torch.
    sliding = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(
        q, k, v, boundaries, boundaries, length, length, 0.0, True, False, scale=scale, **sliding
    )[0]


def _masked(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, scale: float, window: int | None) -> Tensor:
    index = torch.arange(positions.shape[1], device=q.device)
    distance = index[:, None] - index
    reach = positions if window is None else positions.clamp(max=window - 1)
    visible = (distance >= 0) & (distance <= reach[:, None, :, None])
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    return scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
