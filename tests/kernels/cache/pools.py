"""Cached tensors that hold NaN wherever no sequence has written, with page tables that point far away there."""

import torch

from headrace.kernels.cache.entries import Entries, Places


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def decode_places(lengths):
    """One token for each length, in slots of the reverse order. An idle one has any slot and position."""
    slots = [len(lengths) - 1 - number if length else 1 << 20 for number, length in enumerate(lengths)]
    return Places(int32(slots), int32([length - 1 if length else 7 for length in lengths]), int32(lengths))


def prefill_places(lengths, padding=3):
    """Whole sequences in slots of the reverse order, then padding. Also returns where each starts."""
    runs = torch.tensor([*lengths, padding])
    slots = int32([*reversed(range(len(lengths))), 0]).repeat_interleave(runs)
    positions = torch.cat([torch.arange(run, dtype=torch.int32) for run in runs])
    return Places(slots, positions, int32([*lengths, 0]).repeat_interleave(runs)), (runs.cumsum(0) - runs)[:-1].int()


def empty_entries(lengths, shape, dtype, ring=None, rate=1, page_size=16):
    """Room for sequences of those lengths, in slots of the reverse order. Equal lengths get equal tables."""
    if ring:
        return Entries(torch.full((len(lengths), ring, *shape), torch.nan, dtype=dtype), None)
    counts = [-(-length // page_size) for length in reversed(lengths)]
    pages = torch.randperm(sum(counts) + 2, generator=torch.Generator().manual_seed(0))
    table = torch.full((len(lengths), max(counts) + 1), 1 << 30, dtype=torch.int32)
    for row, own in zip(table, pages[:-2].split(counts), strict=True):
        row[: len(own)] = own
    return Entries(torch.full((len(pages), page_size // rate, *shape), torch.nan, dtype=dtype), table, rate)


def assert_same_entries(actual, expected):
    torch.testing.assert_close(actual.values.cpu(), expected.values, rtol=0, atol=0, equal_nan=True)
