"""Causal attention within the documents of packed rows, by the fastest kernel. Autograd differentiates it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from headrace.kernels import chip
from headrace.kernels.documents import attend_documents, attend_with_mask
from headrace.kernels.sink_attention import CudnnWithSinks

Backend = Literal["cudnn", "triton", "masked"]

_LATENT_SIZES = (192, 128)  # of q and of v. cuDNN has kernels for just this pair, from release 9.11 on.


@dataclass(frozen=True)
class Packing:
    """What may be assumed of every row of a data set. It is known before capture, and so may choose kernels."""

    longest: int  # tokens in the longest document
    one_per_row: bool


def _cudnn_takes(device: torch.device, head_dim: int, value_dim: int) -> bool:
    if (head_dim, value_dim) == _LATENT_SIZES:
        return chip.is_hopper(device) and (torch.backends.cudnn.version() or 0) >= 91100
    return head_dim == value_dim <= 128 and head_dim % 8 == 0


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
    if device.type != "cuda" or max(head_dim, value_dim) > 256:
        return "masked"
    # A causal mask alone hides the padding at the end of a row from its one document.
    plain_causal = packing.one_per_row and (window is None or window >= packing.longest)
    return (
        "cudnn" if plain_causal and dtype == torch.bfloat16 and _cudnn_takes(device, head_dim, value_dim) else "triton"
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    lengths: Tensor,
    packing: Packing,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """q [T, heads, D], k [T, kv_heads, D] and v [T, kv_heads, Dv] give [T, heads, Dv]. sinks [heads] are fp32.

    positions [R, T / R] restart in each document, and `lengths` are those of each token's document, or 0 for padding.
    The result for padding is finite, and otherwise undefined. A window counts the query's own position.
    """
    backend = choose_backend(q.device, q.dtype, q.shape[-1], window, packing, v.shape[-1])
    if backend != "cudnn":
        run: Callable[..., Tensor] = attend_documents if backend == "triton" else attend_with_mask
        return run(q, k, v, positions, lengths, scale, window, sinks)
    if sinks is not None:
        return CudnnWithSinks.apply(q, k, v, sinks, len(positions), scale)
    q, k, v = (x.unflatten(0, positions.shape).transpose(1, 2) for x in (q, k, v))
    return _cudnn(q, k, v, scale).transpose(1, 2).flatten(0, 1)


def _cudnn(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
