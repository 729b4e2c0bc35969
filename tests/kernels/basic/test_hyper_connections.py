"""Hyper-connections: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.basic import hyper_connections
from tests.kernels.compare import assert_agree
from tests.tiny import relative_error


@pytest.mark.parametrize(("m", "n", "width"), [(1, 3, 48), (3, 3, 48), (4, 1, 1100), (4, 4, 1100)])
def test_hc_mix(dtype, m, n, width):
    x = torch.randn(3, n * width, dtype=dtype)
    y = torch.randn(3, m * width, dtype=dtype)
    assert_agree(hyper_connections.hc_mix, x, torch.randn(3, n, m).mT)
    assert_agree(hyper_connections.hc_mix, x, torch.randn(3, m, n), y, torch.randn(3, m, m))
    assert_agree(hyper_connections.hc_mix_grad, y, x, width)


@pytest.mark.parametrize(("n", "width"), [(3, 48), (4, 1100)])
def test_the_gradients_of_hc_post(dtype, n, width):
    dy, x, result = (torch.randn(3, count * width, dtype=dtype) for count in (n, n, 1))
    assert_agree(hyper_connections.hc_post_backward, dy, x, torch.randn(3, n, n).mT, result, torch.randn(3, n, 1))


@pytest.mark.parametrize(("n", "width", "logits", "onto"), [(3, 48, 3, False), (4, 200, 24, True)])
def test_the_gradient_of_hc_pre(dtype, n, width, logits, onto):
    dy, x, base = (torch.randn(37, count * width, dtype=dtype) for count in (1, n, n))
    projected = torch.randn(37, logits, dtype=dtype), torch.randn(logits, n * width, dtype=dtype)
    h_pre = torch.randn(37, n)
    norm_grad_scale = torch.randn(37, 1)
    assert_agree(hyper_connections.hc_pre_backward, dy, h_pre, x, norm_grad_scale, *projected, base if onto else None)


@pytest.mark.parametrize(("n", "iterations", "eps"), [(3, 20, 1e-6), (4, 2, 1e-2)])
def test_sinkhorn_and_its_retraced_gradient(n, iterations, eps):
    torch.manual_seed(0)
    x = (torch.randn(37, n, n) * 3).softmax(2) + eps
    dy = torch.randn(37, n, n).mT
    assert_agree(hyper_connections.sinkhorn, x, iterations, eps)
    assert_agree(hyper_connections.sinkhorn_backward, dy, *hyper_connections.sinkhorn(x, iterations, eps))
    exact = x.double().requires_grad_()
    (expected,) = torch.autograd.grad(hyper_connections.sinkhorn(exact, iterations, eps)[0], exact, dy.double())
    assert (
        relative_error(
            hyper_connections.sinkhorn_backward(dy, *hyper_connections.sinkhorn(x, iterations, eps)), expected
        )
        < 1e-5
    )
