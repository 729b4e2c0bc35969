"""RMSNorm: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.basic import norm
from headrace.kernels.quant.fp8 import Operand
from tests.kernels.compare import assert_agree, assert_near, both


@pytest.mark.parametrize("shape", [(1, 8), (7, 200), (5, 2048), (5, 3, 20)])
def test_rms_norm(dtype, shape):
    x, dy, residual = torch.randn(3, *shape, dtype=dtype).flatten(2)
    weight = torch.randn(shape[1:], dtype=dtype)
    assert_agree(norm.rms_norm_into, x, weight, 1e-2, Operand(torch.zeros_like(x)), written=3)
    for bypass in (residual, None):
        results = both(norm.rms_norm_backward, dy, x, weight, 1e-2, bypass)
        assert_near(*((dx, partials.sum(0)) for (dx, partials), _ in results))
    assert_agree(norm.rms_norm_backward, dy, x, weight, 1e-2, residual, False)


@pytest.mark.gpu
@pytest.mark.parametrize("trained", [True, False])
def test_backward_of_many_rows_is_right_and_repeats(trained):
    x, dy, residual = torch.randn(3, 9001, 2048).bfloat16()
    arguments = (dy, x, torch.randn(2048).bfloat16(), 1e-2, residual, trained)
    ((dx, partials), on_gpu), ((expected, dweight), _) = both(norm.rms_norm_backward, *arguments)
    dx_again, partials_again = norm.rms_norm_backward(*on_gpu)
    assert_near(dx, expected)
    assert torch.equal(dx, dx_again)
    if trained:
        assert_near(partials.sum(0), dweight[0])
        assert torch.equal(partials, partials_again)


@pytest.mark.parametrize("accumulate", [False, True])
def test_partial_sums_go_straight_to_a_gradient(dtype, accumulate):
    out = torch.randn(3, 7, dtype=dtype) if accumulate else torch.full((3, 7), torch.nan, dtype=dtype)
    assert_agree(norm.sum_rows, torch.randn(300, 21), out, accumulate, written=1)
