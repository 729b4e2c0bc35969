"""The lightning indexer in a decode step. It is plain PyTorch on every device."""

import torch
from torch import Tensor

from headrace.kernels.cache.entries import Entries, Places, count_entries, gather_entries

_CHUNK_ELEMENTS = 1 << 22  # of the keys that are gathered at a time
_SORT_BYTES = 40  # of a score: its copies and its mask, and the sort's double buffers of values and int64 indices


def _chunk_size(tokens: int, size: int, top_k: int) -> int:
    return max(_CHUNK_ELEMENTS // (tokens * size), top_k)


def indexer_bytes(tokens: int, heads: int, size: int, keys: int, top_k: int) -> int:
    """A bound on the memory of `cached_indexer_topk`, for queries [tokens, heads, size] over so many keys."""
    chunk = min(_chunk_size(tokens, size, top_k), keys)
    return tokens * (chunk * (3 * size + heads) * torch.float32.itemsize + keys * _SORT_BYTES)


def cached_indexer_topk(q: Tensor, head_weights: Tensor | None, keys: Entries, places: Places, top_k: int) -> Tensor:
    """`indexer_topk` over cached keys [1, D], as [T, top_k] in int32. The entries that exist come first."""
    index = torch.arange(keys.capacity, device=q.device).expand(len(q), -1)
    visible = index < count_entries(keys, places)[:, None]
    size = _chunk_size(len(q), q.shape[2], top_k)
    scores = []
    for chunk, valid in zip(index.split(size, 1), visible.split(size, 1), strict=True):
        candidates = gather_entries(keys, places, chunk, valid)[:, :, 0]
        products = (q.float() @ candidates.float().mT).relu_()
        scores.append((products if head_weights is None else products.mul_(head_weights[:, :, None])).sum(1))
        del products
    order = torch.cat(scores, 1).masked_fill_(~visible, -torch.inf).argsort(descending=True, stable=True)
    return order[:, :top_k].int()
