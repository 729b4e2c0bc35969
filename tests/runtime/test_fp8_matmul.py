"""`--matmul fp8` and `mxfp8`: what a step computes, and that it does so wherever the weights live."""

from dataclasses import replace
from statistics import median
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import silu

from headrace.errors import UserError
from headrace.kernels.quant.fp8 import Fp8Tensor
from headrace.model.core.linear import linear, linear_backward
from headrace.model.core.lora import LoraSaved
from headrace.model.core.stage import Gradient, Tape
from headrace.planner import machine
from headrace.runtime.distributed.context import DistContext
from tests.fp8_reference import MODES, Product
from tests.oracle import load_tensors
from tests.ranks import on_ranks
from tests.runtime.test_offload import BASE, EARLY, LENGTHS, at_random, disturbed, everything, plainly, resident, steps
from tests.tiny import (
    FAMILIES,
    UNLIKE_FAMILIES_THEN_THE_REST,
    Run,
    assert_close,
    command,
    counting,
    documents,
    flatten,
    relative_error,
    save_model,
    write_jsonl,
)

# Multiples of 16 take Hopper's kernels, and the shared expert's width takes the portable ones.
MODEL = FAMILIES["qwen2_moe"] | {"num_hidden_layers": 3, "moe_intermediate_size": 32}
EXAMPLES = documents(LENGTHS[0])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("matmul"), MODEL)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def test_a_projection_and_its_gradients_are_those_of_the_plain_definition(model, mode):
    weight = Run(model, matmul=mode).config.model.blocks[1][0].weights["out"]
    x, values = leaves((70, 48), weight.shape)
    dy = torch.randn(70, 48)
    (expected := Product.apply(x, values, mode)).backward(dy)
    weights = {"out": values.detach()}
    gradients = {"out": Gradient(torch.empty_like(values), False)}
    actual = linear(weight, weights, x.detach(), LoraSaved(None))
    dx = linear_backward(weight, weights, gradients, dy, x.detach(), LoraSaved(None))
    assert_close(
        {"y": actual, "x": dx, "w": gradients["out"].buffer}, {"y": expected, "x": x.grad, "w": values.grad}, 1e-6
    )


def test_experts_and_their_gradients_are_those_of_the_plain_definition(model, mode):
    first, second = (x for x in Run(model, matmul=mode).config.model.blocks[1] if x.kind in ("fc1", "fc2"))
    x, gates, fc1, fc2 = leaves((50, 48), (50,), (5, 64, 48), (5, 48, 32))
    tokens = torch.randperm(50)
    counts = [0, 41, 0, 8, 1]
    dy = torch.randn(50, 48)
    results = []
    for rows, shares, up, down in zip(x[tokens].split(counts), gates.split(counts), fc1, fc2, strict=True):
        gate, value = Product.apply(rows, up, mode).chunk(2, 1)
        results.append(Product.apply(silu(gate) * value * shares[:, None], down, mode))
    (expected := torch.cat(results)[tokens.argsort()]).backward(dy)

    weights = {"fc1": fc1.detach(), "fc2": fc2.detach()}
    tapes = [Tape(True), Tape(True)]
    gradients = {role: Gradient(torch.full_like(values, torch.nan), False) for role, values in weights.items()}
    routing = {
        "tokens": tokens,
        "permuted_index": tokens.argsort()[:, None],
        "offsets": torch.tensor([0, *counts]).cumsum(0),
    }
    flow = first.forward(
        weights, {"normed": x.detach(), "topk_weights": gates.detach(), **routing}, None, tapes[0], None
    )
    actual = second.forward(weights, flow, None, tapes[1], None)
    dflow = first.backward(
        weights, gradients, second.backward(weights, gradients, {"hidden": dy}, None, tapes[1]), None, tapes[0]
    )
    assert dflow.keys() == {"hidden", "normed", "topk_weights"}
    actual |= {
        "x": dflow["normed"],
        "topk_weights": dflow["topk_weights"],
        **{role: x.buffer for role, x in gradients.items()},
    }
    assert_close(
        actual, {"hidden": expected, "x": x.grad, "topk_weights": gates.grad, "fc1": fc1.grad, "fc2": fc2.grad}, 1e-6
    )


def gradients_of(folder, batches, **options):
    """Each batch's gradient. Adapters take a step first, so that none of theirs is zero."""
    sums = {}
    run = Run(folder, hooks=[lambda ready: sums.update({ready.name: ready.values.cpu().clone()})], **options)
    if run.options.lora_rank:
        run.step(batches[0], 1e-5)
    gradients = []
    for examples in batches:
        run.step(examples)
        gradients.append(flatten(sums))
    return gradients


