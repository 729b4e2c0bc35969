"""Dithered casts: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.basic import rounding
from tests.kernels.compare import both


@pytest.mark.parametrize(
    ("source", "target"),
    [(torch.float32, torch.bfloat16), (torch.float32, torch.float16), (torch.float16, torch.bfloat16)],
)
def test_dither_gives_the_same_bits(source, target):
    values = torch.randn(5000) * torch.logspace(-9, 4, 5000)
    values[:3] = torch.tensor([-0.0, torch.inf, -65504.0])
    (_, ours), (_, theirs) = both(rounding.dither, values.to(source), torch.zeros(5000, dtype=target), 2**33 - 1000)
    assert torch.equal(ours[1].cpu().view(torch.int16), theirs[1].view(torch.int16))
