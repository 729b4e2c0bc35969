"""RoPE and MLA's q, k and v: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.attention import mla, rope
from tests.kernels.compare import assert_agree


@pytest.mark.parametrize(("heads", "size"), [(3, 20), (32, 128)])
@pytest.mark.parametrize(("normed", "clip"), [(None, None), ("each", None), ("all", 0.8), (None, 0.8)])
def test_norm_rope(dtype, heads, size, normed, clip):
    x = torch.randn(5, heads + 2, size, dtype=dtype)[:, 1:-1]
    weight = normed and torch.randn(size if normed == "each" else heads * size, dtype=dtype)
    angles = torch.randn(5, size // 2)
    rest = (weight, angles.cos(), angles.sin(), 1e-2, clip)
    assert_agree(rope.norm_rope, x, *rest)
    assert_agree(rope.norm_rope_backward, torch.randn(x.shape, dtype=dtype), x, *rest, x, written=-1)
    assert_agree(rope.norm_rope_backward, torch.randn(x.shape, dtype=dtype), x, *rest, x, False, written=-2)


def test_norm_without_rope_of_heads_that_lie_apart(dtype):
    x = torch.randn(5, 3, 2, 20, dtype=dtype)[:, :, 0]
    no_angles = torch.empty(5, 0)
    rest = (torch.randn(20), no_angles, no_angles, 1e-2, None)
    assert_agree(rope.norm_rope, x, *rest)
    assert_agree(rope.norm_rope_backward, torch.randn(x.shape, dtype=dtype), x, *rest, x.contiguous(), written=-1)


@pytest.fixture
def randn(dtype):
    return lambda *shape: torch.randn(shape, dtype=dtype)


def angles(tokens, rotary_dim):
    angle = torch.randn(tokens, rotary_dim // 2)
    return angle.cos(), angle.sin()


@pytest.mark.parametrize(
    ("heads", "size", "rotary_dim", "norm", "interleaved"),
    [(96, 128, 64, 128, False), (3, 20, 6, 60, False), (3, 20, 14, 20, True)],
)
def test_rope_on_a_part_of_each_head(randn, heads, size, rotary_dim, norm, interleaved):
    x = randn(5, heads + 2, size)[:, 1:-1]
    rest = (randn(norm), *angles(5, rotary_dim), 1e-2, None)
    assert_agree(rope.norm_rope, x, *rest, interleaved)
    assert_agree(rope.norm_rope_backward, randn(*x.shape), x, *rest, x, True, interleaved, written=-3)


@pytest.mark.parametrize(
    ("heads", "plain", "rotary_dim", "value", "interleaved"),
    [(16, 128, 64, 128, True), (19, 10, 6, 20, True), (3, 10, 6, 4, False)],
)
def test_mla_qkv(randn, heads, plain, rotary_dim, value, interleaved):
    q, k = randn(2, 5, heads, plain + rotary_dim)
    kv = randn(5, heads, plain + value)
    shared = randn(5, 16 + rotary_dim)[:, 16:]
    rest = (*angles(5, rotary_dim), interleaved)
    assert_agree(mla.mla_qkv, q, kv, shared, *rest, written=0)
    assert_agree(mla.mla_qkv_backward, q, k, randn(5, heads, value), *rest, written=0)


@pytest.mark.parametrize(("heads", "size", "pairs", "sign"), [(1, 16, 8, 1), (3, 20, 3, -1), (32, 512, 32, 1)])
def test_rope_inplace_on_the_ends_of_heads(dtype, heads, size, pairs, sign):
    x = torch.randn(3, heads, size, dtype=dtype)
    angles = torch.randn(3, pairs)
    assert_agree(rope.rope_inplace, x, angles.cos(), angles.sin(), sign, written=0)
