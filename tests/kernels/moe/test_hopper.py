"""Hopper's grouped GEMMs against their references. Without a GPU, they run on a model of Gluon."""

import json

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.workloads import SLICE
from headrace.config import Options
from headrace.kernels import arch
from headrace.kernels.basic.swiglu import Activation
from headrace.kernels.m_tiles_triton import list_experts, list_m_tiles
from headrace.kernels.moe import grouped_mm, scaled_mm
from headrace.kernels.moe.hopper import support
from headrace.kernels.quant.fp8 import quantize_rows
from headrace.kernels.quant.fp8_triton import transpose_m_tiles
from headrace.planner.hardware import load_hardware
from headrace.planner.machine import described_machine
from headrace.train.build import build_config
from tests.kernels.compare import DEVICE, assert_near, moved
from tests.kernels.moe import hopper_model
from tests.kernels.moe.permuted import assert_right_and_repeatable, full_size_routing
from tests.kernels.quant.test_fp8 import assert_product, awkward, stack
from tests.planner.tracing import trace_step

COUNTS = [0, 3, 0, 200, 64, 0]  # Some tiles have rows for only one consumer.
USED = sum(COUNTS)
OFFSETS = torch.tensor([0, *COUNTS]).cumsum(0).int()
E = len(COUNTS)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def load(request, monkeypatch):
    if request.param != DEVICE or (DEVICE == "cuda" and not arch.is_hopper(DEVICE)):
        pytest.skip("The model needs Triton's interpreter, and the kernels need Hopper.")
    monkeypatch.setattr(arch, "multiprocessors", lambda _: 2)  # Then each program takes several tiles.
    torch.manual_seed(0)
    return hopper_model.launchers().get if DEVICE == "cpu" else support.load


def random(*shape, scale=1.0):
    return (torch.randn(shape) * scale).bfloat16()


def permuted(*shape):
    """Rows past the last offset are NaN."""
    return torch.cat([random(USED, *shape), torch.full((9, *shape), torch.nan).bfloat16()])


def some_tokens():
    return torch.cat([torch.randint(0, 50, (USED,)), torch.full((9,), 2**30)]).int()


def on_device(*arguments):
    return [moved(x, DEVICE) for x in arguments]


@pytest.mark.parametrize(
    ("gathers", "transposed", "width", "rank", "extra"),
    [
        (True, True, 264, 0, None),
        (True, False, 376, 69, "bias"),
        (False, True, 456, 8, "weighted bias"),
        (False, False, 264, 0, "residual"),
        (False, True, 376, 8, "residual"),
        (True, False, 24, 0, "bias"),
        (True, True, 2056, 8, "bias"),  # Its programs are in step.
    ],
)
def test_the_product_with_each_addition(load, gathers, transposed, width, rank, extra):
    x, tokens = (random(50, 136), some_tokens()) if gathers else (permuted(136), None)
    weight = random(E, width, 136, scale=0.1).mT if transposed else random(E, 136, width, scale=0.1)
    lora = (permuted(rank), random(E, rank, width, scale=0.3)) if rank else (None, None)
    bias = (random(E, width) if extra else None, permuted().float() if extra == "weighted bias" else None)
    onto = permuted(width) if extra == "residual" else None
    expected = grouped_mm.grouped_mm(x, weight, OFFSETS, tokens, *lora, *bias)
    arguments = on_device(x, weight, OFFSETS, torch.full_like(expected, 7), tokens, *lora, *bias, onto)
    load("mm").grouped_mm_into(*arguments)
    assert_near(arguments[3], expected if onto is None else expected + onto, USED)
    assert (arguments[3][USED:] == 7).all()


@pytest.mark.parametrize(
    ("gathers", "dgrad", "width", "rank", "extra"),
    [
        (True, False, 272, 0, None),
        (True, True, 368, 69, "bias"),
        (False, False, 464, 24, "weighted bias"),
        (False, True, 256, 5, None),
        (False, False, 272, 16, "residual"),
        (False, True, 32, 48, None),
    ],
)
def test_the_fp8_product_with_each_addition(load, gathers, dgrad, width, rank, extra):
    x = quantize_rows(awkward(50 if gathers else USED + 9, 656, torch.bfloat16), "fp8")
    weight = stack(random(E, 656, width), "fp8").transposed() if dgrad else stack(random(E, width, 656), "fp8")
    lora = (permuted(rank), random(E, rank, width) if dgrad else random(E, width, rank).mT) if rank else (None, None)
    bias = (random(E, width, scale=8) if extra else None, permuted().float() if extra == "weighted bias" else None)
    rest = (some_tokens() if gathers else None, *lora, *bias, permuted(width) * 8 if extra == "residual" else None)
    expected = scaled_mm.scaled_grouped_mm(OFFSETS, x, weight, *rest)
    arguments = on_device(x.qdata, weight.qdata.mT, OFFSETS, torch.full_like(expected, 7), *rest)
    load("mm").grouped_mm_into(*arguments, on_device(x.scales, weight.scales))
    assert_product(arguments[3][:USED], expected[:USED].double(), "fp8")
    assert (arguments[3][USED:] == 7).all()


