"""Attention over chosen keys whose backward stores the pairs, against the definition."""

import pytest
import torch

from headrace.kernels.attention import chosen_attention as chosen_module
from headrace.kernels.attention.chosen_attention import chosen_attention
from headrace.kernels.attention.varlen_attention import Choice, varlen_attention
from headrace.kernels.selection import triton_kernel
from tests.forests import forest_of
from tests.kernels.attention.test_sparse_attention import SCALE, check_masked, random_choice
from tests.tiny import relative_error

# The weights of pairs that were not chosen may overflow before they are masked.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp2")
# Documents that start inside a square, on its edge and just after it, one that spans the whole band, and padding.
ROWS = [[(0, 128), (0, 1), (0, 131)], [(0, 110), (0, 131), (0, 3)]]


@pytest.fixture
def in_triton(monkeypatch):
    """The kernels, which must read no pair that they did not write, and must give the same bits twice."""

    def poisoned(*args, new_empty=torch.Tensor.new_empty, **named):
        x = new_empty(*args, **named)
        return x.fill_(torch.nan) if x.is_floating_point() else x

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)

    def run(q, k, v, forest, packing, scale, window, chosen):
        kernel = triton_kernel(chosen_attention.__wrapped__)
        out, backward = kernel(q, k, v, forest, Choice(chosen, packing.longest), scale)

        def checked(*arguments):
            gradients = backward(*arguments)
            assert not q.is_cuda or all(map(torch.equal, gradients[:3], backward(*arguments)[:3]))
            return gradients

        return out, checked

    return run


def test_chunks_of_queries_add_up(in_triton, monkeypatch):
    from headrace.kernels.attention import chosen_attention_triton as launcher

    monkeypatch.setattr(chosen_module, "SQUARES_AT_ONCE", 4)
    if not torch.cuda.is_available():  # The interpreter is slow on many small tiles.
        monkeypatch.setattr(launcher, "_FP32", launcher.Tiles(*[launcher.Tile(128, 64, 4, 1, True)] * 4))
    check_masked(in_triton, ROWS, 273, 40, 2, 1, 16, 16)


def test_heads_of_an_odd_size(in_triton):
    check_masked(in_triton, [[(0, 30), (0, 17)]], 51, 7, 2, 2, 10, 10)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [256, 72])
def test_published_widths(in_triton, head_dim, tiles):
    rows = [[(0, 1033), (0, 100)], [(0, 420), (0, 1), (0, 650)]]
    check_masked(in_triton, rows, 1150, 259, 16, 2, head_dim, head_dim, torch.bfloat16)


@pytest.mark.gpu
def test_a_long_row_agrees_with_flash_attention_every_time():
    """Its programs fill the GPU for many steps, which is where a race would show."""
    forest, _ = forest_of([[(0, 12000), (0, 4384)]], 16384, device="cuda")
    choice = Choice(random_choice(forest, 515), 12000)
    q, dout = torch.randn(2, 16384, 16, 256, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, 16384, 2, 256, device="cuda", dtype=torch.bfloat16)

    def results(out, backward):
        return out, *backward(dout, q, k, v, False)[:3]

    first = results(*chosen_attention(q, k, v, forest, choice, SCALE))
    for _ in range(20):
        assert all(map(torch.equal, first, results(*chosen_attention(q, k, v, forest, choice, SCALE))))
    expected = results(*varlen_attention(q, k, v, forest, SCALE, None, None, None, choice))
    for ours, theirs in zip(first, expected, strict=True):
        assert all(error < 1e-2 for error in map(relative_error, ours.chunk(8), theirs.chunk(8)))
