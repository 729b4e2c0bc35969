"""The Triton kernels of hyper-connections against their references, and attention's memory."""

import pytest
import torch

from headrace.kernels.attention import masked_softmax, rope
from headrace.kernels.attention.kv_compressor import find_blocks
from headrace.kernels.attention.mqa import Mask, indexer_topk
from headrace.kernels.basic import hyper_connections
from tests.kernels.twins import assert_agree
from tests.tiny import relative_error


@pytest.mark.parametrize(("m", "n", "width"), [(1, 3, 48), (3, 3, 48), (4, 1, 1100), (4, 4, 1100)])
def test_mixing_streams(dtype, m, n, width):
    x, y = torch.randn(3, n * width, dtype=dtype), torch.randn(3, m * width, dtype=dtype)
    assert_agree(hyper_connections.hc_mix, x, torch.randn(3, n, m).mT)
    assert_agree(hyper_connections.hc_mix, x, torch.randn(3, m, n), y, torch.randn(3, m, m))
    assert_agree(hyper_connections.hc_mix_grad, y, x, width)


@pytest.mark.parametrize(("n", "width"), [(3, 48), (4, 1100)])
def test_the_gradients_of_an_expansion(dtype, n, width):
    dy, x, result = (torch.randn(3, count * width, dtype=dtype) for count in (n, n, 1))
    assert_agree(hyper_connections.hc_post_backward, dy, x, torch.randn(3, n, n).mT, result, torch.randn(3, n, 1))


@pytest.mark.parametrize(("n", "width", "logits", "onto"), [(3, 48, 3, False), (4, 200, 24, True)])
def test_the_gradient_of_a_collapse(dtype, n, width, logits, onto):
    dy, x, base = (torch.randn(37, count * width, dtype=dtype) for count in (1, n, n))
    projected = torch.randn(37, logits, dtype=dtype), torch.randn(logits, n * width, dtype=dtype)
    shares, through_norm = torch.randn(37, n), torch.randn(37, 1)
    assert_agree(hyper_connections.hc_pre_backward, dy, shares, x, through_norm, *projected, base if onto else None)


@pytest.mark.parametrize(("n", "iterations", "eps"), [(3, 20, 1e-6), (4, 2, 1e-2)])
def test_sinkhorn_and_its_retraced_gradient(n, iterations, eps):
    torch.manual_seed(0)
    x, dy = (torch.randn(37, n, n) * 3).softmax(2) + eps, torch.randn(37, n, n).mT
    assert_agree(hyper_connections.sinkhorn, x, iterations, eps)
    assert_agree(hyper_connections.sinkhorn_backward, dy, *hyper_connections.sinkhorn(x, iterations, eps))
    exact = x.double().requires_grad_()
    (expected,) = torch.autograd.grad(hyper_connections.sinkhorn(exact, iterations, eps)[0], exact, dy.double())
    assert (
        relative_error(
            hyper_connections.sinkhorn_backward(dy, *hyper_connections.sinkhorn(x, iterations, eps)), expected
        )
        < 1e-5
    )


@pytest.mark.parametrize("before", [1, 6, 19])
def test_tied_entries_are_chosen_earliest_first_wherever_the_document_lies(before, device):
    positions = torch.cat([torch.arange(before), torch.arange(64 - before)]).to(device)
    ends = find_blocks(positions, 4).ends
    reach, zeros = Mask(positions[None], 8, 4, ends), torch.zeros(64, 2, 8, device=device)
    (chosen,) = indexer_topk(zeros, zeros[..., 0], zeros[: len(ends), 0], reach, 3)
    assert (ends[chosen[-1].long()] - before).tolist() == [3, 7, 11]


@pytest.mark.parametrize(("entries", "chosen"), [(0, False), (150, False), (24, True)])
def test_the_softmax_over_what_is_seen(dtype, entries, chosen):
    positions, heads = torch.tensor([300, 301, 0, 1, 2], dtype=torch.int32), 11
    ends = torch.arange(entries).mul(3).where(torch.rand(entries) > 0.2, -1)
    allowed = torch.rand(5, entries) > 0.5 if chosen else None
    sight = masked_softmax.ChunkMask(positions, ends, allowed, first_query=340, first_token=324, near=21, window=9)
    (scores, dp), sinks = torch.randn(2, 5 * heads, 32 + entries) * 3, torch.randn(heads)
    assert_agree(masked_softmax.masked_softmax, scores, sinks, sight, 0.7, dtype)
    assert_agree(
        masked_softmax.masked_softmax_backward, scores, dp, sinks, sight, 0.7, dtype, torch.zeros(5, heads), written=6
    )


@pytest.mark.parametrize(("heads", "size", "pairs", "sign"), [(1, 16, 8, 1), (3, 20, 3, -1), (32, 512, 32, 1)])
def test_turning_the_ends_of_heads(dtype, heads, size, pairs, sign):
    x, angles = torch.randn(3, heads, size, dtype=dtype), torch.randn(3, pairs)
    assert_agree(rope.rope_inplace, x, angles.cos(), angles.sin(), sign, written=0)
