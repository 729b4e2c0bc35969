"""Attention of each query over its own list of keys (DeepSeek Sparse Attention; DeepSeek-V3.2, 2025).

Its time and memory follow the lists' length. The heads that share a KV head share what is gathered for them, so it is
fast where they are many, as in MLA with its up-projection absorbed.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from headrace.kernels.selection import kernel, vjp

QUERY_CHUNK = 512  # Backward holds a gradient for each of their chosen keys.
SLOT_ALIGNMENT = 16  # cuBLAS is several times slower on odd sizes.

SparseBackward = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""The gradients of q and kv, given the result's, q and kv. It holds on to neither of those two."""


def chunks(queries: int) -> Iterator[slice]:
    return (slice(start, min(start + QUERY_CHUNK, queries)) for start in range(0, queries, QUERY_CHUNK))


def _attend(q: Tensor, kv: Tensor, chosen: Tensor, values: slice, scale: float) -> Tensor:
    gathered = kv[chosen.long().clamp(min=0)]
    hidden = (chosen < 0)[:, None, None]
    scores = torch.einsum("tgmd,tngd->tgmn", q.unflatten(1, (kv.shape[1], -1)), gathered[..., : q.shape[2]]) * scale
    p = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("tgmn,tngd->tgmd", p, gathered[..., values]).flatten(1, 2)


@kernel
def sparse_attention(
    q: Tensor, kv: Tensor, chosen: Tensor, values: slice, scale: float
) -> tuple[Tensor, SparseBackward]:
    """Grouped-query attention of q [T, heads, D] over the `chosen` [T, K] of kv [C, kv_heads, W], and its backward.

    The keys are the first D columns of kv, and `values` are its columns that hold the values. The two may overlap.
    A query without a key gets zeros.
    """

    def attend(queries: slice) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda q, kv: _attend(q, kv, chosen[queries], values, scale)

    def backward(dout: Tensor, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        dq = q.new_empty(q.shape)
        dkv = kv.new_zeros(kv.shape, dtype=torch.float32)
        for queries in chunks(len(q)):
            _, pullback = vjp(attend(queries), q[queries].float(), kv.float())
            dq[queries], from_chunk = pullback(dout[queries].float())
            dkv += from_chunk
        return dq, dkv.to(kv.dtype)

    out = torch.cat([attend(queries)(q[queries].float(), kv.float()) for queries in chunks(len(q))])
    return out.to(q.dtype), backward
