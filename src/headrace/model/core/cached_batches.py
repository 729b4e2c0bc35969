"""The batches with which stages prefill the cache and decode from it. Each is one row, and has no targets."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.attention.backend import Packing
from headrace.kernels.cache.entries import Places
from headrace.kernels.forest import Forest, link_tokens
from headrace.kernels.scan.chunk_scan import CHUNK
from headrace.model.core.batch import Batch
from headrace.model.core.cache import Cache, CacheAccess


def prefill_batch(cache: Cache, prompts: Sequence[Sequence[int]], slots: Sequence[int]) -> Batch:
    """Whole prompts, one after another, each for its slot. Padding fills the last chunk, so few kernels compile.

    No prompt is empty. A sequence that has nothing to prefill just decodes from position 0.
    """
    sizes = [len(prompt) for prompt in prompts]
    assert 0 < min(sizes) <= max(sizes) <= cache.layout.max_length
    padding = -sum(sizes) % CHUNK
    runs = [*sizes, padding]
    tokens = np.pad(np.concatenate(prompts), (0, padding))
    positions = np.concatenate([np.arange(run) for run in runs])
    lengths = np.repeat([*sizes, 0], runs)
    links = [x[0] for x in link_tokens(positions[None], lengths[None] > 0)]
    grids = _upload(np.stack([tokens, np.repeat([*slots, 0], runs), lengths, positions, *links]), cache)
    starts = _upload(np.cumsum([0, *sizes[:-1]]), cache)
    access = CacheAccess(cache, Places(slots=grids[1], positions=grids[3], lengths=grids[2]), starts)
    return _batch(grids[0], Forest(grids[3:4], grids[4:5], grids[5:6]), access, max(sizes))


def decode_batch(
    cache: Cache, tokens: Tensor, positions: Tensor, lengths: Tensor, slots: Tensor | None = None
) -> Batch:
    """One token for each of `slots`, which are by default the first B. All are contiguous int32 tensors [B].

    `lengths` is `positions + 1`, or 0 for an idle slot, whose token is any id, and is neither routed nor written.
    The batch holds views, so it may be built once and captured.
    """
    if slots is None:
        slots = torch.arange(len(tokens), dtype=torch.int32, device=tokens.device)
    ones = torch.ones_like(positions)[None]
    access = CacheAccess(cache, Places(slots, positions, lengths))
    return _batch(tokens, Forest(positions[None], torch.zeros_like(ones), ones), access, cache.layout.max_length)


def _upload(values: np.ndarray, cache: Cache) -> Tensor:
    """A copy on the cache's device, for which the host does not wait."""
    staged = torch.from_numpy(values).int()
    device = cache.table.device
    return (staged.pin_memory() if device.type == "cuda" else staged).to(device, non_blocking=True)


def _batch(tokens: Tensor, forest: Forest, access: CacheAccess, longest: int) -> Batch:
    zero = torch.zeros(1, device=tokens.device)
    return Batch(
        tokens=tokens,
        targets=torch.full_like(tokens, -1),
        forest=forest,
        lengths=access.places.lengths[None],
        target_weight=zero,
        mtp_weight=zero,
        sequence_weight=zero[None],
        packing=Packing(longest, one_per_row=False),
        cache=access,
    )
