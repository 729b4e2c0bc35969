"""AdamW and the sum of squares: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.basic import rounding
from headrace.kernels.optim import adamw
from headrace.kernels.quant.fp8 import Fp8Tensor, quantize_into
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


@pytest.mark.parametrize("commit", [True, False])
@pytest.mark.parametrize("shape", [(37, 20), (3, 768), (2, 4096), (2, 4100)], ids=str)
def test_adamw_quantises_the_weight_that_it_leaves(dtype, shape, commit):
    torch.manual_seed(0)
    value, gradient, exp_avg = torch.randn(3, shape[0] * shape[1], dtype=dtype)
    scalars = [torch.tensor(x) for x in (commit, 0.1, 0.5, 0.19, 0.0975)]
    update = adamw.Update(*scalars, torch.tensor(-77, dtype=torch.int32), 0.9, 0.95, 1e-8)
    arguments = (value, None, gradient, exp_avg, exp_avg.square(), 1000, 0.1, update, None)
    fp8 = Fp8Tensor.empty(value, shape, "fp8")
    for (_, after), (_, plain) in zip(both(adamw.adamw, *arguments, fp8), both(adamw.adamw, *arguments), strict=True):
        assert all(torch.equal(after[place], plain[place]) for place in (0, 3, 4))
        quantize_into(after[0].cpu().view(shape), fp8, exact_amax=True)
        assert torch.equal(after[-1].qdata.cpu().view(torch.uint8), fp8.qdata.view(torch.uint8))
        assert torch.equal(after[-1].scales.cpu(), fp8.scales)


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
