"""Muon's kernels: Triton against the references, and Newton-Schulz against the singular value decomposition."""

import pytest
import torch

from headrace.base.matrices import Band, Matrices
from headrace.kernels.basic import rounding
from headrace.kernels.optim import muon
from headrace.kernels.optim.adamw import Update
from headrace.kernels.optim.adamw_8bit import dequantize_exp_avg, quantize_exp_avg
from headrace.kernels.optim.newton_schulz import Scratch, orthogonalize
from tests.kernels.compare import DEVICE, assert_near, both
from tests.tiny import relative_error

OFFSET = 2**32 - 1000


def update_of(commit=True, learning_rate=0.1):
    scalars = [torch.tensor(x) for x in (commit, learning_rate, 0.5, 0.19, 0.0975)]
    return Update(*scalars, torch.tensor(-77, dtype=torch.int32), 0.9, 0.95, 1e-8)


def spoilt_gradient(size):
    gradient = torch.randn(size)
    gradient[:3] = torch.tensor([torch.nan, torch.inf, 1e30])
    return gradient


@pytest.mark.parametrize("state", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("commit", [True, False])
def test_nesterov(dtype, state, commit):
    gradient, exp_avg = spoilt_gradient(5000).to(dtype), torch.randn(5000).to(state)
    arguments = (gradient, exp_avg, torch.zeros_like(gradient), OFFSET, update_of(commit))
    (_, ours), (_, theirs) = both(muon.nesterov, *arguments)
    assert torch.equal(ours[1].cpu(), theirs[1])
    assert torch.equal(theirs[1][:3], exp_avg[:3]) and torch.equal(theirs[1], exp_avg) != commit
    if commit:
        assert_near(ours[2], theirs[2])
        assert_near(theirs[2][3:], (0.9025 * exp_avg.float() + 0.0975 * 0.5 * gradient.float())[3:].to(dtype))
        assert not theirs[2][:3].any()


@pytest.mark.parametrize("width", [20, 256, 300])
@pytest.mark.parametrize("commit", [True, False])
def test_nesterov_8bit(dtype, width, commit):
    size = 7 * width
    gradient = spoilt_gradient(size).to(dtype)
    codes, scales = quantize_exp_avg(torch.randn(size), torch.zeros(size, dtype=torch.int32), width)
    arguments = (gradient, codes, scales, width, torch.zeros_like(gradient), OFFSET, update_of(commit))
    (_, ours), (_, theirs) = both(muon.nesterov_8bit, *arguments)
    assert torch.equal(ours[1].cpu(), theirs[1]) and torch.equal(ours[2].cpu(), theirs[2])
    assert torch.equal(theirs[1], codes) != commit
    if commit:
        exact, direction = dequantize_exp_avg(codes, scales, width), torch.empty_like(gradient)
        muon.nesterov(gradient, exact, direction, OFFSET, update_of())
        assert torch.equal(theirs[4], direction)
        assert_near(ours[4], direction)
        assert relative_error(dequantize_exp_avg(theirs[1], theirs[2], width), exact) < 0.05


@pytest.mark.parametrize("precision", ["fp32", "bf16", "master"])
@pytest.mark.parametrize("update", [update_of(), update_of(commit=False), update_of(learning_rate=0.0)])
def test_descend(precision, update):
    torch.manual_seed(0)
    value, direction = torch.randn(2, 5000).bfloat16().float()
    param = value if precision == "fp32" else value.bfloat16()
    master = value if precision == "master" else None
    dither = 3 * 2**31 - 1000
    (_, ours), (_, theirs) = both(
        muon.descend, param, master, spoilt_gradient(5000), direction, OFFSET, 0.1, update, dither
    )
    assert torch.equal(ours[0].cpu(), theirs[0])
    expected = value - update.commit * update.learning_rate * (direction + 0.1 * value)
    expected[:3] = value[:3]
    if master is not None:
        assert torch.equal(ours[1].cpu(), expected)
        assert torch.equal(theirs[0], rounding.cast(expected, torch.bfloat16, dither))
    assert_near(theirs[0], expected.to(param.dtype))
    assert torch.equal(theirs[0][:3], param[:3])
    assert torch.equal(theirs[0], param) != bool(update.commit and update.learning_rate)


def test_updates_far_below_a_bf16_step_survive_on_average():
    param = torch.ones(100_000, dtype=torch.bfloat16)
    muon.descend(param, None, torch.ones_like(param), torch.ones_like(param), 0, 0.0, update_of(learning_rate=1e-4))
    assert 1 - param.double().mean().item() == pytest.approx(1e-4, rel=0.1)


def by_singular_values(matrix):
    left, values, right = torch.linalg.svd(matrix.double().cpu(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return 0.2 * max(matrix.shape) ** 0.5 * (left * values) @ right


def orthogonalized(stack, matrices):
    result = stack.to(DEVICE, copy=True)
    first, second, *squares = torch.full((4, stack.numel()), torch.nan, dtype=stack.dtype, device=DEVICE)
    orthogonalize(result.view(-1), matrices, Scratch((first, second), tuple(squares)))
    return result


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.04)])
def test_newton_schulz_takes_each_matrix_of_each_unit_alone(transposed, precision, tolerance):
    torch.manual_seed(0)
    matrices = Matrices((Band((2, 2, 7), repeats=5), Band((60, 1))), inputs=20, transposed=transposed)
    owners = torch.tensor(([0] * 2 + [1] * 2 + [2] * 7) * 5 + [3] * 60 + [4])
    stack = (torch.randn(3, len(owners), 20) * 10.0 ** -owners[:, None]).to(precision)
    stack[1] = 0  # an expert that never had a token
    result = orthogonalized(stack.mT.contiguous(), matrices).mT if transposed else orthogonalized(stack, matrices)
    assert not result[1].any()
    for unit in (0, 2):
        for rows in (owners == owner for owner in range(5)):
            assert relative_error(result[unit].cpu()[rows], by_singular_values(stack[unit, rows])) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize(("outputs", "inputs"), [((768, 768), 2048), ((2048,), 768)], ids=["fc1", "fc2"])
def test_newton_schulz_on_experts_of_a_real_size(outputs, inputs):
    torch.manual_seed(0)
    stack = torch.randn(10, sum(outputs), inputs).bfloat16()
    result = orthogonalized(stack, Matrices((Band(outputs),), inputs))
    last = outputs[-1]
    assert relative_error(result[-1, -last:], by_singular_values(stack[-1, -last:])) < 0.04
