from typing import NamedTuple

import pytest
import torch

from headrace.kernels.cache.entries import write_entries
from headrace.kernels.cache.paged_attention import attend_splits, merge_splits
from headrace.kernels.selection import triton_kernel
from tests.kernels.cache.pools import decode_places, empty_entries, prefill_places
from tests.kernels.compare import both, moved
from tests.tiny import relative_error


class Case(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    lengths: list[int]
    shared: int | None = None  # the columns of the keys that are the values
    ring: int | None = None
    rate: int = 1
    sinks: bool = False
    top_k: int | None = None
    value_dim: int | None = None  # of values that are cached apart, where it is not that of the keys


SMALL = {
    "grouped": Case(6, 2, 10, [1, 0, 150, 64]),
    "window and sinks": Case(4, 2, 16, [3, 0, 5, 23], ring=5, sinks=True),
    "narrow values": Case(4, 2, 12, [3, 0, 70], value_dim=10),
    "latent": Case(18, 1, 26, [70, 2], shared=20),
    "compressed": Case(3, 1, 16, [3, 9, 50], shared=16, rate=4, sinks=True, top_k=5),
}
_MANY = [1, 0, 17, 64, 65, 1000, 1281] * 10
REAL = {
    "qwen3": Case(32, 4, 128, _MANY),
    "qwen3, one long": Case(32, 4, 128, [20001]),
    "qwen3, one long among many": Case(32, 4, 128, [9001, *[0, 3] * 30]),
    "gpt-oss": Case(64, 8, 64, _MANY, ring=128, sinks=True),
    "qwen3.5": Case(16, 2, 256, _MANY),
    "gemma4": Case(16, 2, 512, [1, 700, 0]),
    "mimo": Case(64, 8, 192, _MANY, ring=129, sinks=True, value_dim=128),
    "olmoe": Case(16, 16, 128, [300, 31]),
    "deepseek v3": Case(128, 1, 576, [1, 0, 1300, 33], shared=512),
    "deepseek v4": Case(64, 1, 512, [3, 700, 3000], shared=512, rate=4, sinks=True, top_k=512),
}
CASES = [*SMALL.values(), *(pytest.param(case, marks=pytest.mark.gpu) for case in REAL.values())]


def cached(case, x):
    """The cache after the tokens x, which are split by sequence."""
    entries = empty_entries(case.lengths, x[0].shape[1:], x[0].dtype, case.ring, case.rate)
    write_entries(torch.cat(x), entries, prefill_places(case.lengths, padding=0)[0])
    return entries


def plain_attention(case, q, k, v, sinks, selected):
    """One sequence's result in fp64, from all its tokens and without a cache."""
    seen = torch.arange(case.rate - 1, max(len(k), case.rate - 1), case.rate)[-(case.ring or len(k)) :]
    if selected is not None:
        seen = seen[selected[: len(seen)]]
    k, v = (x[seen].double().repeat_interleave(case.heads // case.kv_heads, 1) for x in (k, v))
    logits = torch.einsum("hd,nhd->hn", q.double(), k) * case.dim**-0.5
    if sinks is not None:
        logits = torch.cat([logits, sinks.double()[:, None]], 1)
    return torch.einsum("hn,nhd->hd", logits.softmax(1)[:, : len(k)], v)


@pytest.mark.parametrize("case", CASES, ids=[*SMALL, *REAL])
def test_the_kernels_and_the_reference_attend_to_what_each_sequence_has_cached(dtype, case):
    q = 2 * torch.randn(len(case.lengths), case.heads, case.dim).to(dtype)
    k, v = ([torch.randn(n, case.kv_heads, case.dim).to(dtype) for n in case.lengths] for _ in range(2))
    v = [x[..., : case.shared] for x in k] if case.shared else [x[..., : case.value_dim].contiguous() for x in v]
    sinks = torch.randn(case.heads).to(dtype) if case.sinks else None
    selected = None
    if case.top_k:
        orders = [torch.cat([torch.randperm(n // case.rate), torch.full([case.top_k], 1 << 20)]) for n in case.lengths]
        selected = torch.stack([order[: case.top_k] for order in orders]).int()
    choices = [None] * len(q) if selected is None else selected
    expected = torch.stack([plain_attention(case, *x, sinks, own) for *x, own in zip(q, k, v, choices, strict=True)])

    operands = (q, cached(case, k), case.shared or cached(case, v), decode_places(case.lengths))
    (ours, _), (theirs, _) = both(attend_splits, *operands, case.dim**-0.5, selected)
    ours.out.masked_fill_(ours.lse[..., None] == -torch.inf, torch.nan)
    kernels = triton_kernel(merge_splits.__wrapped__)(ours, moved(sinks, ours.out.device), dtype)
    for actual in (kernels, merge_splits(theirs, sinks, dtype)):
        assert actual.dtype == dtype
        assert max(map(relative_error, actual, expected)) < (5e-3 if dtype == torch.bfloat16 else 1e-5)
    assert ours.lse.shape[2] > 1 or case.ring or case.top_k
