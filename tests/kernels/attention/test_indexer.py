"""The lightning indexer, as reference and in Triton, against the definition, which sees each example alone."""

import pytest
import torch

from headrace.kernels.attention import indexer
from headrace.kernels.attention.indexer import indexer_topk
from headrace.kernels.attention.kv_compressor import find_blocks
from headrace.kernels.selection import triton_kernel
from tests.forests import forest_of
from tests.kernels.compare import DEVICE

REFERENCE = indexer_topk.__wrapped__
PACKED = [[(0, 5), (0, 30)], [(0, 21), (0, 1), (0, 15)]]
TREES = [[(0, 14), (9, 20), (3, 12)]]


def in_triton(*arguments):
    return triton_kernel(REFERENCE)(*arguments)


def assert_as_alone(run, rows, seq_len, heads, head_dim, top_k, rate, dtype=torch.float32):
    """Small integers make every sum exact, and many of them equal."""
    torch.manual_seed(0)
    forest, paths = forest_of(rows, seq_len, device=DEVICE)
    tokens = len(rows) * seq_len
    ends = find_blocks(forest.positions.flatten(), rate).ends if rate > 1 else None
    shapes = (tokens, heads, head_dim), (tokens, heads), (tokens if ends is None else len(ends), head_dim)
    q, weights, keys = (torch.randint(-2, 3, shape, device=DEVICE).to(dtype) for shape in shapes)
    weights = weights if rate == 1 else None
    chosen = run(q, weights, keys, forest, top_k, rate, ends)
    for path in paths:
        entries = path[rate - 1 :: rate] // rate
        scores = sum(
            (q[path, head].float() @ keys[entries].float().T).relu() * (1 if rate > 1 else weights[path, head, None])
            for head in range(heads)
        )
        for position in range(0, len(path), 1 + len(path) // 100):
            best = scores[position, : (position + 1) // rate].argsort(descending=True, stable=True)[:top_k]
            assert chosen[path[position]].tolist() == sorted(entries[best].tolist()) + [-1] * (top_k - len(best))


@pytest.mark.parametrize("run", [REFERENCE, in_triton], ids=["reference", "triton"])
@pytest.mark.parametrize(
    ("rows", "top_k", "rate"), [(PACKED[:1], 6, 1), (TREES, 5, 1), (PACKED, 3, 4)], ids=["packed", "trees", "blocks"]
)
def test_each_query_gets_its_best_keys_and_the_earlier_wins_a_tie(run, rows, top_k, rate, monkeypatch):
    monkeypatch.setattr(indexer, "SCORES_AT_ONCE", 37 * 20)
    assert_as_alone(run, rows, 37, 3, 6, top_k, rate)


@pytest.mark.parametrize("run", [REFERENCE, in_triton], ids=["reference", "triton"])
def test_a_part_of_each_sequences_queries_chooses_as_in_the_whole(run):
    torch.manual_seed(0)
    forest, _ = forest_of(PACKED, 37, device=DEVICE)
    q, keys = torch.randint(-2, 3, (2, 74, 3, 6), device=DEVICE).float()

    def part(x):
        return x.unflatten(0, (2, 37))[:, 19:24].flatten(0, 1)

    expected = REFERENCE(q, q[..., 0], keys[:, 0], forest, 4)
    assert torch.equal(run(part(q), part(q[..., 0]), keys[:, 0], forest, 4, 1, None, 19), part(expected))


@pytest.mark.exhaustive
def test_the_selection_carries_its_counts_from_block_to_block(monkeypatch):
    monkeypatch.setattr("headrace.kernels.attention.indexer_triton._RANKS_AT_ONCE", 16)
    assert_as_alone(in_triton, [[(0, 3), (0, 66)], [(0, 50)]], 70, 2, 2, 21, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "head_dim", "top_k", "rate"), [(32, 128, 2048, 1), (4, 256, 512, 4)])
def test_the_indexer_at_published_sizes(heads, head_dim, top_k, rate, tiles):
    rows = [[(0, 77), (0, 9000)], [(0, 2049), (0, 5000)]]
    assert_as_alone(indexer_topk, rows, 9100, heads, head_dim, top_k, rate, torch.bfloat16)
