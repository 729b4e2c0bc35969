"""The decode GEMM and its reference, against products in fp64 of the weights that training would use."""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from headrace.base.quant_formats import FP8, FP8_ROWS, INT4, MXFP4, MXFP8, NVFP4, QuantSpec
from headrace.engine.graphs import capture_function
from headrace.kernels.moe.gemv import LowRank, Stack, gemv
from tests.kernels.bf16 import interpret_bf16
from tests.kernels.compare import DEVICE, both
from tests.kernels.quant.test_weight_formats import buffers_of
from tests.tiny import exhaustive, relative_error

FORMATS = [None, NVFP4, MXFP4, INT4, FP8, FP8_ROWS, MXFP8]


def name_of(value):
    return getattr(value, "name", None) or str(value)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request, monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        interpret_bf16(monkeypatch)
    return request.param


def random_stack(experts, outputs, inputs, format, dtype, transposed=False):
    """Its blocks and its rows differ in size, so that no scale can stand in for another."""
    values = torch.randn(experts, outputs, inputs) * inputs**-0.5
    values *= 2 ** torch.randn(experts, outputs, 1).div(2) * 2 ** torch.arange(inputs).div(23).sin()
    stored = (values.mT if transposed else values).contiguous().to(dtype)
    if format is None:
        return Stack(stored, transposed=transposed)
    qdata = [x.view(*stored.shape[:2], -1) for x in buffers_of(stored, QuantSpec(format, stored.shape[2]))]
    return Stack(*qdata, format=format, transposed=transposed)


def exact(x, stack, offsets=None, tokens=None, lora=None, bias=None, topk_weights=None, scale=1.0, onto=None):
    dtype = x.dtype
    x = x.double() if tokens is None else x.double()[tokens]
    results = []
    for expert, ends in enumerate(pairwise([0, len(x)] if offsets is None else offsets.tolist())):
        rows = slice(*ends)
        y = x[rows] @ stack.matrix(expert, torch.float32).double().T
        if lora:
            rank = lora.b.shape[2]
            hidden = (x[rows] @ lora.a[expert].double().T * lora.scale).to(dtype).double()
            taken = 0
            for number, (start, stop) in enumerate(lora.spans):
                b = lora.b[expert, taken : taken + stop - start].double()
                y[:, start:stop] += hidden[:, number * rank : (number + 1) * rank] @ b.T
                taken += stop - start
        if bias is not None:
            y += bias[expert].double() * (1 if topk_weights is None else topk_weights[rows, None])
        results.append(y * scale)
    return torch.cat(results) + (0 if onto is None else onto)


def check(x, *arguments):
    expected = exact(x, *arguments)
    (ours, _), (reference, _) = both(gemv, x, *arguments)
    assert ours.dtype == reference.dtype == x.dtype
    assert relative_error(ours[: len(expected)], expected) < (3e-3 if x.dtype == torch.bfloat16 else 1e-5)
    assert relative_error(reference[: len(expected)], expected) < (5e-3 if x.dtype == torch.bfloat16 else 1e-5)


def check_experts(counts, outputs, inputs, format, dtype, transposed=False, rank=5, spare=3):
    stack = random_stack(len(counts), outputs, inputs, format, dtype, transposed)
    offsets = torch.tensor([0, *counts]).cumsum(0).int()
    rows = sum(counts) + spare
    tokens = torch.randint(11, (rows,), dtype=torch.int32)
    b = torch.randn(len(counts), outputs, rank, dtype=dtype) * 0.2
    lora = LowRank(torch.randn(len(counts), rank, inputs, dtype=dtype), b, ((0, outputs),), inputs**-0.5)
    bias = torch.randn(len(counts), outputs, dtype=dtype)
    check(torch.randn(11, inputs, dtype=dtype), stack, offsets, tokens, lora, bias, torch.rand(rows))


def check_dense(rows, spans, outputs, inputs, format, dtype, rank=6):
    stack = random_stack(1, outputs, inputs, format, dtype)
    b = torch.randn(1, sum(stop - start for start, stop in spans), rank, dtype=dtype) * 0.2
    lora = LowRank(torch.randn(1, len(spans) * rank, inputs, dtype=dtype), b, spans, inputs**-0.5)
    x, bias, onto = (torch.randn(shape, dtype=dtype) for shape in ((rows, inputs), (1, outputs), (rows, outputs)))
    check(x, stack, None, None, lora, bias, None, 0.4, onto)


@pytest.mark.parametrize("format", FORMATS, ids=name_of)
def test_experts_in_each_format_with_a_gather_an_adapter_and_a_bias(dtype, format):
    inputs = 288 if dtype == torch.bfloat16 else 160  # More than a tile and a block, and no multiple of either.
    check_experts([0, 17, 1], 70 if dtype == torch.bfloat16 else 35, inputs, format, dtype)


@pytest.mark.parametrize("format", [None, FP8_ROWS, MXFP8, exhaustive(FP8)], ids=name_of)
def test_experts_that_are_stored_transposed(dtype, format):
    check_experts([2, 0, 3], 137 if format is FP8 else 70, 75, format, dtype, transposed=True)


