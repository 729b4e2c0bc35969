"""Causal attention within the documents of packed rows, through torch's fused kernels. Autograd differentiates it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from headrace.kernels.sink_attention import CudnnWithSinks, FlashWithSinks

Backend = Literal["cudnn", "flash", "masked"]

_LATENT_SIZES = (192, 128)  # of q and of v. cuDNN has kernels for just this pair, from release 9.11 on.


@dataclass(frozen=True)
class Packing:
    """What holds for every row of a data set. It is known before capture, and so may choose kernels."""

    longest: int  # tokens in the longest document
    documents: int  # most documents in one micro-batch
    one_per_row: bool


def _cudnn_takes(device: torch.device, head_dim: int, value_dim: int) -> bool:
    if (head_dim, value_dim) == _LATENT_SIZES:
        return torch.cuda.get_device_capability(device)[0] in (9, 10) and (torch.backends.cudnn.version() or 0) >= 91100
    return max(head_dim, value_dim) <= 128


def choose_backend(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    window: int | None,
    packing: Packing,
    value_dim: int | None = None,
) -> Backend:
    """The fastest kernel that is right for this case. `value_dim` is the size of v, where it is not that of q."""
    value_dim = value_dim or head_dim
    if device.type != "cuda" or dtype != torch.bfloat16 or max(head_dim, value_dim) > 256:
        return "masked"
    # A causal mask alone hides the padding at the end of a row from its one document.
    plain_causal = packing.one_per_row and (window is None or window >= packing.longest)
    return "cudnn" if plain_causal and _cudnn_takes(device, head_dim, value_dim) else "flash"


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    boundaries: Tensor,
    packing: Packing,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """q [T, heads, D], k [T, kv_heads, D] and v [T, kv_heads, Dv] give [T, heads, Dv]. sinks [heads] are fp32.

    A window counts the query's own position.

    positions [R, T / R] restart in each document. `boundaries` holds each document's first token, then T to its end.
    In both, a row's padding counts as one more document, which keeps its values finite.
    """
    _, value_dim = sizes = q.shape[-1], v.shape[-1]
    backend = choose_backend(q.device, q.dtype, q.shape[-1], window, packing, value_dim)
    if backend == "flash" or (backend == "cudnn" and sizes != _LATENT_SIZES):
        size = max(sizes) + -max(sizes) % 8
        q, k, v = (x if x.shape[-1] == size else pad(x, (0, size - x.shape[-1])) for x in (q, k, v))
    if backend == "flash":
        out = _flash(q, k, v, boundaries, positions.shape[1], scale, window, sinks)
    elif backend == "cudnn" and sinks is not None:
        out = CudnnWithSinks.apply(q, k, v, sinks, len(positions), scale)
    else:
        q, k, v = (x.unflatten(0, positions.shape).transpose(1, 2) for x in (q, k, v))
        out = _cudnn(q, k, v, scale) if backend == "cudnn" else _masked(q, k, v, positions, scale, window, sinks)
        out = out.transpose(1, 2).flatten(0, 1)
    return out[..., :value_dim] if out.shape[-1] != value_dim else out


def _cudnn(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    boundaries: Tensor,
    length: int,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    # The operator under `varlen_attn`, whose own arguments differ between the supported releases of torch.
    layout = (boundaries, boundaries, length, length, 0.0, True)  # no dropout, and causal
    options = {"scale": scale} | ({} if window is None else {"window_size_left": window - 1, "window_size_right": 0})
    if sinks is not None:
        return FlashWithSinks.apply(q, k, v, sinks, layout, options)
    return torch.ops.aten._flash_attention_forward(q, k, v, *layout, False, **options)[0]


def _masked(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    index = torch.arange(positions.shape[1], device=q.device)
    distance = index[:, None] - index
    reach = positions if window is None else positions.clamp(max=window - 1)
    visible = (distance >= 0) & (distance <= reach[:, None, :, None])
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if sinks is None:
        return scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
    scores = torch.where(visible, q.float() @ k.float().mT * scale, -torch.inf)
    scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
    return (scores.softmax(-1)[..., :-1] @ v.float()).to(v.dtype)
