"""Attention over chosen keys, gathered and masked, against the definition."""

import pytest
import torch

from headrace.kernels.attention import sparse_attention as sparse
from headrace.kernels.attention.backend import Packing, attend
from headrace.kernels.attention.indexer import indexer_topk
from headrace.kernels.attention.sparse_attention import sparse_attention
from headrace.kernels.attention.varlen_attention import Choice, varlen_attention
from headrace.kernels.selection import triton_kernel
from tests.forests import forest_of
from tests.kernels.compare import DEVICE
from tests.tiny import relative_error

SCALE = 0.07


def random_choice(forest, top_k):
    """Lists with some holes, of which one is empty."""
    torch.manual_seed(0)
    q, keys = torch.randn(2, forest.positions.numel(), 8, 16, device=DEVICE)
    chosen = indexer_topk.__wrapped__(q, None, keys[:, 0], forest, top_k)
    chosen[::3, 1] = -1
    chosen[4] = -1
    return chosen


def definition(q, k, v, chosen):
    marked = torch.zeros(len(q), len(k) + 1, device=q.device).scatter_(1, chosen.long() + 1, 1)[:, 1:]
    weights = (torch.einsum("qgmd,kgd->gmqk", q.unflatten(1, (k.shape[1], -1)), k) * SCALE).exp() * marked
    return torch.einsum("gmqk,kgd->qgmd", weights / weights.sum(-1, keepdim=True).clamp(min=1e-9), v).flatten(1, 2)


def assert_matches(out, gradients, expected, exact, dout):
    theirs = torch.autograd.grad(expected, exact, dout.float())
    errors = [*map(relative_error, (out, *gradients), (expected, *theirs))]
    assert all(error < (1e-5 if out.dtype == torch.float32 else 1e-2) for error in errors), errors


def check_gathered(run, tokens, top_k, heads, head_dim, kv_heads, values, dtype=torch.float32):
    chosen = random_choice(forest_of([[(0, tokens - 3), (0, 3)]], tokens, device=DEVICE)[0], top_k)
    shapes = (heads, head_dim), (kv_heads, max(head_dim, values.stop)), (heads, values.stop - values.start)
    q, kv, dout = (torch.randn(tokens, *shape, device=DEVICE).to(dtype) for shape in shapes)
    out, backward = run(q, kv, chosen, values, SCALE)
    gradients = backward(dout, q, kv)
    exact = [x.float().requires_grad_() for x in (q, kv)]
    expected = definition(exact[0], exact[1][..., :head_dim], exact[1][..., values], chosen)
    assert_matches(out, gradients, expected, exact, dout)
    return gradients, lambda: backward(dout, q, kv)


@pytest.mark.parametrize("in_triton", [False, True], ids=["reference", "triton"])
@pytest.mark.parametrize(
    "sizes",
    [
        (23, 18, 3, 72, 1, slice(0, 64)),
        (9, 4, 4, 10, 2, slice(10, 24)),
        pytest.param((45, 35, 18, 30, 1, slice(0, 24)), marks=pytest.mark.exhaustive),
    ],
    ids=["latent", "grouped", "several tiles"],
)
def test_gathered_attention(sizes, in_triton, monkeypatch):
    monkeypatch.setattr(sparse, "QUERY_CHUNK", sizes[0] - 2)
    reference = sparse_attention.__wrapped__
    check_gathered(triton_kernel(reference) if in_triton else reference, *sizes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [(1024, 64, 576, 1, slice(0, 512)), (320, 128, 576, 1, slice(0, 512)), (259, 16, 256, 2, slice(256, 512))],
    ids=["GLM-5", "DeepSeek-V3.2", "grouped"],
)
def test_gathered_attention_at_published_widths_is_right_and_repeatable(sizes, tiles):
    gradients, again = check_gathered(sparse_attention, 1500, *sizes, torch.bfloat16)
    assert all(map(torch.equal, gradients, again()))


def masked_in_triton(q, k, v, forest, packing, scale, window, chosen):
    choice = Choice(chosen, forest.positions.shape[1] if forest.forks else packing.longest)
    return triton_kernel(varlen_attention.__wrapped__)(q, k, v, forest, scale, window, None, None, choice)


def check_masked(run, rows, seq_len, top_k, heads, kv_heads, head_dim, value_dim, dtype=torch.float32):
    forest, paths = forest_of(rows, seq_len, device=DEVICE)
    chosen = random_choice(forest, top_k)
    shapes = (heads, head_dim), (kv_heads, head_dim), (kv_heads, value_dim), (heads, value_dim)
    *operands, dout = (torch.randn(len(chosen), *shape, device=DEVICE).to(dtype) for shape in shapes)
    packing = Packing(max(map(len, paths)), one_per_row=False)
    out, backward = run(*operands, forest, packing, SCALE, None, chosen=chosen)
    exact = [x.detach().float().requires_grad_() for x in operands]
    assert_matches(out, backward(dout, *operands, False)[:3], definition(*exact, chosen), exact, dout)


@pytest.mark.parametrize("run", [attend, masked_in_triton], ids=["entry point", "triton"])
@pytest.mark.parametrize(
    ("rows", "seq_len"),
    [([[(0, 30), (0, 17)], [(0, 20), (0, 31)]], 51), ([[(0, 24), (9, 30), (3, 22)]], 70)],
    ids=["packed", "trees"],
)
def test_masked_attention(run, rows, seq_len):
    check_masked(run, rows, seq_len, 7, 2, 1, 10, 14)


@pytest.mark.exhaustive
def test_masked_attention_with_tiles_of_two_words(monkeypatch):
    from headrace.kernels.attention.varlen_attention_triton import Tile, Tiles

    monkeypatch.setattr("headrace.kernels.attention.varlen_attention_triton._FP32", Tiles(*[Tile(64, 64, 4, 1)] * 3))
    check_masked(masked_in_triton, [[(0, 90), (0, 70), (0, 85)]], 250, 20, 1, 1, 16, 16)


@pytest.mark.gpu
@pytest.mark.parametrize("forks", [False, True], ids=["packed", "trees"])
@pytest.mark.parametrize("sizes", [(4, 4, 256, 256), (4, 4, 192, 128)], ids=["GLM-5", "DeepSeek-V3.2"])
def test_masked_attention_at_published_widths(sizes, forks, tiles):
    rows = [[(0, 333), (200 * forks, 500)], [(0, 420), (0, 450)]]
    check_masked(attend, rows, 900, 128, *sizes, torch.bfloat16)
