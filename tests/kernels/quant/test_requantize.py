"""4-bit weights as FP8 operands: against their dequantised values, and the Triton kernels against the reference."""

import pytest
import torch

from headrace.base.quant_formats import MXFP4, NVFP4, QuantSpec
from headrace.kernels.quant.fp8 import Fp8Tensor
from headrace.kernels.quant.requantize import requantize
from tests.kernels.compare import DEVICE, both
from tests.kernels.quant.test_weight_formats import buffers_of, rounded

pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("format", [NVFP4, MXFP4], ids=lambda x: x.name)
@pytest.mark.parametrize(
    ("parts", "width"),
    [
        ((3, 2), 32),
        ((70, 71), 288),
        pytest.param((512, 512), 2048, marks=pytest.mark.gpu),
        pytest.param((2880,), 2880, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_it_rounds_once_and_holds_the_largest_element_and_all_of_mxfp4(format, parts, width, transpose):
    torch.manual_seed(0)
    height = sum(parts)
    x = torch.randn(3, height, width) * torch.logspace(-1, 0, height)[:, None] * torch.logspace(-9, 3, 3)[:, None, None]
    x[0, 1] = 0
    x[1, 2, :16] *= 30
    spec = QuantSpec(format, width, parts)
    codes, scales, *factors = (buffer.view(3, height, -1) for buffer in buffers_of(x, spec))
    expected = rounded(x, spec).view(x.shape)
    expected = expected.mT if transpose else expected
    (ours, _), (theirs, _) = both(requantize, codes, scales, factors[0] if factors else None, format, transpose)
    actual, reference = (Fp8Tensor(qdata.cpu(), scale.cpu(), x.dtype).dequantize() for qdata, scale in (ours, theirs))
    assert torch.equal(actual, reference)
    torch.testing.assert_close(actual, expected, rtol=1 / 16 if format is NVFP4 else 0, atol=0)
    shared = (1, 2) if transpose else 2
    torch.testing.assert_close(actual.abs().amax(shared), expected.abs().amax(shared), rtol=1e-6, atol=0)
