"""The 8-bit kernels and their references against the plain definition: with empty groups, zero rows and outliers."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from headrace.kernels.basic import norm, swiglu
from headrace.kernels.moe.scaled_mm import one_expert, scaled_grouped_mm, scaled_grouped_wgrad, scaled_wgrad
from headrace.kernels.quant.fp8 import Fp8Tensor, Operand, quantize_into, quantize_rows, transpose_matrices
from headrace.model.core.quant import fp8_weight
from tests.fp8_reference import MODES, by_columns, by_rows
from tests.kernels.compare import DEVICE, both
from tests.tiny import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def awkward(rows, width, dtype):
    """Rows of very different sizes, one of zeros, and one with an outlier."""
    x = torch.randn(rows, width) * 2.0 ** torch.randint(-5, 6, (rows, 1))
    x[1] = 0
    x[2, 3] = 3000
    return x.to(dtype)


def stack(x, mode):
    return fp8_weight(SimpleNamespace(role="x"), {"x": x}, quantize_rows(x[0], mode), False)


def assert_product(actual, expected, mode):
    """Row by row, so that large ones hide nothing. A GPU's FP8 instruction keeps about 14 bits of its sum."""
    coarse = actual.dtype == torch.bfloat16 or (actual.is_cuda and mode == "fp8")
    errors = (actual.double().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    assert (errors < (8e-3 if coarse else 1e-5)).all(), errors.max()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("width", [20, 96, 2880])
def test_rows_round_as_defined(dtype, mode, width):
    x = awkward(7, width + 8, dtype)[:, :width]
    x[3, :5] = torch.tensor([448, 449, 17, 19, 2**-10])  # the edge of a scale, and ties
    x[4, 0], x[5] = 448, x[5] * 1e-38
    for _, (_, out) in both(quantize_into, x, Fp8Tensor.empty(x, x.shape, mode)):
        dequantized = Fp8Tensor(out.qdata.cpu(), out.scales.cpu(), dtype).dequantize()
        assert torch.equal(dequantized.double(), by_rows(x, mode))


def test_a_weights_row_keeps_its_largest_element(dtype):
    x = awkward(7, 300, dtype)
    for _, (_, out, _) in both(quantize_into, x, Fp8Tensor.empty(x, x.shape, "fp8"), True):
        dequantized = Fp8Tensor(out.qdata.cpu(), out.scales.cpu(), dtype).dequantize()
        assert torch.equal(dequantized, by_rows(x, "fp8", weight=True).float())
        assert dequantized[2, 3] == pytest.approx(x[2, 3].item(), rel=1e-6)


@pytest.mark.parametrize("rows", [50, 64, pytest.param(1 << 18, marks=pytest.mark.gpu)])
def test_a_gradient_over_many_tokens_loses_nothing_of_its_mean(dtype, rows):
    dy = torch.randn(rows, 32, dtype=dtype) + 0.3
    x = torch.randn(rows, 48, dtype=dtype) + 0.3
    expected = by_columns(dy, "fp8").T @ by_columns(x, "fp8")
    held = torch.randn(32, 48, dtype=dtype)
    dy = quantize_rows(dy, "fp8")
    x = quantize_rows(x, "fp8")
    for _, written in both(scaled_wgrad, held, dy, x, True):
        assert_product(written[0], held + expected, "fp8")
    for _, written in both(scaled_grouped_wgrad, one_expert(x), dy, x, held[None], False):
        assert_product(written[3][0], expected, "fp8")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_reaches_every_product(mode, fault):
    torch.manual_seed(0)
    x = torch.randn(5, 32)
    weight = stack(torch.randn(1, 32, 32), mode)
    offsets = torch.tensor([0, 5]).int()
    x[2, 7] = fault
    for _, (_, out) in both(quantize_into, x, Fp8Tensor.empty(x, x.shape, mode)):
        x8 = Fp8Tensor(out.qdata.cpu(), out.scales.cpu(), x.dtype)
        for y, _ in both(scaled_grouped_mm, offsets, x8, weight):
            assert y.isfinite().all(1).tolist() == [True, True, False, True, True]
        for _, written in both(scaled_grouped_wgrad, offsets, x8, x8, torch.zeros(1, 32, 32), False):
            assert not written[3].isfinite().all()


SHAPES = [
    ([0, 3, 0, 130, 64, 0], 20, 70),
    ([0, 0], 48, 32),
    ([128, 1, 127], 144, 272 if DEVICE == "cuda" else 176),
    pytest.param([0, 3, 0, 700, 128, 0, 129, 0], 2880, 3600, marks=pytest.mark.gpu),
    pytest.param([700, 0, 129, 1, 0, 128] * 20, 256, 528, marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("counts", "inner", "outer"), SHAPES, ids=lambda x: str(x)[:20])
def test_grouped_mm_and_wgrad(dtype, mode, counts, inner, outer, tiles):
    used = sum(counts)
    offsets = torch.tensor([0, *counts]).cumsum(0).int()
    tokens = torch.cat([torch.randint(0, 50, (used,)), torch.full((9,), 2**30)]).int()
    x = awkward(50, inner, dtype)
    dy = awkward(used + 9, outer, dtype)
    dy[used:] = torch.nan
    weight = awkward(len(counts) * outer, inner, dtype).view(-1, outer, inner)
    x8 = quantize_rows(x, mode)
    dy8 = quantize_rows(dy, mode)
    weight8 = stack(weight, mode)
    groups = [(x[tokens[a:b]], dy[a:b], w) for (a, b), w in zip(pairwise(offsets.tolist()), weight, strict=True)]

    expected = torch.cat([by_rows(x, mode) @ by_rows(w, mode, weight=True).T for x, _, w in groups])
    for y, _ in both(scaled_grouped_mm, offsets, x8, weight8, tokens):
        assert_product(y[:used], expected, mode)
    expected = torch.cat([by_rows(dy, mode) @ by_columns(w, mode, weight=True) for _, dy, w in groups])
    for (codes, scales), _ in both(transpose_matrices, weight8.qdata, weight8.scales):
        for dx, _ in both(scaled_grouped_mm, offsets, dy8, Fp8Tensor(codes, scales, dtype)):
            assert_product(dx[:used], expected, mode)

    expected = torch.stack([by_columns(dy, mode).T @ by_columns(x, mode) for x, dy, _ in groups])
    for _, written in both(
        scaled_grouped_wgrad, offsets, dy8, x8, torch.full_like(weight, torch.nan), False, None, tokens
    ):
        assert_product(written[3].flatten(1), expected.flatten(1), mode)
    held = torch.randn(len(counts), inner, outer) * 100
    for _, written in both(scaled_grouped_wgrad, offsets, x8, dy8, held, True, tokens, None):
        assert_product(written[3].flatten(1), (held + expected.mT).flatten(1), mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rank", [5, *(pytest.param(rank, marks=pytest.mark.gpu) for rank in (16, 48))])
def test_adapters_and_biases_join_unquantised(dtype, mode, rank, tiles):
    offsets = torch.tensor([0, 130, 130, 141]).int()
    topk_weights = torch.rand(141)
    x, weight, lora_hidden = (torch.randn(shape, dtype=dtype) for shape in [(141, 48), (3, 272, 48), (141, rank)])
    lora_b = torch.randn(3, 272, rank, dtype=dtype).mT
    bias = torch.randn(3, 272, dtype=dtype) * 8
    expert = torch.bucketize(torch.arange(141), offsets[1:], right=True)
    expected = (by_rows(weight, mode, weight=True)[expert] @ by_rows(x, mode)[..., None])[..., 0]
    expected += (lora_hidden.double()[:, None] @ lora_b.double()[expert])[:, 0] + topk_weights[:, None] * bias[expert]
    for y, _ in both(
        scaled_grouped_mm,
        offsets,
        quantize_rows(x, mode),
        stack(weight, mode),
        None,
        lora_hidden,
        lora_b,
        bias,
        topk_weights,
    ):
        assert_product(y, expected, mode)


def room(x, width, plain=True):
    return Operand(x.new_zeros(len(x), width) if plain else None, Fp8Tensor.empty(x, (len(x), width), "fp8"))


def assert_both_forms(operand, rows):
    plain, (codes, scales, dtype) = operand
    dequantized = Fp8Tensor(codes.cpu(), scales.cpu(), dtype).dequantize()
    assert torch.equal(dequantized[:rows].double(), by_rows(plain[:rows].cpu(), "fp8"))


@pytest.mark.parametrize(
    ("width", "activation"),
    [
        (12, swiglu.PLAIN),
        (768, swiglu.PLAIN),
        (300, swiglu.Activation(kind="relu2")),
        (2880, swiglu.Activation(0.5, 1.702, 1.0, interleaved=True)),
    ],
)
def test_producers_quantise_what_they_would_have_written(dtype, width, activation):
    x = awkward(7, activation.inputs * width, dtype)
    dy = awkward(7, width, dtype)
    settings = (torch.rand(7), torch.tensor([6], dtype=torch.int32), activation)
    forward = both(swiglu.swiglu_into, x, *settings, room(x, width))
    backward = both(swiglu.swiglu_backward, dy, x, *settings, room(x, x.shape[1]), room(x, width))
    normed = both(norm.rms_norm_into, dy, dy[0], 1e-2, room(x, width))
    for ((_, ours), (_, theirs)), place in [(forward, 4), (backward, 5), (backward, 6), (normed, 3)]:
        assert_both_forms(ours[place], 6)
        assert relative_error(ours[place].plain[:6], theirs[place].plain[:6]) < (1e-5 if dtype.itemsize == 4 else 4e-3)
    (_, alone), _ = both(swiglu.swiglu_into, x, *settings, room(x, width, plain=False))
    assert torch.equal(*(each[4].fp8.qdata[:6].view(torch.uint8) for each in (alone, forward[0][1])))
