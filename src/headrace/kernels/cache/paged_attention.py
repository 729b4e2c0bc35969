"""Attention of each sequence's one query over its cache, split over the keys (Flash-Decoding; Dao et al., 2023).

Keys are cached after RoPE, so their order does not matter, and a sliding window is just all of a ring.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.cache.entries import Entries, Places, count_entries, gather_entries
from headrace.kernels.selection import kernel

PROGRAM_HEADS = 16  # that one program of the GPU's kernel takes
# A sequence is split further at this length, so that it still spreads out when most other slots are idle or short.
LONG_SPLIT = 1024
_LONG_SPLITS_BYTES = 64 << 20  # the most that such splits' results may take
_PROGRAMS_PER_MULTIPROCESSOR = 8
_MAX_SPLITS = 64
_MAX_MULTIPROCESSORS = 192  # of any GPU


class Splits(NamedTuple):
    """Attention over each of S disjoint sets of keys, in fp32."""

    out: Tensor  # [T, heads, S, Dv]. It is undefined for a set without keys.
    lse: Tensor  # [T, heads, S], the log-sum-exp of the logits, which is then -inf

    def joined(self, other: "Splits") -> "Splits":
        return Splits(torch.cat([self.out, other.out], 2), torch.cat([self.lse, other.lse], 2))


def count_splits(tokens: int, heads: int, size: int, programs: int, keys: int, multiprocessors: int) -> tuple[int, int]:
    """The number of splits that fills a GPU when all slots are busy, and the most that it makes of so many keys.

    The queries are [tokens, heads, size], and each split of them takes so many `programs`.
    """
    usual = -(-_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // programs)
    for_long = min(-(-keys // LONG_SPLIT), _LONG_SPLITS_BYTES // (tokens * heads * size * torch.float32.itemsize))
    return usual, min(max(usual, for_long), _MAX_SPLITS)


def splits_bytes(tokens: int, heads: int, size: int, keys: int) -> int:
    """A bound on the size of the `Splits` of queries [tokens, heads, size] over so many keys, on any GPU."""
    programs = tokens * -(-heads // PROGRAM_HEADS)
    _, splits = count_splits(tokens, heads, size, programs, keys, _MAX_MULTIPROCESSORS)
    return tokens * heads * splits * (size + 1) * torch.float32.itemsize


@kernel
def attend_splits(
    q: Tensor, keys: Entries, values: Entries | int, places: Places, scale: float, selected: Tensor | None = None
) -> Splits:
    """Grouped-query attention of a contiguous q [T, heads, D] over entries [kv_heads, D], the token's own included.

    `values` are laid out as the keys are. A number says that they are the first so many columns of the keys.
    `selected` [T, N] in int32 limits a query to those entries. If its sequence has fewer than N, they come first.
    """
    counts = count_entries(keys, places)
    most = int(counts.max()) if selected is None else selected.shape[1]
    order = torch.arange(most, device=q.device).expand(len(q), -1)
    visible = order < counts[:, None]
    index = order if selected is None else selected
    k = gather_entries(keys, places, index, visible).float()
    v = k[..., :values] if isinstance(values, int) else gather_entries(values, places, index, visible).float()
    scores = torch.einsum("tgmd,tngd->tgmn", q.float().unflatten(1, (k.shape[2], -1)), k) * scale
    scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
    out = torch.einsum("tgmn,tngd->tgmd", scores.softmax(-1), v)
    return Splits(out.flatten(1, 2)[:, :, None], scores.logsumexp(-1).flatten(1)[..., None])


@kernel
def merge_splits(splits: Splits, sinks: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Attention over all the splits' keys and the logits `sinks` [heads], [T, heads, Dv]. Without a key it is zero."""
    out, lse = splits
    logits = lse if sinks is None else torch.cat([lse, sinks.float()[:, None].expand(*lse.shape[:2], 1)], 2)
    terms = logits.softmax(2)[..., : lse.shape[2], None] * out
    return terms.masked_fill(lse[..., None] == -torch.inf, 0).sum(2).to(dtype)
