"""MXFP8 against torchao, bit for bit: the reference, and the Triton kernel compiled or interpreted."""

import pytest
import torch
from torch.nn.functional import pad

from headrace.kernels.quant import mxfp8
from headrace.kernels.selection import triton_kernel
from tests.fp8_reference import count_exponents

torchao = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["reference", "interpreted", pytest.param("compiled", marks=pytest.mark.gpu)])
def round_trip(request):
    if request.param == "interpreted" and torch.cuda.is_available():
        pytest.skip("Triton compiles where there is a GPU")
    device = "cuda" if request.param == "compiled" else "cpu"
    pick = (lambda function: function) if request.param == "reference" else triton_kernel

    def run(x):
        rows, width = x.shape
        flat = x.flatten().to(device)
        sizes = (len(flat), count_exponents(len(flat), width))
        codes, exponents = (torch.full((size,), 99, dtype=torch.uint8, device=device) for size in sizes)
        out = torch.full_like(flat, torch.nan, dtype=x.dtype if device == "cuda" else torch.float32)
        pick(mxfp8.quantize.__wrapped__)(flat, width, codes, exponents)
        pick(mxfp8.dequantize.__wrapped__)(out, width, codes, exponents)
        return [result.view(rows, -1).cpu() for result in (codes, exponents, out)]

    return run


def assert_as_torchao(round_trip, x):
    codes, exponents, values = round_trip(x)
    scales, data = torchao.to_mx(pad(x, (0, -x.shape[1] % 32)), FP8, 32, torchao.ScaleCalculationMode.FLOOR)
    expected = torchao.to_dtype(data, scales, FP8, 32, torch.float32)[:, : x.shape[1]].to(values.dtype)
    data = data[:, : x.shape[1]]
    assert torch.equal(exponents, scales.view(torch.uint8))
    nan = data.float().isnan()
    assert torch.equal(codes.view(FP8).float().isnan(), nan)  # A NaN's sign means nothing.
    assert torch.equal(codes[~nan], data.view(torch.uint8)[~nan])
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [12, 48, 768])
def test_rows_of_any_width_and_scale(round_trip, width, dtype):
    torch.manual_seed(width)
    assert_as_torchao(round_trip, (torch.randn(9, width) * 2.0 ** torch.randint(-20, 20, (9, width))).to(dtype))


def test_every_bf16_value_beside_its_neighbours_and_beside_a_larger_one(round_trip):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()  # Zeros, infinities, NaN too.
    small = every[every.abs() <= 1].reshape(-1, 2)
    assert_as_torchao(round_trip, every.view(-1, 32))
    assert_as_torchao(round_trip, pad(small[: len(small) // 15 * 15].view(-1, 30), (0, 2), value=1.0))


def test_a_block_of_zeros_is_all_zero_bytes(round_trip):
    assert not any(result.any() for result in round_trip(torch.zeros(3, 40)))
