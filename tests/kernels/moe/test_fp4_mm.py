"""The grouped GEMM on 4-bit experts, against the product with their dequantised values."""

import pytest
import torch

from headrace.base.quant_formats import MXFP4, NVFP4, QuantSpec
from headrace.kernels.moe.fp4_mm import fp4_grouped_mm
from headrace.kernels.moe.gemv import Stack
from headrace.kernels.moe.grouped_mm import grouped_mm
from tests.kernels.compare import DEVICE, both
from tests.kernels.moe.test_gemv import random_stack
from tests.kernels.quant.test_weight_formats import buffers_of, rounded
from tests.tiny import relative_error

DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32  # A run takes this kernel only in bf16.
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("format", "height", "width", "rank", "gathers"),
    [
        (NVFP4, 138, 48, 21, True),
        (MXFP4, 70, 160, 0, False),
        pytest.param(NVFP4, 1536, 2048, 8, False, marks=pytest.mark.gpu),
        pytest.param(MXFP4, 704, 2880, 16, True, marks=pytest.mark.gpu),
    ],
    ids=lambda x: getattr(x, "name", str(x)),
)
def test_it_multiplies_the_stored_values(format, height, width, rank, gathers, backward, tiles, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr("headrace.kernels.arch.is_hopper", lambda _: True)
    torch.manual_seed(0)
    offsets = torch.tensor([0, 0, 130, 133]).int()
    weight = torch.randn(3, height, width) * torch.logspace(-3, -1, height)[:, None]
    spec = QuantSpec(format, width, (height // 2, height // 2))
    codes, scales, *factors = (buffer.view(3, height, -1) for buffer in buffers_of(weight, spec))
    stack = Stack(codes, scales, factors[0] if factors else None, format)
    matrices = rounded(weight, spec).view(weight.shape)
    matrices = matrices if backward else matrices.mT
    _, depth, outputs = matrices.shape

    x = torch.randn(140, depth, dtype=DTYPE)
    x[133:] = torch.nan
    tokens = torch.cat([torch.randint(133, (133,)), torch.full((7,), 2**30)]).int() if gathers else None
    lora_b = torch.randn(3, rank, outputs) if backward else torch.randn(3, outputs, rank).mT
    lora = [torch.randn(140, rank, dtype=DTYPE) / 30, lora_b.to(DTYPE)] if rank else [None, None]
    bias = [] if backward else [torch.randn(3, outputs, dtype=DTYPE), torch.rand(140) if gathers else None]
    exact = [None if each is None else each.float() for each in lora + bias]
    expected = grouped_mm(x.float(), matrices, offsets, tokens, *exact)[:133]
    for actual, _ in both(fp4_grouped_mm, x, stack, backward, offsets, tokens, *lora, *bias):
        errors = (actual[:133].cpu() - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < (6e-3 if x.itemsize == 2 else 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("gathers", [False, True], ids=["in order", "gathered"])
@pytest.mark.parametrize(("format", "height", "width"), [(NVFP4, 1536, 2048), (MXFP4, 2880, 2880)], ids=["nv", "mx"])
def test_on_a_full_gpu_equal_experts_give_equal_bits(format, height, width, gathers, backward):
    """A race shows only where programs compete for a multiprocessor."""
    stack = random_stack(1, height, width, format, DTYPE)
    matrix = stack.matrix(0, torch.float32).cuda()
    matrix = matrix if backward else matrix.T
    copies = Stack(*(None if each is None else each.cuda().repeat(64, 1, 1) for each in stack[:3]), format)
    x = torch.randn(300, len(matrix), dtype=DTYPE, device="cuda")
    offsets = torch.arange(65, dtype=torch.int32, device="cuda") * len(x)
    rows = torch.arange(len(x), dtype=torch.int32, device="cuda").repeat(64)
    inputs, tokens = (x, rows) if gathers else (x[rows], None)
    y = torch.cat([fp4_grouped_mm(inputs, copies, backward, offsets, tokens) for _ in range(4)]).unflatten(0, (-1, 300))
    assert (y == y[0]).all() and relative_error(y[0], x.float() @ matrix) < 6e-3
