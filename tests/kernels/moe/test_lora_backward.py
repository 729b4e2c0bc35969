"""LoRA's backward in one pass, against its reference."""

import pytest
import torch

from headrace.kernels.moe import grouped_mm, lora_backward
from tests.kernels.compare import assert_agree
from tests.kernels.moe.permuted import COUNTS, OFFSETS, USED, assert_right_and_repeatable, full_size_routing, permuted


@pytest.mark.parametrize(
    ("width", "rank"),
    [(40, 5), (24, 17), *(pytest.param(*x, marks=pytest.mark.gpu) for x in [(2048, 8), (2880, 16), (1536, 5)])],
)
@pytest.mark.parametrize("gathers", [False, True])
def test_one_pass_gives_both_gradients_of_b(dtype, width, rank, gathers):
    tokens = torch.cat([torch.randint(0, 50, (USED,)), torch.full((9,), 2**30)]).int() if gathers else None
    b = torch.randn(len(COUNTS), width, rank, dtype=dtype)
    db = b.float() if gathers else torch.full_like(b, torch.nan)
    operands = (permuted(width, dtype), b, OFFSETS, tokens, 0.7, permuted(rank, dtype))
    assert_agree(lora_backward.lora_b_backward, *operands, db, gathers, rows=USED, written=6)


@pytest.mark.gpu
@pytest.mark.parametrize("gathers", [False, True])
def test_one_pass_matches_two_at_full_size_with_the_same_bits_each_time(gathers):
    torch.manual_seed(0)
    offsets, tokens = full_size_routing(128, 8)
    shapes = [(16384 if gathers else len(tokens), 2048), (128, 2048, 16), (len(tokens), 16)]
    dy, b, lora_hidden = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    tokens = tokens if gathers else None

    def one_pass():
        db = torch.empty_like(b, dtype=torch.float32)
        return lora_backward.lora_b_backward(dy, b, offsets, tokens, 0.7, lora_hidden, db, False), db

    db = torch.empty_like(b, dtype=torch.float32)
    grouped_mm.lora_wgrad(dy, lora_hidden, offsets, db, False, tokens, None)
    assert_right_and_repeatable(one_pass, (grouped_mm.lora_mm(dy, b, offsets, tokens, 0.7), db))
