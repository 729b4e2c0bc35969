"""AdamW and the sum of squares: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.basic import rounding
from headrace.kernels.optim import adamw
from headrace.kernels.selection import triton_kernel
from tests.kernels.compare import DEVICE, assert_agree, assert_near, both


def test_sum_of_squares(dtype):
    assert_agree(adamw.sum_squares, torch.randn(70_001, dtype=dtype), torch.ones(5), written=1)


@pytest.mark.parametrize("state", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("commit", [True, False])
def test_adamw(dtype, state, commit):
    value, gradient, exp_avg = torch.randn(3, 5000)
    master = value if (dtype, state) == (torch.bfloat16, torch.float32) else None
    scalars = [torch.tensor(x) for x in (commit, 0.1, 0.5, 0.19, 0.0975)]
    update = adamw.Update(*scalars, torch.tensor(-77, dtype=torch.int32), 0.9, 0.95, 1e-8)
    tensors = (value.to(dtype), master, gradient.to(dtype), exp_avg.to(state), exp_avg.square().to(state))
    (_, ours), (_, theirs) = both(adamw.adamw, *tensors, 2**32 - 1000, 0.1, update)
    for actual, expected in zip(ours[:5], theirs[:5], strict=True):
        assert_near(actual, expected)
        if expected is not None and expected.dtype == torch.bfloat16:  # Both round by the same random bits.
            assert (actual.cpu() == expected).float().mean() > 0.99
    assert torch.equal(ours[0].cpu(), value.to(dtype)) != commit


def test_adamw_dithers_the_working_copy_as_an_export_does():
    master, gradient, exp_avg = torch.randn(3, 5000)
    scalars = [torch.tensor(x) for x in (True, 0.1, 0.5, 0.19, 0.0975)]
    update = adamw.Update(*scalars, torch.tensor(-77, dtype=torch.int32), 0.9, 0.95, 1e-8)
    first = 3 * 2**31 - 1000
    for _, after in both(
        adamw.adamw, master.bfloat16(), master, gradient, exp_avg, exp_avg.square(), 0, 0.1, update, first
    ):
        assert torch.equal(after[0].cpu(), rounding.cast(after[1].cpu(), torch.bfloat16, first))


def test_adamw_gives_the_same_bits_in_pieces_of_any_alignment():
    def scalar(value, dtype=torch.float32):
        return torch.tensor(value, dtype=dtype, device=DEVICE)

    figures = (scalar(True, torch.bool), scalar(0.01), scalar(0.7), scalar(0.3), scalar(0.2), scalar(5, torch.int32))
    update = adamw.Update(*figures, 0.9, 0.95, 1e-4)
    whole = torch.rand(4, 4096, device=DEVICE)
    cut = whole.clone()
    run = triton_kernel(adamw.adamw.__wrapped__)
    run(whole[0], None, *whole[1:], 0, 0.1, update)
    for piece in cut.split(1992, dim=1):
        run(piece[0], None, *piece[1:], 0, 0.1, update)
    assert torch.equal(cut, whole)
