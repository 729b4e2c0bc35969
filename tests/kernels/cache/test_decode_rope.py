import pytest
import torch

from headrace.kernels.cache.decode_rope import rope_and_write
from tests.kernels.cache.pools import assert_same_entries, decode_places, empty_entries
from tests.kernels.compare import assert_near, both


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "v_dim", "pairs", "norm", "interleaved", "ring"),
    [
        (6, 3, 12, 10, 6, "each head", False, None),
        (4, 2, 12, 12, 2, "all heads", False, 5),
        (2, 1, 8, 20, 3, None, True, None),
        pytest.param(32, 4, 128, 128, 64, "each head", False, None, marks=pytest.mark.gpu),
        pytest.param(16, 2, 256, 256, 32, "each head", False, None, marks=pytest.mark.gpu),
        pytest.param(64, 8, 64, 64, 32, None, False, 128, marks=pytest.mark.gpu),
    ],
)
def test_each_live_token_writes_its_own_entry_and_no_other(
    dtype, heads, kv_heads, dim, v_dim, pairs, norm, interleaved, ring
):
    lengths = [19, 0, 1, 16]
    q = torch.randn(4, heads, 2 * dim).to(dtype)[..., :dim]
    k, v = torch.randn(4, kv_heads, dim + v_dim).to(dtype).split([dim, v_dim], 2)
    norms = [norm and torch.randn(dim * (n if norm == "all heads" else 1)).to(dtype) for n in (heads, kv_heads)]
    angles = torch.randn(4, pairs)
    cached = [empty_entries(lengths, (kv_heads, size), dtype, ring) for size in (dim, v_dim)]
    arguments = (q, k, v, *norms, angles.cos(), angles.sin(), 1e-6, interleaved, *cached, decode_places(lengths))
    (actual, (*_, keys, values, _)), (expected, (*_, their_keys, their_values, _)) = both(rope_and_write, *arguments)
    assert_near(actual, expected)
    assert_same_entries(values, their_values)
    assert torch.equal(keys.values.isnan().cpu(), their_keys.values.isnan())
    assert_near(keys.values.nan_to_num(), their_keys.values.nan_to_num())
    assert their_keys.values.isfinite().sum() == 3 * kv_heads * dim