@pytest.mark.parametrize("recompute", [False, True])
def test_inputs_that_are_saved_in_fp8_give_the_bits_of_those_that_backward_quantises(model, monkeypatch, recompute):
    (saved,) = gradients_of(model, [EXAMPLES], matmul="fp8", recompute=recompute)
    monkeypatch.setattr("headrace.model.core.weight.Weight.saves_fp8_input", False)
    assert torch.equal(saved, *gradients_of(model, [EXAMPLES], matmul="fp8", recompute=recompute))


@pytest.mark.parametrize("adapters", [{}, {"lora_rank": 2, "lora_dropout": 0.1}], ids=["whole", "lora"])
@pytest.mark.parametrize("family", UNLIKE_FAMILIES_THEN_THE_REST)
def test_each_family_has_nearly_its_unquantised_gradient(folders, family, adapters):
    """Tiny models are touchy, each in its own way. So the measure is what rounding only the weights does.

    One token that takes another expert can triple a batch's error, hence the median.
    """
    batches = [documents(LENGTHS[0], seed) for seed in range(3)]
    exact = gradients_of(folders(family), batches, **adapters)

    def error(**options):
        actual = gradients_of(folders(family), batches, **options, **adapters)
        return median(map(relative_error, actual, exact))

    rounded = error(weight_format="mxfp8")
    for mode in MODES:
        assert 0.01 < error(matmul=mode) < 2.5 * rounded


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "adapters"), [("qwen3_moe", {}), ("gpt_oss", {}), ("gpt_oss", {"lora_rank": 2})], ids=str
)
def test_a_gpu_is_nearer_to_the_cpus_reference_than_that_is_to_the_unquantised_step(folders, family, adapters, mode):
    options = {"folder": folders(family), "batches": [EXAMPLES], **adapters}
    (reference,) = gradients_of(**options, matmul=mode)
    (actual,) = gradients_of(**options, matmul=mode, device="cuda", cuda_graph="off")
    (unquantized,) = gradients_of(**options)
    assert relative_error(actual, reference) < relative_error(unquantized, reference)


def test_a_frozen_base_is_quantised_once_and_held_only_so(model, mode):
    run = Run(model, lora_rank=2, matmul=mode)
    assert run.storage.shards["layers.1.fc1"].tensors.keys() == {"codes", "block_scales"}
    assert "gather" not in {op.kind for op in run.trainer.executor.plan.ops}
    assert {x.role for x in run.config.model.weights if x.matmul} == {
        "qkv",
        "out",
        "fc1",
        "fc2",
        "shared_fc1",
        "shared_fc2",
    }


def test_weights_that_are_quantised_in_each_use_give_the_same_step(model, mode):
    held, frozen = (Run(model, matmul=mode, freeze=freeze) for freeze in [(), ("experts",)])
    assert frozen.storage.shards["layers.1.fc1"].tensors.keys() == {"value"}
    assert frozen.step(EXAMPLES).loss == held.step(EXAMPLES).loss
    assert all(torch.equal(x, held.gradients()[name]) for name, x in frozen.gradients().items())


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"optimizer_state": "8bit", **EARLY}], ids=str)
def test_micro_batches_that_share_transposes_get_the_same_bits(model, mode, options, device, monkeypatch):
    options = BASE | options | {"device": device, "matmul": mode, "micro_batch_size": 1, "global_batch_size": 4}
    apart = Run(model, arrange=lambda strategy: replace(strategy, caches_transposes=False), **options)
    expected = steps(apart, 2)
    calls = counting(monkeypatch, Fp8Tensor, "transposed")
    run = Run(model, **options)
    assert run.config.strategy.caches_transposes and steps(run, 2) == expected
    matrices = [x for x in run.config.model.weights if x.matmul]
    assert len(calls) == 2 * len(matrices)  # in two steps, or in a warm-up and a capture
    counted = sum(stage.backward.transposed for stage in run.config.strategy.costs.stages)
    assert counted == sum(x.qdata.nbytes + x.scales.nbytes for x in calls) / 2


def test_four_bit_experts_stay_so(model):
    run = Run(model, lora_rank=2, matmul="fp8", weight_format="nvfp4")
    formats = {x.role: x.quant.format.name for x in run.config.model.weights if x.quant}
    assert (formats["fc1"], formats["qkv"]) == ("nvfp4", "fp8 rows")
    assert "gather" not in {op.kind for op in run.trainer.executor.plan.ops}
    expected = Run(model, lora_rank=2, weight_format="nvfp4").step(EXAMPLES).loss
    assert 0 < abs(run.step(EXAMPLES).loss - expected) < 0.02 * expected


