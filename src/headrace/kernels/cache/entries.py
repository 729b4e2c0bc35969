"""The layout of one cached tensor, in pages (PagedAttention; Kwon et al., 2023) or in a ring for each sequence.

The cache is never cleared. No result may depend on an entry that its sequence has not written, or on the page table
beyond a sequence's length, since those hold any bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.selection import kernel


class Entries(NamedTuple):
    """One cached tensor. Without a table it is a ring for each slot, which holds that sequence's latest entries."""

    values: Tensor  # [pages or slots, entries in each, ...], contiguous
    table: Tensor | None  # [slots, pages of a sequence] in int32
    rate: int = 1  # tokens for each entry. The last of them writes it.

    @property
    def capacity(self) -> int:
        """The most entries that a sequence can hold."""
        return self.values.shape[1] * (1 if self.table is None else self.table.shape[1])


class Places(NamedTuple):
    """Where each token of a batch belongs, as contiguous int32 tensors [T]."""

    slots: Tensor
    positions: Tensor
    lengths: Tensor  # of its sequence, with all that this batch adds. With 0 it is padding, and the others are unread.

    def at(self, tokens: Tensor) -> "Places":
        """The places of some of the tokens. A negative index gives padding."""
        slots, positions, lengths = (x.index_select(0, tokens.clamp(min=0)) for x in self)
        return Places(slots, positions, lengths.masked_fill(tokens < 0, 0))


def _locate(entries: Entries, slots: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """The page and the offset of entry `index` of each slot."""
    size = entries.values.shape[1]
    pages = slots if entries.table is None else entries.table[slots, index // size]
    return pages, index % size


def count_entries(entries: Entries, places: Places) -> Tensor:
    """How many entries each token's sequence holds once that token is written, [T]."""
    return ((places.positions + 1) // entries.rate).clamp(max=entries.capacity).masked_fill(places.lengths == 0, 0)


def gather_entries(entries: Entries, places: Places, index: Tensor, valid: Tensor) -> Tensor:
    """The entries `index` [T, N] of each token's sequence, [T, N, ...]. They are zero where they are not `valid`."""
    valid = valid & (places.lengths > 0)[:, None]
    pages, offsets = _locate(entries, places.slots[:, None] * valid, index * valid)
    gathered = entries.values[pages * valid, offsets]
    return gathered.masked_fill_(~valid.view(*valid.shape, *[1] * (gathered.ndim - 2)), 0)


def latest_entries(ring: Entries, places: Places) -> Tensor:
    """A ring's entries in their order, up to each token's own. Those before position 0 are zero."""
    index = places.positions[:, None] + torch.arange(1 - ring.capacity, 1, device=places.positions.device)
    return gather_entries(ring, places, index, index >= 0)


@kernel
def write_entries(x: Tensor, entries: Entries, places: Places) -> None:
    """Stores x [T, D] or [T, heads, D], whose tokens and heads may be strided. A ring takes only the latest tokens."""
    slots, positions, lengths = places
    kept = (lengths > 0) & ((positions + 1) % entries.rate == 0)
    if entries.table is None:
        kept &= positions + entries.capacity >= lengths
    pages, offsets = _locate(entries, slots[kept], positions[kept] // entries.rate)
    entries.values[pages, offsets] = x[kept].view(-1, *entries.values.shape[2:])
