"""The Triton kernels around attention, against their references."""

import pytest
import torch

from headrace.kernels.attention import mla, rope, sinks
from tests.kernels.twins import assert_agree


@pytest.fixture
def randn(dtype):
    return lambda *shape: torch.randn(shape, dtype=dtype)


def angles(tokens, turned):
    angle = torch.randn(tokens, turned // 2)
    return angle.cos(), angle.sin()


@pytest.mark.parametrize(
    ("heads", "size", "turned", "norm", "interleaved"),
    [(96, 128, 64, 128, False), (3, 20, 6, 60, False), (3, 20, 14, 20, True)],
)
def test_rope_on_a_part_of_each_head(randn, heads, size, turned, norm, interleaved):
    x = randn(5, heads + 2, size)[:, 1:-1]
    rest = (randn(norm), *angles(5, turned), 1e-2, None)
    assert_agree(rope.norm_rope, x, *rest, interleaved)
    assert_agree(rope.norm_rope_backward, randn(*x.shape), x, *rest, x, True, interleaved, written=-3)


@pytest.mark.parametrize(
    ("heads", "plain", "turned", "value", "interleaved"),
    [(16, 128, 64, 128, True), (19, 10, 6, 20, True), (3, 10, 6, 4, False)],
)
def test_latent_assembly(randn, heads, plain, turned, value, interleaved):
    q, k = randn(2, 5, heads, plain + turned)
    kv, shared, rest = randn(5, heads, plain + value), randn(5, 16 + turned)[:, 16:], (*angles(5, turned), interleaved)
    assert_agree(mla.mla_qkv, q, kv, shared, *rest, written=0)
    assert_agree(mla.mla_qkv_backward, q, k, randn(5, heads, value), *rest, written=0)


@pytest.mark.parametrize(("heads", "size"), [(64, 64), (3, 10)])
def test_sinks(randn, heads, size):
    out, dout = randn(2, 15, heads, size)
    lse, logits = torch.randn(3, heads, 5) * 3, torch.randn(heads) * 3
    lse[0, 0, :2] = torch.tensor([-200.0, 200.0])  # Their exponentials are not finite in fp32.
    assert_agree(sinks.add_sinks, out, lse, logits, written=0)
    assert_agree(sinks.sinks_gradient, dout, out, torch.logaddexp(lse, logits[:, None]), logits)