@pytest.mark.parametrize(("keeps_gate_up", "rank"), [(True, 0), (False, 5)])
@pytest.mark.parametrize("layout", ["halves", "interleaved", "interleaved, transposed"])
def test_the_epilogue_applies_the_activation(load, layout, keeps_gate_up, rank):
    weight = random(E, 272, 72, scale=0.12).mT
    weight = weight.contiguous() if "transposed" in layout else weight
    lora = (permuted(rank), random(E, 272, rank, scale=0.25).mT) if rank else (None, None)
    bias = None if layout == "halves" else random(E, 272)
    activation = Activation() if layout == "halves" else Activation(1.5, 1.702, 1.0, True)
    arguments = (random(50, 72), weight, OFFSETS, some_tokens(), *lora, bias, permuted().float(), activation)
    actual = load("mm").grouped_mm_swiglu(*on_device(*arguments), keeps_gate_up)
    assert_near(actual, grouped_mm.grouped_mm_swiglu(*arguments, keeps_gate_up), USED)


@pytest.mark.parametrize(
    ("width", "activation", "needs_act"),
    [(264, Activation(), True), (456, Activation(1.5, 1.702, 1.0), False), (72, Activation(kind="gelu"), True)],
)
def test_the_epilogue_takes_the_activations_backward(load, width, activation, needs_act):
    weight = random(E, 72, width, scale=0.12) if needs_act else random(E, width, 72, scale=0.12).mT
    arguments = (random(50, 72), weight, OFFSETS, some_tokens(), permuted(2 * width), permuted().float(), activation)
    actual = load("mm").grouped_mm_swiglu_backward(*on_device(*arguments), needs_act)
    in_fp32 = [x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for x in arguments]
    dgate_up, dtopk_weights, act = grouped_mm.grouped_mm_swiglu_backward(*in_fp32, needs_act)
    assert_near(actual, (dgate_up.bfloat16(), dtopk_weights, act.bfloat16() if needs_act else None), USED)


@pytest.mark.parametrize("gathered", ["x", "dy"])
@pytest.mark.parametrize(
    ("dtype", "accumulate"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)], ids=str
)
def test_the_weight_gradient_and_its_norm(load, gathered, dtype, accumulate):
    by_token, by_row, tokens = random(50, 136), permuted(264), some_tokens()
    dy, x, *picks = (by_row, by_token, None, tokens) if gathered == "x" else (by_token, by_row, tokens, None)
    out = torch.randn(E, dy.shape[1], x.shape[1], dtype=dtype) * (1 if accumulate else torch.nan)
    arguments = on_device(dy, x, OFFSETS, out, accumulate, *picks)
    norms = load("wgrad_gluon").grouped_wgrad(*arguments, measures=True)
    grouped_mm.grouped_wgrad(dy, x, OFFSETS, out, accumulate, *picks)
    assert_near(arguments[3], out)
    assert (
        norms is None if accumulate else norms.norm().item() == pytest.approx(arguments[3].double().norm().item(), 1e-5)
    )


@pytest.mark.parametrize(
    ("dtype", "accumulate"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)], ids=str
)
def test_the_fp8_weight_gradient(load, dtype, accumulate):
    dy, x = (quantize_rows(awkward(USED, width, torch.bfloat16), "fp8") for width in (136, 264))
    out = torch.randn(E, 136, 264, dtype=dtype) * (100 if accumulate else torch.nan)
    offsets, actual = on_device(OFFSETS, out)
    m_tiles = list_m_tiles(offsets, USED, min_tiles=1)
    operands = (transpose_m_tiles(each, offsets, None, m_tiles) for each in on_device(dy, x))
    load("scaled_wgrad_gluon").scaled_grouped_wgrad(m_tiles.first_tiles, *operands, actual, accumulate)
    scaled_mm.scaled_grouped_wgrad(OFFSETS, dy, x, out, accumulate)
    assert_product(actual.flatten(1), out.flatten(1).double(), "fp8")


