"""Permuted rows for the kernels that leave partial sums: with empty experts, and one of several segments."""

import torch

from tests.kernels.compare import DEVICE

COUNTS = [0, 3, 0, 2200, 64, 0, 1024] if DEVICE == "cuda" else [0, 3, 1030, 0, 32]
USED = sum(COUNTS)
OFFSETS = torch.tensor([0, *COUNTS]).cumsum(0).int()


def permuted(width, dtype):
    """Rows past the last offset are NaN."""
    return torch.cat([torch.randn(USED, width), torch.full((9, width), torch.nan)]).to(dtype)


def full_size_routing(experts, top_k):
    """The offsets and the tokens of 16,384 tokens on the GPU, with some crowded experts."""
    logits = torch.randn(16384, experts, device="cuda") + 0.5 * torch.randn(experts, device="cuda")
    chosen = logits.topk(top_k).indices.flatten()
    offsets = torch.nn.functional.pad(chosen.bincount(minlength=experts).cumsum(0), (1, 0))
    return offsets.int(), (chosen.argsort(stable=True) // top_k).int()


def assert_right_and_repeatable(run, expected):
    first = run()
    for actual, wanted in zip(first, expected, strict=True):
        error = torch.dist(actual, wanted.to(actual.dtype)).float() / wanted.norm().float()
        assert error < 1e-3
    for _ in range(3):
        assert all(map(torch.equal, run(), first))
