"""8-bit moments, and the guard against gradients that are not finite, in the references and in Triton."""

import pytest
import torch

from headrace.kernels.basic.rng import make_key, random_bits
from headrace.kernels.optim.adamw import Update, adamw
from headrace.kernels.optim.adamw_8bit import adamw_8bit, count_scales, dequantize_moments, quantize_moments
from headrace.kernels.selection import triton_kernel
from tests.tiny import relative_error

FIRST = 2**32 - 1000
SHAPES = [(1100, 1), (90, 12), (7, 300), (3, 768), (1, 49155)]


def run_triton(kernel, *arguments):
    """On the GPU if there is one, and otherwise in Triton's interpreter. The results come back in place."""
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    *rest, update = arguments
    rest, update = ([x.to(device) if torch.is_tensor(x) else x for x in xs] for xs in (rest, update))
    triton_kernel(kernel.__wrapped__)(*rest, Update(*update))
    for original, result in zip(arguments, rest, strict=False):
        if torch.is_tensor(original):
            original.copy_(result)


@pytest.fixture(params=["reference", "interpreted", pytest.param("compiled", marks=pytest.mark.gpu)])
def run(request):
    if request.param == "interpreted" and torch.cuda.is_available():
        pytest.skip("the interpreter is off")
    return (lambda kernel, *arguments: kernel(*arguments)) if request.param == "reference" else run_triton


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def update(step=3, rate=0.1, beta2=0.95, commit=True):
    scalars = (torch.tensor(x) for x in (commit, rate, 0.5, 1 - 0.9**step, 1 - beta2**step))
    return Update(*scalars, torch.tensor(make_key(step), dtype=torch.int32), 0.9, beta2, 1e-8)


def noise(count):
    return random_bits(1, 0, count, "cpu")


def zero_state(count, width):
    return [*torch.zeros(2, count, dtype=torch.uint8), torch.zeros(count_scales(count, width), dtype=torch.int32)]


def some_tensors(rows, width, dtype=torch.bfloat16, gradient_dtype=torch.bfloat16):
    """Value, gradient, mean, variance and scales, with zeros and with more range than a block holds."""
    count = rows * width
    size = (3 * torch.randn(count)).exp() * (torch.rand(count) > 0.1)
    value, gradient, exp_avg = torch.randn(count), *(torch.randn(2, count) * size)
    return [
        value.to(dtype),
        gradient.to(gradient_dtype),
        *quantize_moments(exp_avg, size.square(), noise(count), width),
    ]


def copies(tensors):
    return [None if x is None else x.clone() for x in tensors]


def same(ours, theirs):
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(ours, theirs, strict=True))


def test_the_codes_are_those_of_the_documented_format():
    exp_avg, exp_avg_sq = torch.tensor([[1.0, -0.5, 0.0, 1.125 * 2**-15, 2**-16], [4.0, 3.75, 0.0, 2**-29, 1e-44]])
    codes = quantize_moments(exp_avg, exp_avg_sq, noise(5), 5)
    assert [x.tolist() for x in codes] == [[127, 128 + 119, 0, 8, 0], [255, 254, 0, 7, 1], [127 * 8 + (129 * 8 << 16)]]
    exp_avg[-1] = 0
    exp_avg_sq[-1] = 1.25 * 2**-30
    assert same(dequantize_moments(*codes, 5), (exp_avg, exp_avg_sq))
    assert same(dequantize_moments(*zero_state(600, 300), 300), torch.zeros(2, 600))


@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_each_block_of_each_row_has_its_own_range(rows, width):
    sizes = 2.0 ** torch.randint(-100, 100, (rows, count_scales(width, width)))
    x = (sizes.repeat_interleave(256, 1)[:, :width] * (1 + 100 * torch.rand(rows, width))).flatten()
    exp_avg, exp_avg_sq = dequantize_moments(*quantize_moments(-x, x, noise(len(x)), width), width)
    assert (exp_avg / x + 1).abs().max() < 1 / 8
    assert (exp_avg_sq / x - 1).abs().max() < 1 / 8


@pytest.mark.parametrize(("rows", "width"), SHAPES)
@pytest.mark.parametrize("dtypes", [(torch.bfloat16,) * 2, (torch.bfloat16, torch.float32), (torch.float32,) * 2])
def test_a_step_is_adamw_on_the_decoded_moments_and_then_rounds(run, rows, width, dtypes):
    tensors = some_tensors(rows, width, *dtypes)
    value = tensors[0].float().clone()
    exp_avg, exp_avg_sq = dequantize_moments(*tensors[2:], width)
    adamw(value, None, tensors[1], exp_avg, exp_avg_sq, FIRST, 0.1, update())
    reference = copies(tensors)
    adamw_8bit(*reference, width, FIRST, 0.1, update())
    run(adamw_8bit, *tensors, width, FIRST, 0.1, update())
    assert same(
        tensors[2:], quantize_moments(exp_avg, exp_avg_sq, random_bits(update().key, FIRST, len(value), "cpu"), width)
    )
    assert relative_error(tensors[0].float(), value) < (4e-3 if dtypes[0] == torch.bfloat16 else 1e-5)
    if dtypes[0] == torch.bfloat16:
        assert (tensors[0] == reference[0]).float().mean() > 0.99


