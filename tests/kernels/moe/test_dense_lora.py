"""The backward of a dense adapter's B in one pass, against a pass for each product."""

import pytest
import torch

from headrace.kernels.moe.dense_lora import dense_b_backward
from tests.kernels.compare import assert_agree
from tests.kernels.moe.permuted import assert_right_and_repeatable


@pytest.mark.parametrize(
    ("heights", "skipped", "rank"),
    [
        ((64, 32, 7), (), 5),
        ((40,), (), 16),
        ((40, 24), (), 3),  # A chunk would have columns of both.
        ((32, 32, 32), (1,), 3),
        pytest.param((512, 256, 72), (), 8, marks=pytest.mark.gpu),
    ],
)
def test_each_stacked_projection_gets_its_own_gradients(dtype, heights, skipped, rank):
    own = [height for number, height in enumerate(heights) if number not in skipped]
    shapes = [(530, sum(heights)), (sum(own), rank), (530, len(own) * rank)]
    dy, b, lora_hidden = (torch.randn(shape, dtype=dtype) for shape in shapes)
    accumulate = len(heights) == 1
    db = b.clone() if accumulate else torch.full_like(b, torch.nan)
    assert_agree(dense_b_backward, dy, b, heights, skipped, 0.7, lora_hidden, db, accumulate, written=6)


@pytest.mark.gpu
@pytest.mark.parametrize("heights", [(4096, 512, 512), (2880,)])
def test_it_matches_the_library_at_full_size_with_the_same_bits_each_time(heights):
    torch.manual_seed(0)
    shapes = [(16384, sum(heights)), (sum(heights), 16), (16384, 16 * len(heights))]
    dy, b, lora_hidden = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)

    def run(backward=dense_b_backward):
        db = torch.empty_like(b, dtype=torch.float32)
        return backward(dy, b, heights, (), 0.7, lora_hidden, db, False), db

    assert_right_and_repeatable(run, run(dense_b_backward.__wrapped__))
