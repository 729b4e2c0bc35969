"""DeepSeek-V4's indexer, and its masked softmax: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.attention import masked_softmax
from headrace.kernels.attention.kv_compressor import find_blocks
from headrace.kernels.attention.mqa import Mask, indexer_topk
from tests.kernels.compare import assert_agree


@pytest.mark.parametrize("before", [1, 6, 19])
def test_tied_entries_are_chosen_earliest_first_wherever_the_document_lies(before, device):
    positions = torch.cat([torch.arange(before), torch.arange(64 - before)]).to(device)
    ends = find_blocks(positions, 4).ends
    reach = Mask(positions[None], 8, 4, ends)
    zeros = torch.zeros(64, 2, 8, device=device)
    (chosen,) = indexer_topk(zeros, zeros[..., 0], zeros[: len(ends), 0], reach, 3)
    assert (ends[chosen[-1].long()] - before).tolist() == [3, 7, 11]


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
