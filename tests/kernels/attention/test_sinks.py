"""Attention sinks: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.attention import sinks
from tests.kernels.compare import assert_agree


@pytest.mark.parametrize(("heads", "size"), [(64, 64), (3, 10)])
def test_sinks(dtype, heads, size):
    out, dout = torch.randn(2, 15, heads, size, dtype=dtype)
    lse = torch.randn(3, heads, 5) * 3
    logits = torch.randn(heads) * 3
    lse[0, 0, :2] = torch.tensor([-200.0, 200.0])  # Their exponentials are not finite in fp32.
    assert_agree(sinks.add_sinks, out, lse, logits, written=0)
    assert_agree(sinks.sinks_gradient, dout, out, torch.logaddexp(lse, logits[:, None]), logits)
