"""RMSNorm: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.basic import norm
from headrace.kernels.quant.fp8 import Operand
from tests.kernels.compare import assert_agree


@pytest.mark.parametrize("shape", [(1, 8), (7, 200), (5, 2048), (5, 3, 20)])
def test_rms_norm(dtype, shape):
    x, dy, residual = torch.randn(3, *shape, dtype=dtype).flatten(2)
    weight = torch.randn(shape[1:], dtype=dtype)
    assert_agree(norm.rms_norm_into, x, weight, 1e-2, Operand(torch.zeros_like(x)), written=3)
    assert_agree(norm.rms_norm_backward, dy, x, weight, 1e-2, residual)
    assert_agree(norm.rms_norm_backward, dy, x, weight, 1e-2, None)
    assert_agree(norm.rms_norm_backward, dy, x, weight, 1e-2, residual, False)
