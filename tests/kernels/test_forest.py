import numpy as np
import pytest

from headrace.kernels.forest import link_tokens
from tests.forests import lay_out, random_row


@pytest.mark.parametrize("multiple", [1, 4])
def test_depths_alone_give_each_token_its_parent_and_the_span_of_its_descendants(multiple):
    random = np.random.default_rng(multiple)
    rows = [[], *(random_row(random, 50, 9, multiple) for _ in range(40))]
    positions, real, paths = lay_out(rows, 50, multiple)
    offsets, sizes = (positions > 0).astype(int).flatten(), np.ones(positions.size, int)
    for path in paths:
        offsets[path[1:]] = np.diff(path)
        sizes[path] = np.maximum(sizes[path], path[-1] + 1 - path)
    assert offsets.max() > 1
    assert [x.flatten().tolist() for x in link_tokens(positions, real)] == [offsets.tolist(), sizes.tolist()]
