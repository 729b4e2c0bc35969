"""The short convolution: its reference against torch's on each document alone, and its Triton kernel against that."""

import pytest
import torch
from torch.nn.functional import conv1d

from headrace.kernels.scan.causal_conv import ConvEpilogue, causal_conv1d, causal_conv1d_backward
from tests.kernels.compare import assert_agree

LENGTHS = [1, 2, 5, 1, 3, 120, 9]  # One crosses between two programs.
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS]).int()


def test_no_token_reads_another_document():
    x = torch.randn(len(POSITIONS), 6)
    weight = torch.randn(6, 4)
    bias = torch.randn(6)
    alone = [conv1d(part.T, weight[:, None], bias, padding=3, groups=6).T[: len(part)] for part in x.split(LENGTHS)]
    torch.testing.assert_close(causal_conv1d(x, weight, bias, POSITIONS, ConvEpilogue()), torch.cat(alone))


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
    x = torch.randn(len(POSITIONS), channels + 16, dtype=dtype)[:, 8:-8]
    dy = torch.randn(len(POSITIONS), channels, dtype=dtype)
    rest = (
        torch.randn(channels, count, dtype=dtype),
        torch.randn(channels, dtype=dtype) if biased else None,
        POSITIONS,
        epilogue,
    )
    assert_agree(causal_conv1d, x, *rest)
    for trained in (True, False):
        assert_agree(causal_conv1d_backward, dy, x, *rest, x, trained, written=-2)