def test_beside_nccl_programs_that_leave_early_cover_every_tile(load, monkeypatch):
    monkeypatch.setattr(arch, "runs_collectives", lambda: True)
    monkeypatch.setattr(load("pipeline_gluon"), "TILES_BESIDE_NCCL", 2)
    x, weight, tokens = random(50, 72), random(E, 72, 264), some_tokens()
    y = grouped_mm.grouped_mm(x, weight, OFFSETS, tokens)
    arguments = on_device(x, weight, OFFSETS, torch.zeros_like(y), tokens, None, None, None, None)
    load("mm").grouped_mm_into(*arguments)
    assert_near(arguments[3], y)
    arguments = on_device(x, y, OFFSETS, weight, False, tokens, None)
    load("wgrad_gluon").grouped_wgrad(*arguments)
    grouped_mm.grouped_wgrad(x, y, OFFSETS, weight, False, tokens, None)
    assert_near(arguments[3], weight)


@pytest.mark.parametrize(("with_empty", "order"), [(True, [3, 5, 4, 2, 1, 0]), (False, [3, 1, 4])])
def test_the_weight_gradient_takes_large_and_small_experts_in_turn(with_empty, order):
    table, taken = list_experts(OFFSETS.to(DEVICE), with_empty)
    assert (table[0], taken) == (len(order), 0)
    assert table[1:].view(-1, 3)[: len(order)].tolist() == [[x, *OFFSETS[x : x + 2].tolist()] for x in order]


@pytest.mark.parametrize(("options", "unfused"), [({}, set()), ({"lora_rank": 64}, {"_swiglu_backward"})])
def test_a_step_on_hopper_takes_swiglu_in_its_gemms(tmp_path, options, unfused, monkeypatch):
    monkeypatch.setattr("headrace.train.build.this_machine", lambda *_: described_machine(load_hardware("h100"), 1))
    (tmp_path / "config.json").write_text(json.dumps(SLICE | {"num_hidden_layers": 1}))
    sizes = {"seq_len": 4096, "global_batch_size": 1}
    run_config = build_config(Options(model=str(tmp_path / "config.json"), device="cpu", **sizes, **options))
    launched = set()
    trace_step(run_config, lambda kernel, *_, **__: launched.add(kernel.fn.__name__))
    assert "hopper_grouped_mm" in launched
    assert {name for name in launched if "swiglu" in name} == unfused


def test_without_rows_nothing_is_written_or_added(load):
    x, weight, offsets, tokens = on_device(random(50, 72), random(2, 72, 72), torch.zeros(3).int(), some_tokens())
    out, gradient = x.new_ones(len(tokens), 72), torch.ones_like(weight)
    load("mm").grouped_mm_into(x, weight, offsets, out, tokens, None, None, None, None)
    load("wgrad_gluon").grouped_wgrad(out, x, offsets, gradient, True, None, tokens)
    assert (out == 1).all() and (gradient == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_activation_in_the_epilogue_has_the_bits_of_its_own_kernel_at_full_size(interleaved):
    torch.manual_seed(0)
    offsets, tokens = full_size_routing(32, 4)
    shapes = [(16384, 2048), (32, 1536, 2048), (len(tokens), 16), (32, 1536, 16), (32, 1536)]
    x, weight, lora_hidden, b, bias = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 5 for shape in shapes)
    operands = (x, weight.mT, offsets, tokens, lora_hidden, b.mT, bias if interleaved else None)
    rest = (torch.rand(len(tokens), device="cuda"), Activation(interleaved=interleaved), True)
    fused = grouped_mm.grouped_mm_swiglu
    expected = fused.__wrapped__(*operands, *rest)
    assert_right_and_repeatable(lambda: fused(*operands, *rest), expected)
    assert all(map(torch.equal, fused(*operands, *rest), expected))


@pytest.mark.gpu
def test_the_activations_backward_is_right_and_repeatable_at_full_size():
    torch.manual_seed(0)
    offsets, tokens = full_size_routing(32, 4)
    shapes = [(16384, 2048), (32, 2048, 768), (len(tokens), 1536)]
    dy, weight, gate_up = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    rest = (torch.rand(len(tokens), device="cuda"), Activation(), True)
    fused = grouped_mm.grouped_mm_swiglu_backward
    expected = fused.__wrapped__(dy.float(), weight.float(), offsets, tokens, gate_up.float(), *rest)
    assert_right_and_repeatable(lambda: fused(dy, weight, offsets, tokens, gate_up, *rest), expected)
