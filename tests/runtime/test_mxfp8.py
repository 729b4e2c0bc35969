"""`--weight-format mxfp8`: every use sees the quantised values, wherever the weight lives."""

import json

import pytest
import torch
from safetensors.torch import save_file

from headrace.kernels.quant import mxfp8
from headrace.planner.simulate import simulate
from headrace.runtime.distributed.context import DistContext
from tests.fp8_reference import count_exponents
from tests.oracle import Oracle, load_tensors
from tests.ranks import on_ranks
from tests.runtime.test_offload import BASE, EARLY, LENGTHS, at_random, disturbed, everything, plainly, resident, steps
from tests.tiny import FAMILIES, Run, assert_close, command, documents, save_model, write_jsonl

MODEL = FAMILIES["qwen2_moe"] | {"num_hidden_layers": 3}
MXFP8 = {"weight_format": "mxfp8"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("mxfp8"), MODEL)


def rounded(x):
    codes = torch.empty(x.numel(), dtype=torch.uint8)
    exponents = codes.new_empty(count_exponents(x.numel(), x.shape[-1]))
    out = torch.empty(x.shape)
    mxfp8.quantize(x.flatten(), x.shape[-1], codes, exponents)
    mxfp8.dequantize(out.view(-1), x.shape[-1], codes, exponents)
    return out


def quantized_copy(tensors, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(MODEL))
    tensors = {name: rounded(x) if name.endswith("proj.weight") else x.clone() for name, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("state", ["fp32", "bf16"])
def test_each_step_has_the_gradients_of_the_weights_as_last_quantised(model, state, tmp_path):
    run = Run(model, optimizer_state=state, **MXFP8)
    examples = documents(LENGTHS[0])
    for step in range(2):
        oracle = Oracle(quantized_copy(run.weights(), tmp_path / str(step)))
        assert run.step(examples, 1e-2).loss == pytest.approx(oracle.backward(run.batch(examples))[0], rel=1e-5)
        assert_close(run.gradients(), oracle.gradients())


def test_a_frozen_base_is_held_only_in_that_form(model, tmp_path):
    run = Run(model, lora_rank=2, **MXFP8)
    examples = documents(LENGTHS[0])
    assert run.storage.shards["layers.1.fc1"].tensors.keys() == {"codes", "block_scales"}
    expected = Oracle(quantized_copy(load_tensors(model), tmp_path / "copy")).losses(run.batch(examples))[0]
    assert run.step(examples).loss == pytest.approx(expected.item(), rel=1e-5)


def test_a_frozen_shard_may_be_written_in_pieces_that_cut_its_rows(model):
    shard = Run(model, lora_rank=2, **MXFP8).storage.shards["layers.0.qkv"]
    values = torch.randn(shard.share.shape)
    for number, piece in enumerate(values.flatten().split(37)):
        shard.write(37 * number, piece)
    assert torch.equal(shard.read(5, 100), rounded(values).flatten()[5:105])
    assert torch.equal(shard.read(0, values.numel()), rounded(values).flatten())


@pytest.mark.parametrize("options", [{}, {"optimizer_state": "8bit", **EARLY}, {"lora_rank": 2}], ids=str)
def test_offloaded_and_replayed_it_equals_resident_and_eager(model, options, device, tmp_path):
    options = BASE | MXFP8 | options | {"device": device}
    expected = plainly(model, options, 6 if device == "cuda" else 2)
    for mode, arrange in zip(
        ("full", "local") if device == "cuda" else ("off",), (at_random, everything), strict=False
    ):
        assert disturbed(Run(model, arrange=arrange, cuda_graph=mode, **options), tmp_path) == expected


def sharded(world, model, device):
    options = MXFP8 | {"gtp": 2, "egtp": 2, "device": device}
    exact = Run(model, world=world, cuda_graph="off", offload=True, **options)
    exact.step(documents(LENGTHS[0]))
    modes = ("off", "full", "local") if device == "cuda" else ()
    runs = (Run(model, world=world, cuda_graph=mode, dtype="bfloat16", arrange=resident, **options) for mode in modes)
    return exact.gradients(), [steps(run) for run in runs]


def test_sharded_it_equals_one_rank_and_replays_six_updates_as_in_eager(model, device):
    alone = Run(model, world=DistContext(), **MXFP8)
    alone.step(documents(LENGTHS[0]))
    for gradients, results in on_ranks(2, sharded, model, device, gpu=device == "cuda"):
        assert_close(gradients, alone.gradients())
        assert all(result == results[0] for result in results)


def test_what_travels_is_just_over_half_of_bf16(tmp_path):
    model = save_model(tmp_path, MODEL | {"hidden_size": 96, "moe_intermediate_size": 32, "num_attention_heads": 6})

    def expert_bytes(**options):
        run = Run(model, dtype="bfloat16", offload=True, lora_rank=1, **options)
        strategy = run.config.strategy
        sent = 0
        planned = simulate(strategy.plan, run.config.machine.hardware, strategy.costs).transfers
        for op in strategy.plan.ops:
            if planned[op.id].copied_in and op.kind in ("land", "gather") and op.weight.endswith((".fc1", ".fc2")):
                assert planned[op.id].copied_in == sum(x.nbytes for x in run.storage.shards[op.weight].tensors.values())
                sent += planned[op.id].copied_in
        return sent

    assert expert_bytes(**MXFP8) / expert_bytes() == 33 / 64


@pytest.mark.parametrize("options", [{}, {"optimizer_state": "bf16"}, {"lora_rank": 2}], ids=str)
def test_it_resumes_exactly_and_exports_unquantised(options, tmp_path):
    model = save_model(tmp_path / "model", MODEL, dtype=torch.bfloat16)
    data = write_jsonl(tmp_path / "data.jsonl", documents([32, 20, 11, 30, 9, 17]))
    options = (
        MXFP8 | options | {"model": model, "data": data, "seq_len": 32, "global_batch_size": 2, "dtype": "bfloat16"}
    )

    def train(name, steps, rate=1e-2):
        more = {"max_steps": steps, "learning_rate": rate, "lr_scheduler": "constant", "save_steps": 1, "resume": True}
        assert command("train", output_dir=tmp_path / name, **options, **more) == 0
        return {key: x.tolist() for key, x in load_tensors(tmp_path / name / "final").items()}

    assert train("cut", 1) != train("cut", 2) == train("whole", 2)
    assert train("still", 1, rate=0) == {key: x.tolist() for key, x in load_tensors(model).items()}
