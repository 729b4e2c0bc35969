"""The short convolution: its reference against torch's on each example alone, and its Triton kernel against that."""

import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d

from headrace.kernels.scan.causal_conv import ConvEpilogue, causal_conv1d, causal_conv1d_backward
from tests.forests import forest_of, random_row
from tests.kernels.compare import assert_agree, moved
from tests.kernels.scan.replay import assert_replays

LENGTHS = [1, 2, 5, 1, 3, 120, 9]  # One crosses between two programs.
FLAT, _ = forest_of([[(0, length) for length in LENGTHS]], sum(LENGTHS))
# Many children of one token, forks within a kernel of each other, and one whose branches lie in another program.
TREES, _ = forest_of(
    [
        [(0, 3), (1, 2), (1, 2), (1, 6), (3, 4), (2, 3), (1, 2), (0, 1), (0, 50), (20, 23)],
        [(0, 58), (57, 60), (56, 57), (54, 60), (2, 7)],
    ],
    73,
)


def random_trees(seed, sequences, seq_len, longest_branch):
    random = np.random.default_rng(seed)
    return forest_of([random_row(random, seq_len, longest_branch) for _ in range(sequences)], seq_len)[0]


def assert_triton_agrees(dtype, forest, channels, count, biased, epilogue):
    tokens = forest.positions.numel()
    x = torch.randn(tokens, channels + 16, dtype=dtype)[:, 8:-8]
    dy = torch.randn(tokens, channels, dtype=dtype)
    bias = torch.randn(channels, dtype=dtype) if biased else None
    rest = (torch.randn(channels, count, dtype=dtype), bias, forest, epilogue)
    assert_agree(causal_conv1d, x, *rest)
    for trained in (True, False):
        assert_agree(causal_conv1d_backward, dy, x, *rest, x, trained, written=-2)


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
@pytest.mark.parametrize("forest", [FLAT, TREES], ids=["flat", "trees"])
def test_triton_agrees(dtype, forest, channels, count, biased, epilogue):
    assert_triton_agrees(dtype, forest, channels, count, biased, epilogue)


def test_triton_finds_branches_that_lie_far_from_their_fork_and_behind_padding(dtype):
    forest, _ = forest_of([[(0, 1100), (8, 9), (8, 10), (4, 7)]], 1112, 4)
    assert forest.parent_offsets.max() > 1024
    x, dy = torch.randn(2, 1112, 2, dtype=dtype)
    weight = torch.randn(2, 4, dtype=dtype)
    assert_agree(causal_conv1d_backward, dy, x, weight, None, forest, ConvEpilogue(), x, False, written=-2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(6))
def test_triton_agrees_on_random_forests(dtype, seed):
    forest = random_trees(seed, 2, 100, longest_branch=2 + seed)
    assert_triton_agrees(dtype, forest, 1030 if seed == 5 else 6, 2 + seed % 3, True, ConvEpilogue(True))


@pytest.mark.gpu
def test_a_replayed_graph_takes_trees_of_new_shapes():
    forest, *others = (moved(random_trees(seed, 2, 3000, longest_branch=4**seed), "cuda") for seed in (1, 2, 3))
    x, dy = torch.randn(2, 6000, 4096, dtype=torch.bfloat16, device="cuda")
    rest = (torch.randn(4096, 4, dtype=torch.bfloat16, device="cuda"), None)

    def convolve(forest):
        dx = torch.empty_like(x)
        gradients = causal_conv1d_backward(dy.clone(), x, *rest, forest, ConvEpilogue(True, 128), dx)
        return causal_conv1d(x, *rest, forest, ConvEpilogue(True, 128)), dx, *gradients

    assert_replays(convolve, forest, others)
