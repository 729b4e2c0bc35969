"""Output gates: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.basic import gating
from tests.kernels.compare import assert_agree


@pytest.mark.parametrize(
    ("group", "shared", "gate_first", "sigmoid"),
    [(12, True, False, False), (12, True, False, True), (12, False, True, False), (36, False, True, False)],
)
def test_gated_norm(dtype, group, shared, gate_first, sigmoid):
    x, dy = torch.randn(2, 131, 36, dtype=dtype)
    gate = torch.randn(131, 50, dtype=dtype)[:, 8:44]
    config = gating.GatedNorm(group, 1e-2, gate_first, sigmoid)
    rest = (gate, torch.randn(group if shared else 36, dtype=dtype), config)
    assert_agree(gating.gated_norm, x, *rest)
    assert_agree(gating.gated_norm_backward, dy, x, *rest, gate, written=-1)


def test_sigmoid_gate(dtype):
    x, dy = torch.randn(2, 7, 3, 20, dtype=dtype)
    gate = torch.randn(7, 4, 2, 20, dtype=dtype)[:, :3, 1]
    assert_agree(gating.sigmoid_gate, x, gate)
    assert_agree(gating.sigmoid_gate_backward, dy, x, gate, gate, written=-1)