@pytest.mark.parametrize("width", [12, 300, 768])
def test_the_result_does_not_depend_on_how_rows_are_split(run, monkeypatch, width):
    tensors = some_tensors(7, width)
    whole = copies(tensors)
    run(adamw_8bit, *whole, width, FIRST, 0.1, update())
    monkeypatch.setattr("headrace.kernels.optim.adamw_8bit.CHUNK", 2 * width + 1)
    for start, stop in ((1, 6), (0, 1), (6, 6), (6, 7)):
        piece = [x.view(7, -1)[start:stop].flatten() for x in tensors]
        run(adamw_8bit, *piece, width, FIRST + start * width, 0.1, update())
    assert same(tensors, whole)


def test_without_commit_nothing_changes_and_without_a_learning_rate_no_weight(run):
    tensors = some_tensors(7, 300)
    tensors[0][:100] = -0.0
    before = copies(tensors)
    run(adamw_8bit, *tensors, 300, FIRST, 0.1, update(commit=False))
    assert same(tensors, before)
    run(adamw_8bit, *tensors, 300, FIRST, 0.1, update(rate=0.0))
    assert [same([a], [b]) for a, b in zip(tensors, before, strict=True)] == [True, True, False, False, False]


def test_no_update_blows_up_beside_an_outlier(run):
    state = zero_state(1024, 256)
    largest = 0
    for step in range(1, 21):
        value = torch.zeros(1024)
        gradient = torch.randn(1024) * (step < 10)
        gradient[::256] *= 1e6
        gradient[1::256] = 0
        run(adamw_8bit, value, gradient, *state, 256, 0, 0.0, update(step, rate=1.0))
        largest = max(largest, value.abs().max())
        assert torch.equal(state[1] == 0, torch.arange(1024) % 256 == 1)
    assert 0.99 < largest < 1.5


def test_the_extremes_of_fp32_stay_finite_and_above_zero(run):
    gradient = torch.tensor([3.68e19, 1e-21]).repeat_interleave(256)
    state = zero_state(512, 256)
    run(adamw_8bit, torch.zeros(512), gradient, *state, 256, 0, 0.0, update(beta2=0.0))
    assert dequantize_moments(*state, 256)[1].unique().tolist() == [2.0**-129, 1.875 * 2**127]


def test_slow_decay_is_unbiased():
    value, gradient = torch.zeros(2, 8192)
    state = quantize_moments(torch.ones(8192), torch.ones(8192), noise(8192), 256)
    for step in range(1, 701):
        adamw_8bit(value, gradient, *state, 256, 0, 0.0, update(step, beta2=0.999)._replace(beta1=0.999))
    exp_avg, exp_avg_sq = dequantize_moments(*state, 256)
    assert [exp_avg.mean(), exp_avg_sq.mean()] == pytest.approx([0.999**700] * 2, rel=0.01)


def test_weight_mean_and_variance_round_without_bias_and_independently():
    count = 1 << 16
    value = torch.ones(count, dtype=torch.bfloat16)
    state = zero_state(count, 256)
    adamw_8bit(value, torch.full((count,), 3.9), *state, 256, 0, 0.0, update(1, rate=1e-3))
    rounded = torch.stack([1 - value.float(), *dequantize_moments(*state, 256)])
    assert rounded[0].mean() == pytest.approx(1e-3, rel=0.03)
    assert rounded[1:].mean(1).tolist() == pytest.approx([0.1 * 1.95, 0.05 * 1.95**2], rel=1e-3)
    assert (rounded.corrcoef() - torch.eye(3)).abs().max() < 0.02


def spoiled(gradient):
    """The gradient with elements that cannot be used, and where those are."""
    gradient = gradient.clone()
    bad = torch.arange(len(gradient)) % 101 < 4
    gradient[bad] = torch.tensor([torch.nan, torch.inf, -torch.inf, -1e20], dtype=gradient.dtype).repeat(6)
    return gradient, bad


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["fp32", "master", "bf16"])
def test_an_element_whose_gradient_is_not_finite_is_left_alone(run, kind):
    value, gradient, exp_avg = torch.randn(3, 600).bfloat16().to(torch.bfloat16 if kind == "bf16" else torch.float32)
    before = [value.bfloat16(), value] if kind == "master" else [value, None]
    before += [gradient, exp_avg, exp_avg.square()]
    clean = copies(before)
    tensors = copies(before)
    tensors[2], bad = spoiled(gradient)
    for each in (clean, tensors):
        run(adamw, *each, FIRST, 0.1, update())
    for index in (0, 1, 3, 4) if kind == "master" else (0, 3, 4):
        assert torch.equal(tensors[index], before[index].where(bad, clean[index]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_element_whose_gradient_is_not_finite_is_left_alone_in_8_bits(run):
    value, gradient, exp_avg = torch.randn(3, 600).bfloat16()
    before = [value, gradient, *quantize_moments(exp_avg.float(), 1 + torch.rand(600), noise(600), 300)]
    clean = copies(before)
    tensors = copies(before)
    lost = copies(before)
    (tensors[1], bad) = spoiled(gradient)
    lost[1] = torch.full_like(gradient, torch.nan)
    for each in (clean, tensors, lost):
        run(adamw_8bit, *each, 300, FIRST, 0.1, update())
    old, new, actual = (torch.stack([x[0].float(), *dequantize_moments(*x[2:], 300)]) for x in (before, clean, tensors))
    assert torch.equal(actual, old.where(bad, new))
    assert same([lost[0], *lost[2:]], [value, *before[2:]])
