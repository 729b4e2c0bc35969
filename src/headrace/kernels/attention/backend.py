"""Causal attention within the examples of packed sequences: the entry point, and the choice of its backend."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from headrace.kernels import arch
from headrace.kernels.attention import cudnn
from headrace.kernels.attention.rope import QueryRope
from headrace.kernels.attention.varlen_attention import (
    Backward,
    Choice,
    RopeBackward,
    masked_attention,
    varlen_attention,
)
from headrace.kernels.forest import Forest

Backend = Literal["cudnn", "triton", "masked"]


@dataclass(frozen=True)
class Packing:
    """Bounds that hold for every sequence of a data set. They are known before capture, and so may choose kernels."""

    longest: int  # tokens in the longest document
    one_per_row: bool
    targets: int | None = None  # the most in a sequence
    branch_multiple: int = 0  # Branches start at multiples of it, in depth and in the sequence. With 0 there are none.


def _outruns_cudnn(device: torch.device, head_dim: int, heads: int, length: int) -> bool:
    """Whether our kernels are the faster ones on whole sequences on Hopper, as measured on an H100.

    They spare cuDNN's passes and memsets, which weigh most on short sequences.
    But they compute the scores twice, which long sequences do not repay.
    """
    fills_the_gpu = length * heads >= 16384
    return head_dim in (64, 128) and fills_the_gpu and length <= 4096 and arch.is_hopper(device)


def choose_backend(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    window: int | None,
    packing: Packing,
    value_dim: int,
    heads: int,
) -> Backend:
    """The fastest kernel that is right for this case. `heads` counts the query heads of one call."""
    if device.type != "cuda" or max(head_dim, value_dim) > 512:
        return "masked"
    # A causal mask alone hides the padding at the end of a sequence from its one document.
    one_document = packing.one_per_row and not packing.branch_multiple
    plain_causal = one_document and (window is None or window >= packing.longest)
    if not plain_causal or not cudnn.supports(device, dtype, head_dim, value_dim):
        return "triton"
    return "triton" if _outruns_cudnn(device, head_dim, heads, packing.longest) else "cudnn"


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forest: Forest,
    packing: Packing,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
    earlier_queries: Tensor | None = None,
    chosen: Tensor | None = None,
) -> tuple[Tensor, Backward]:
    """Causal grouped-query attention, with an optional sliding window and sinks. Returns the result and its backward.

    q [T, heads, D], k [T, kv_heads, D] and v [T, kv_heads, Dv] give [T, heads, Dv]. sinks [heads] are fp32.
    A query sees itself and its ancestors in the forest [R, T / R]. A window counts positions, the query's own included.
    The result for padding is finite, and otherwise undefined.

    `earlier_queries`, laid out as the forest is, says how many of the queries just before a key see it too. Thus an
    image's tokens see each other, if no fork lies among them. As in Gemma 4, a window hides only earlier keys.

    An indexer's `chosen` [T, K] limits each query to those of its keys, for heads of up to 256. That saves no time.
    """
    span = forest.positions.shape[1] if forest.forks else packing.longest
    choice = None if chosen is None else Choice(chosen, span)
    if earlier_queries is not None or choice:
        packing = replace(packing, one_per_row=False)  # cuDNN's mask is causal.
    backend = choose_backend(q.device, q.dtype, q.shape[-1], window, packing, v.shape[-1], q.shape[1])
    if backend == "cudnn":
        return cudnn.attend(q, k, v, len(forest.positions), scale, sinks)
    run: Callable[..., tuple[Tensor, Backward]] = varlen_attention if backend == "triton" else masked_attention
    return run(q, k, v, forest, scale, window, sinks, earlier_queries, choice)


def fuses_rope(q: Tensor, v: Tensor, forest: Forest, packing: Packing, window: int | None) -> bool:
    """Whether `attend_with_rope` serves this case. Only Hopper's kernels can."""
    backend = choose_backend(q.device, q.dtype, q.shape[-1], window, packing, v.shape[-1], q.shape[1])
    if backend != "triton" or q.dtype != torch.bfloat16 or not arch.is_hopper(q.device):
        return False
    from headrace.kernels.attention.varlen_attention_gluon import Mask, serves_rope  # The CPU has no Triton.

    return serves_rope(q, v, Mask(forest, window, None))


def attend_with_rope(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rope: QueryRope,
    forest: Forest,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> tuple[Tensor, RopeBackward]:
    """`attend` on a q that the kernels norm and rotate as they load it, which spares three passes over q."""
    from headrace.kernels.attention import varlen_attention_gluon as gluon

    with torch.cuda.device_of(q):
        return gluon.attend_with_rope(q, k, v, rope, gluon.Mask(forest, window, None), float(scale), sinks)
