"""The formats of frozen weights: NVFP4 against torchao, and each Triton kernel against its reference."""

import pytest
import torch

from headrace.base.quant_formats import FP8, INT4, MXFP4, NVFP4, QuantSpec
from headrace.kernels.quant import weight_formats
from tests.kernels.compare import both


def buffers_of(values, spec):
    buffers = [values.new_empty(spec.count(kind, values.numel()), dtype=torch.uint8) for kind in spec.qdata]
    weight_formats.quantize(values.flatten(), spec, buffers)
    return buffers


def rounded(values, spec):
    out = torch.empty(values.numel(), device=values.device)
    weight_formats.dequantize(out, spec.format, spec.width, buffers_of(values, spec))
    return out


def test_nvfp4_equals_torchao_bit_for_bit(device):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    torch.manual_seed(0)
    matrix = torch.randn(40, 96) * torch.logspace(-6, 1, 40)[:, None]
    matrix[0, :32] = 0
    matrix[1, :16] = -0.0
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]).repeat(12) * torch.tensor([1, -1]).repeat_interleave(
        48
    )
    for x in (matrix, matrix.bfloat16(), 448 * ties.repeat(2, 1)):
        factor = nvfp4.per_tensor_amax_to_scale(x.abs().max())
        theirs = nvfp4.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=factor)
        spec = QuantSpec(NVFP4, 96, (len(x),))
        codes, scales, factors = (y.cpu() for y in buffers_of(x.to(device), spec))
        assert torch.equal(codes, theirs.qdata.view(torch.uint8).flatten())
        assert torch.equal(scales, theirs.scale.view(torch.uint8).flatten())
        assert torch.equal(factors.view(torch.float32), factor.expand(len(x)))
        assert torch.equal(rounded(x.to(device), spec).cpu(), theirs.dequantize(torch.float32).flatten())


def test_each_part_has_its_own_factor_and_zeros_stay_zeros():
    gate = torch.randn(3, 32)
    up = torch.zeros(2, 32)
    together = rounded(torch.cat([gate, up, 100 * gate, up]), QuantSpec(NVFP4, 32, (3, 2))).view(2, 5, 32)
    assert torch.equal(together[0, :3].flatten(), rounded(gate, QuantSpec(NVFP4, 32, (3,))))
    assert torch.equal(together[1, :3].flatten(), rounded(100 * gate, QuantSpec(NVFP4, 32, (3,))))
    assert not together[:, 3:].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("parts", "width"), [((1,), 16), ((3, 2, 1), 96), pytest.param((768, 768), 2880, marks=pytest.mark.gpu)], ids=str
)
def test_triton_quantizes_to_the_same_nvfp4_and_shows_what_is_not_finite(dtype, parts, width):
    height = sum(parts)
    x = torch.randn(4, height, width) * torch.logspace(-6, 1, width)
    x[1, : parts[0]] = -0.0
    x[2] = torch.arange(-8, 8).repeat(width // 16).clamp(-6, 6) * 448.0
    x[2, :, 8:15] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]) * 448  # ties
    rows = x.flatten(0, 1).to(dtype)
    buffers = [torch.zeros_like(buffer) for buffer in buffers_of(rows, QuantSpec(NVFP4, width, parts))]
    (_, ours), (_, theirs) = both(weight_formats.quantize_nvfp4, rows, parts, *buffers)
    assert all(torch.equal(a.cpu(), b) for a, b in zip(ours[2:], theirs[2:], strict=True))
    for fault in (torch.nan, -torch.inf):
        rows[-1, 3] = fault
        (_, ours), _ = both(weight_formats.quantize_nvfp4, rows, parts, *buffers)
        assert not weight_formats.is_finite(NVFP4, ours[2:])


@pytest.mark.parametrize(
    ("format", "width", "error"), [(FP8, 200, 0.03), (MXFP4, 96, 0.13), (NVFP4, 48, 0.11), (INT4, 64, 0.11)]
)
def test_values_stay_near_and_triton_dequantizes_to_the_same_bits(dtype, format, width, error):
    x = torch.randn(101, width)
    spec = QuantSpec(format, width)
    assert (rounded(x, spec) - x.flatten()).norm() < error * x.norm()
    buffers = buffers_of(x * torch.logspace(-8, 8, 101)[:, None], spec)
    (_, ours), (_, theirs) = both(
        weight_formats.dequantize_blocks, torch.empty(x.numel(), dtype=dtype), format, width, *buffers
    )
    assert torch.equal(ours[0].cpu(), theirs[0])


@pytest.mark.parametrize("format", [FP8, MXFP4, NVFP4, INT4], ids=lambda x: x.name)
@pytest.mark.parametrize("value", [1.0, torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows_in_the_buffers(format, value):
    x = torch.randn(4, 64)
    x[2, 40] = value
    assert bool(weight_formats.is_finite(format, buffers_of(x, QuantSpec(format, 64)))) == (value == 1)