def test_transposed_four_bit_experts_have_nearly_their_unquantised_gradient(tmp_path):
    """Their FC2 is square, so no check of shapes would find a missing transpose."""
    config = FAMILIES["gpt_oss"] | {"hidden_size": 48, "intermediate_size": 48}
    options = {"folder": save_model(tmp_path, config), "batches": [EXAMPLES], "lora_rank": 2}

    def error(**format):
        return relative_error(*gradients_of(**options, **format, matmul="fp8"), *gradients_of(**options, **format))

    assert error(weight_format="nvfp4") < 1.5 * error()


@pytest.mark.parametrize("options", [{}, {"optimizer_state": "8bit", **EARLY}, {"lora_rank": 2}], ids=str)
def test_offloaded_and_replayed_it_equals_resident_and_eager(model, mode, options, device, tmp_path):
    options = BASE | options | {"device": device, "matmul": mode}
    expected = plainly(model, options, 6 if device == "cuda" else 2)
    assert torch.tensor(expected[0]).isfinite().all()
    for graph, arrange in [("full", at_random), ("local", everything)] if device == "cuda" else [("off", at_random)]:
        assert disturbed(Run(model, arrange=arrange, cuda_graph=graph, **options), tmp_path) == expected


def sharded(world, model, device, mode):
    options = {"gtp": 2, "egtp": 2, "device": device, "matmul": mode, "world": world}
    if device == "cuda":
        return [
            steps(Run(model, cuda_graph=x, dtype="bfloat16", arrange=resident, **options))
            for x in ("off", "full", "local")
        ]
    runs = [Run(model, offload=True, **options), Run(model, **options | {"egtp": 1, "ep": 2})]
    return [(run.step(EXAMPLES).loss, run.gradients()) for run in runs]


def test_sharded_it_equals_one_rank(model, mode):
    """A weight's gradient is rounded by micro-batch, and under --ep by the tokens that meet at an expert."""
    alone = Run(model, world=DistContext(), matmul=mode)
    expected = alone.step(EXAMPLES).loss
    for loss, gradients in on_ranks(2, sharded, model, "cpu", mode)[0]:
        assert loss == pytest.approx(expected, rel=1e-6)
        assert_close(gradients, alone.gradients())


@pytest.mark.gpu
def test_sharded_it_replays_six_updates_as_in_eager(model, mode):
    for eager, *replayed in on_ranks(2, sharded, model, "cuda", mode, gpu=True):
        assert torch.tensor(eager[0]).isfinite().all() and replayed == [eager, eager]


@pytest.mark.parametrize("options", [{"optimizer_state": "bf16"}, {"lora_rank": 2}], ids=str)
def test_it_resumes_exactly_and_exports_unquantised(options, mode, tmp_path):
    model = save_model(tmp_path / "model", MODEL, dtype=torch.bfloat16)
    data = write_jsonl(tmp_path / "data.jsonl", EXAMPLES)
    options = options | {"model": model, "data": data, "seq_len": 32, "global_batch_size": 2, "dtype": "bfloat16"}

    def train(name, steps, rate=1e-2, **matmul):
        more = {"max_steps": steps, "learning_rate": rate, "lr_scheduler": "constant", "save_steps": 1, "resume": True}
        assert command("train", output_dir=tmp_path / name, **options, **more, **matmul) == 0
        return {key: x.tolist() for key, x in load_tensors(tmp_path / name / "final").items()}

    assert train("cut", 1, matmul=mode) != train("cut", 2) == train("whole", 2, matmul=mode)
    assert train("still", 1, rate=0, matmul=mode) == {key: x.tolist() for key, x in load_tensors(model).items()}


def test_a_gpu_without_fp8_refuses(model, mode, capsys, monkeypatch):
    assert command("plan", model=model, hardware="a100", matmul=mode, device="cuda") != 0
    assert f"--matmul {mode} needs FP8, which this GPU (a100) lacks" in capsys.readouterr().err

    for name, value in {
        "get_device_name": "NVIDIA RTX A6000",
        "get_device_capability": (8, 6),
        "get_device_properties": SimpleNamespace(is_integrated=False),
        "mem_get_info": (48 << 30, 48 << 30),
        "memory_reserved": 0,
        "memory_allocated": 0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    monkeypatch.setattr(machine, "_link_ratio", lambda *_: 1.0)
    actual = machine.this_machine(torch.device("cuda"), DistContext(), 1, 1)
    monkeypatch.setattr("headrace.train.build.this_machine", lambda *_: actual)
    with pytest.raises(UserError, match=r"needs FP8, which this GPU \(NVIDIA RTX A6000\) lacks"):
        Run(model, matmul=mode)
