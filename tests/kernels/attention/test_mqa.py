"""DeepSeek-V4's masked softmax: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.attention import masked_softmax
from tests.kernels.compare import assert_agree


@pytest.mark.parametrize(("entries", "chosen"), [(0, False), (150, False), (24, True)])
def test_the_masked_softmax(dtype, entries, chosen):
    positions = torch.tensor([300, 301, 0, 1, 2], dtype=torch.int32)
    heads = 11
    ends = torch.arange(entries).mul(3).where(torch.rand(entries) > 0.2, -1)
    allowed = torch.rand(5, entries) > 0.5 if chosen else None
    mask = masked_softmax.ChunkMask(positions, ends, allowed, first_query=340, first_token=324, num_tokens=21, window=9)
    scores, dp = torch.randn(2, 5 * heads, 32 + entries) * 3
    sinks = torch.randn(heads)
    assert_agree(masked_softmax.masked_softmax, scores, sinks, mask, 0.7, dtype)
    assert_agree(
        masked_softmax.masked_softmax_backward, scores, dp, sinks, mask, 0.7, dtype, torch.zeros(5, heads), written=6
    )
