import pytest
import torch

from headrace.kernels.cache.entries import write_entries
from tests.kernels.cache.pools import assert_same_entries, empty_entries, prefill_places
from tests.kernels.compare import both


@pytest.mark.parametrize(
    ("shape", "layout", "written"),
    [((3, 10), {}, 1 + 18 + 5), ((2100,), {"ring": 4}, 1 + 4 + 4), ((1, 6), {"rate": 4}, 0 + 4 + 1)],
    ids=["pages", "ring", "compressed"],
)
def test_a_prefill_writes_its_own_entries_and_no_others(dtype, shape, layout, written):
    lengths = [1, 18, 5]
    places, _ = prefill_places(lengths)
    x = torch.randn(len(places.slots), *shape[:-1], shape[-1] + 6).to(dtype)[..., 2:-4]
    (_, ours), (_, theirs) = both(write_entries, x, empty_entries(lengths, shape, dtype, **layout), places)
    assert_same_entries(ours[1], theirs[1])
    assert theirs[1].values.isfinite().sum() == written * x[0].numel()