@pytest.mark.parametrize(("format", "inputs"), [(None, 37), (MXFP8, 37), (NVFP4, 48)], ids=name_of)
def test_a_dense_matrix_of_stacked_projections_of_which_one_has_no_adapter(dtype, format, inputs):
    check_dense(17, ((0, 20), (20, 31), (45, 67)), 67, inputs, format, dtype)


@pytest.mark.parametrize("rows", [exhaustive(70), 131])
@pytest.mark.parametrize("format", [NVFP4, exhaustive(None), exhaustive(FP8), exhaustive(MXFP4)], ids=name_of)
def test_the_tiles_for_many_tokens(format, rows, monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        interpret_bf16(monkeypatch)
    check_dense(rows, ((0, 130),), 130, 160, format, torch.bfloat16)


@pytest.mark.parametrize("rows", [1, 16, 64, 128])
@pytest.mark.parametrize(("outputs", "least"), [(2048, 128), (5120, 80)])
def test_a_dense_matrix_is_spread_over_an_h100_in_one_wave(rows, outputs, least, monkeypatch):
    from headrace.kernels.moe.gemv_triton import choose_tile

    monkeypatch.setattr("headrace.kernels.arch.multiprocessors", lambda _: 132)
    x = SimpleNamespace(dtype=torch.bfloat16, is_cuda=True, device=None)
    tile = choose_tile(x, Stack(torch.empty(1, outputs, 0)), rows)
    assert least <= -(-rows // tile.tokens) * outputs // tile.outputs <= 132


@pytest.mark.parametrize("format", [NVFP4, MXFP4], ids=name_of)
def test_every_e2m1_code_is_exact_at_every_place_and_far_outside_fp16s_range(dtype, format):
    codes = (torch.arange(16)[:, None] + torch.arange(32) * 3) % 16
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)[None]
    bounds = (1, 126) if format is NVFP4 else (60, 190)  # The first has E4M3's smallest subnormal and its largest.
    scales = torch.linspace(*bounds, 16 * 32 // format.block).to(torch.uint8).view(1, 16, -1)
    if format is NVFP4:
        scales[:, ::3] |= 0x80  # the sign
    factors = torch.full((1, 16, 1), 2.0**-7).view(torch.uint8) if format is NVFP4 else None
    stack = Stack(packed, scales, factors, format)
    x = torch.diag(2.0 ** torch.arange(-32, 32, 2)).to(dtype)
    (ours, _), _ = both(gemv, x, stack)
    assert torch.equal(ours.cpu().double(), exact(x, stack))


@pytest.mark.gpu
@pytest.mark.parametrize("format", [FP8_ROWS, NVFP4], ids=name_of)
@pytest.mark.parametrize("tokens", [8, 64, 256])
def test_on_a_full_gpu_equal_experts_give_equal_bits(format, tokens):
    """A race shows only where programs compete for a multiprocessor."""
    stack = random_stack(1, 1536, 2048, format, torch.bfloat16)
    x = torch.randn(tokens, 2048).bfloat16()
    copies = Stack(*(None if each is None else each.cuda().repeat(64, 1, 1) for each in stack[:3]), format)
    offsets = torch.arange(65, dtype=torch.int32, device="cuda") * tokens
    y = torch.cat([gemv(x.cuda().repeat(64, 1), copies, offsets) for _ in range(4)]).view(-1, tokens, 1536)
    assert (y == y[0]).all() and relative_error(y[0], exact(x, stack)) < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS, ids=name_of)
@pytest.mark.parametrize("tokens", [1, 40, 300])
def test_at_real_sizes(format, tokens):
    torch.manual_seed(0)
    counts = [0, tokens, 2 * tokens, tokens // 2 + 1]
    check_experts(counts, 1536, 2048, format, torch.bfloat16, rank=16)
    check_experts(counts, 2880, 2880, format, torch.bfloat16, transposed=not format or format.bits == 8, rank=8)
    check_dense(tokens, ((0, 4096), (4096, 4608), (4608, 5120)), 5120, 2048, format, torch.bfloat16, rank=16)
    if format is None:
        check(torch.randn(tokens, 2048).bfloat16(), random_stack(1, 48, 2048, None, torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "outputs"), [(1, 2048), (64, 2048), (128, 2048), (64, 5120), (128, 5120)])
def test_each_tile_of_a_dense_matrix(tokens, outputs):
    check_dense(tokens, ((0, outputs),), outputs, 4096, None, torch.bfloat16, rank=16)


@pytest.mark.gpu
def test_in_a_graph_the_adapters_term_waits_for_an_a_that_is_slower_than_the_weight():
    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    x = random(16, 1024)
    stack = Stack(random(1, 16, 1024))
    lora = LowRank(random(1, 1 << 14, 1024), random(1, 16, 1 << 14), ((0, 16),), 0.03)
    out = random(16, 16)
    replay = capture_function(lambda: out.copy_(gemv(x, stack, lora=lora)), torch.cuda.Stream())
    for _ in range(3):
        x.normal_()
        replay()
        assert relative_error(out, exact(x, stack, lora=lora)) < 3e-3
