"""The sampler's cache: keys and values, latents and recurrent states, in memory that the caller lends.

Each stage that mixes tokens declares its tensors. What grows with a sequence lies in pages, and one page table serves
all layers. What does not, such as a sliding window or a state, belongs to the sequence's slot. Nothing needs clearing.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.cache.entries import Entries, Places

_PAGE_SIZE = 16  # tokens
_ALIGNMENT = 256  # bytes


class CacheShape(NamedTuple):
    """The description of one cached tensor."""

    role: str
    layer: int | None
    shape: tuple[int, ...]  # of an entry
    latest: int | None = None  # The slot holds so many of the latest entries. With None, pages hold them all.
    rate: int = 1  # tokens for each entry, in pages
    fp32: bool = False  # whatever the run's precision


def windowed(role: str, layer: int | None, shape: tuple[int, ...], window: int | None, max_length: int) -> CacheShape:
    """The keys or values of a layer. If its window never slides they go in pages, which sequences can share."""
    return CacheShape(role, layer, shape, window if window and window < max_length else None)


@dataclass(frozen=True)
class CacheLayout:
    """The sizes of a model's cache for sequences of up to `max_length` tokens. It allocates nothing."""

    shapes: tuple[CacheShape, ...]
    dtype: torch.dtype
    max_length: int

    @property
    def page_size(self) -> int:
        """The tokens of a page. It holds whole entries of each tensor."""
        return math.lcm(_PAGE_SIZE, *(each.rate for each in self.shapes))

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.max_length // self.page_size)

    @property
    def page_bytes(self) -> int:
        """The size of a page over all layers. It is 0 in a model whose layers all slide or recur."""
        return sum(self._bytes(each, 0, 1) for each in self.shapes)

    @property
    def slot_bytes(self) -> int:
        return sum(self._bytes(each, 1, 0) for each in self.shapes)

    def tensor_type(self, cached: CacheShape, slots: int, pages: int) -> tuple[tuple[int, ...], torch.dtype]:
        leading = (slots, cached.latest) if cached.latest else (pages, self.page_size // cached.rate)
        return (*leading, *cached.shape), torch.float32 if cached.fp32 else self.dtype

    def _bytes(self, cached: CacheShape, slots: int, pages: int) -> int:
        shape, dtype = self.tensor_type(cached, slots, pages)
        return math.prod(shape) * dtype.itemsize

    def _padded_bytes(self, slots: int, pages: int) -> dict[CacheShape, int]:
        return {each: -(-self._bytes(each, slots, pages) // _ALIGNMENT) * _ALIGNMENT for each in self.shapes}

    def nbytes(self, slots: int, pages: int) -> int:
        """The size of one piece of memory that holds such a cache, wherever it begins."""
        return sum(self._padded_bytes(slots, pages).values()) + _ALIGNMENT

    def place(self, pieces: Sequence[int], slots: int, pages: int) -> dict[CacheShape, tuple[int, int]] | None:
        """Each tensor's piece and offset in pieces of those sizes, or None if they do not fit. The largest go first."""
        used = [0] * len(pieces)
        placed = {}
        for cached, size in sorted(self._padded_bytes(slots, pages).items(), key=lambda item: -item[1]):
            piece = next((n for n, room in enumerate(pieces) if used[n] + size + _ALIGNMENT <= room), None)
            if piece is None:
                return None
            placed[cached] = piece, used[piece]
            used[piece] += size
        return placed

    def max_pages(self, pieces: Sequence[int], slots: int) -> int:
        """The most pages that fit beside `slots` in pieces of those sizes, up to all that the slots can use. Or 0."""
        counts = range(1, slots * self.pages_per_sequence + 1)
        return bisect_left(counts, True, key=lambda pages: self.place(pieces, slots, pages) is None)


class Cache:
    """The cached tensors, as views of contiguous byte tensors, and the page table, which it allocates itself.

    The caller fills `table` [slots, pages_per_sequence] with each slot's pages, before a token is written to them.
    Sequences may share the pages that none of them will write again.
    """

    def __init__(self, layout: CacheLayout, memory: Sequence[Tensor], slots: int, pages: int) -> None:
        placed = layout.place([len(piece) for piece in memory], slots, pages)
        assert placed is not None, "The cache does not fit in its memory."
        self.layout = layout
        self.slots = slots
        self.pages = pages
        self.table = torch.zeros(slots, layout.pages_per_sequence, dtype=torch.int32, device=memory[0].device)
        self.entries: dict[tuple[int | None, str], Entries] = {}
        for cached, (piece, offset) in placed.items():
            shape, dtype = layout.tensor_type(cached, slots, pages)
            start = offset + -int(memory[piece].storage_offset()) % _ALIGNMENT
            values = memory[piece][start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            self.entries[cached.layer, cached.role] = Entries(
                values, None if cached.latest else self.table, cached.rate
            )

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        """Copies pages in all layers. The indices are on the device."""
        _copy((x.values for x in self.entries.values() if x.table is not None), sources, targets)

    def copy_slots(self, sources: Tensor, targets: Tensor) -> None:
        """Copies the windows and states of slots in all layers, but not their rows of the page table."""
        _copy((x.values for x in self.entries.values() if x.table is None), sources, targets)


def _copy(tensors: Iterable[Tensor], sources: Tensor, targets: Tensor) -> None:
    targets = targets.long()
    for values in tensors:
        values.index_copy_(0, targets, values.index_select(0, sources))


@dataclass(frozen=True)
class CacheAccess:
    """A batch's use of the cache: a prefill of whole prompts, or a decode step with one token of each sequence."""

    cache: Cache
    places: Places
    starts: Tensor | None = None  # [prompts], in a prefill: where each begins in the batch

    @property
    def decodes(self) -> bool:
        return self.starts is None

    @property
    def max_length(self) -> int:
        return self.cache.layout.max_length

    def __getitem__(self, layer_and_role: tuple[int | None, str]) -> Entries:
        return self.cache.entries[layer_and_role]
