"""The short convolution: its reference against torch's on each example alone, and its Triton kernel against that."""

import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d

from headrace.kernels.scan.causal_conv import ConvEpilogue, causal_conv1d, causal_conv1d_backward
from tests.forests import forest_of, random_row
from tests.kernels.compare import assert_agree

LENGTHS = [1, 2, 5, 1, 3, 120, 9]  # One crosses between two programs.
FLAT, _ = forest_of([[(0, length) for length in LENGTHS]], sum(LENGTHS))


@pytest.mark.parametrize("forks", [False, True])
def test_each_example_has_the_results_and_gradients_that_it_has_alone(forks):
    random = np.random.default_rng(0)
    rows = [random_row(random, 141, 5) for _ in range(3)] if forks else [[(0, length) for length in LENGTHS]]
    forest, paths = forest_of(rows, 141)
    torch.manual_seed(0)
    x, weight, bias = leaves = [torch.randn(size, requires_grad=True) for size in ((141 * len(rows), 6), (6, 4), 6)]
    places = torch.cat(paths)
    alone = torch.cat([conv1d(x[path].T, weight[:, None], bias, padding=3, groups=6).T[:-3] for path in paths])
    torch.testing.assert_close(causal_conv1d(x, weight, bias, forest, ConvEpilogue())[places], alone)
    dalone = torch.randn_like(alone)
    dy = torch.zeros_like(x).index_add(0, places, dalone)
    dx = torch.empty_like(x)
    gradients = causal_conv1d_backward(dy, x, weight, bias, forest, ConvEpilogue(), dx)
    torch.testing.assert_close((dx, *gradients), torch.autograd.grad(alone, leaves, dalone), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("channels", "count", "biased", "epilogue"),
    [
        (140, 3, False, ConvEpilogue()),
        (20, 4, True, ConvEpilogue(silu=True)),
        (24, 4, False, ConvEpilogue(True, 12)),
        (8, 1, True, ConvEpilogue()),
        pytest.param(4096, 4, False, ConvEpilogue(True, 128), marks=pytest.mark.gpu),
    ],
)
def test_triton_agrees(dtype, channels, count, biased, epilogue):
    x = torch.randn(sum(LENGTHS), channels + 16, dtype=dtype)[:, 8:-8]
    dy = torch.randn(sum(LENGTHS), channels, dtype=dtype)
    rest = (
        torch.randn(channels, count, dtype=dtype),
        torch.randn(channels, dtype=dtype) if biased else None,
        FLAT,
        epilogue,
    )
    assert_agree(causal_conv1d, x, *rest)
    for trained in (True, False):
        assert_agree(causal_conv1d_backward, dy, x, *rest, x, trained, written=-2)
