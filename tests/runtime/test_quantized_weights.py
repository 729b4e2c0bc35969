"""Frozen weights stay small: in their source's own format, or as NVFP4."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from headrace.base.quant_formats import NVFP4, QuantSpec
from headrace.cli import main
from headrace.config import Options
from headrace.errors import UserError
from headrace.schedule.placement import Placement
from headrace.train.migrate import migrate
from headrace.train.resume import inherit
from tests.adapters import randomize, whole
from tests.checkpoint import test_fp4
from tests.checkpoint.published import as_published, write_folder
from tests.checkpoint.quantizers import quantized_module
from tests.checkpoint.test_convert import convert
from tests.kernels.quant.test_weight_formats import rounded
from tests.oracle import load_tensors
from tests.ranks import on_ranks
from tests.runtime.test_offload import BASE, LENGTHS, disturbed, everything, plainly
from tests.tiny import FAMILIES, Run, assert_close, command, documents, flatten, save_model, write_jsonl

QWEN = FAMILIES["qwen3_moe"] | {"hidden_size": 64, "moe_intermediate_size": 32, "num_attention_heads": 4}
GPT_OSS = test_fp4.plain(test_fp4.CONFIGS["gpt_oss"]) | {"intermediate_size": 32}
INT4_GROUP = {"weights": {"num_bits": 4, "type": "int", "symmetric": True, "group_size": 32, "actorder": None}}
PACKED = {
    "int4": {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"g": INT4_GROUP}},
    "nvfp4": {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
EXAMPLES = documents(LENGTHS[0])


def packed_folder(root, kind):
    """The experts, o_proj and k_proj are quantised, but not the q_proj that is stacked with the last."""
    tensors = {}
    plain = {}
    for name, x in load_tensors(save_model(root / "plain", QWEN)).items():
        quantized = re.search(r"(experts\.\d+\.\w+|[ok]_proj)\.weight", name)
        module = name.removesuffix(".weight")
        own, plain[name] = quantized_module(kind, module, x.shape) if quantized else ({name: x}, x)
        tensors |= own
    return write_folder(root / "source", tensors, QWEN | {"quantization_config": PACKED[kind]}), plain


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {kind: packed_folder(tmp_path_factory.mktemp(kind), kind) for kind in PACKED}
    for family, config in test_fp4.CONFIGS.items():
        root = tmp_path_factory.mktemp(family)
        saved = as_published(load_tensors(save_model(root / "plain", test_fp4.plain(config))), config)
        tensors = {
            key: y for name, x in sorted(saved.items()) for key, y in test_fp4.quantized(name, x, family).items()
        }
        folders[family] = write_folder(root / "source", tensors, config), None
    return folders


def stepped(world, folder, **options):
    run = Run(folder, world=world, lora_rank=2, **options)
    randomize(run)
    loss = run.step(EXAMPLES).loss
    held = {x.role: x.quant.format.name for x in run.config.model.weights if x.quant}
    assert all(shard.quantized_only == bool(shard.quant) for shard in run.storage.shards.values())
    return loss, whole(run, "gradient"), held


@pytest.mark.parametrize("kind", PACKED)
def test_published_4_bit_folders_hold_the_values_that_they_stand_for(sources, kind):
    folder, plain = sources[kind]
    assert torch.equal(flatten(Run(folder).weights()), flatten(plain))


@pytest.mark.parametrize(
    ("source", "held"),
    [
        ("gpt_oss", {"fc1": "mxfp4", "fc2": "mxfp4", "qkv": None}),
        ("deepseek_v3", {"fc1": "fp8", "shared_fc1": "fp8", "kv_up": "fp8", "router": None}),
        ("deepseek_v4", {"fc1": "mxfp4", "out": "fp8"}),
        ("int4", {"fc1": "int4", "out": "int4", "qkv": None}),
        ("nvfp4", {"fc2": "nvfp4", "out": "nvfp4", "qkv": None}),
    ],
)
def test_a_frozen_source_keeps_its_format_and_no_value_changes(sources, source, held, device):
    loss, gradients, formats = stepped(None, sources[source][0], device=device)
    expected_loss, expected, none = stepped(None, sources[source][0], device=device, weight_format="plain")
    assert {role: formats.get(role) for role in held} == held and not none
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_close(gradients, expected, 1e-5)


@pytest.mark.parametrize("config", [QWEN, GPT_OSS], ids=lambda x: x["model_type"])
def test_nvfp4_is_each_experts_projection_quantised_along_its_inputs(tmp_path, config):
    def quantized(x):
        return rounded(x, QuantSpec(NVFP4, x.shape[1], (len(x),))).view(x.shape)

    tensors = load_tensors(source := save_model(tmp_path / "source", config))
    for name, x in tensors.items():
        if ".experts." in name and not name.endswith("bias"):
            tensors[name] = quantized(x) if x.ndim == 2 else torch.stack([quantized(y.T).T for y in x])
    loss, gradients, held = stepped(None, source, weight_format="nvfp4")
    expected_loss, expected, _ = stepped(None, write_folder(tmp_path / "copy", tensors, config))
    assert held == {"fc1": "nvfp4", "fc2": "nvfp4"}
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_close(gradients, expected, 1e-5)


def on_a_mesh(world, cases):
    mesh = {"gtp": 4, "ep": 2, "egtp": 2, "offload": True} if world else {}
    return [stepped(world, folder, micro_batch_size=1, **options, **mesh) for folder, options in cases]


def test_sharded_and_offloaded_it_equals_one_rank(sources, tmp_path):
    cases = [(sources[name][0], {}) for name in ("gpt_oss", "deepseek_v3", "modelopt")]
    cases.append((save_model(tmp_path, QWEN), {"weight_format": "nvfp4"}))
    cases.append((sources["modelopt"][0], {"matmul": "fp8"}))
    for ours, expected in zip(on_ranks(4, on_a_mesh, cases)[0], on_a_mesh(None, cases), strict=True):
        assert ours[2] == expected[2] != {}
        assert_close(ours[1], expected[1])


@pytest.mark.parametrize("source", ["gpt_oss", "modelopt"])
def test_few_tokens_are_multiplied_by_4_bit_experts_as_they_are_stored(sources, source, monkeypatch):
    folder = sources[source][0]
    options = {"dtype": "bfloat16"}
    run = Run(folder, lora_rank=2, **options)
    assert {x.role for x in run.config.model.weights if x.in_4_bits} == {"fc1", "fc2"}
    assert not any("fc" in op.weight for op in run.trainer.executor.plan.ops if op.kind == "gather")
    loss, gradients, _ = stepped(None, folder, **options)
    monkeypatch.setattr("headrace.planner.request._MAX_FP4_TOKENS", 0)
    expected_loss, expected, _ = stepped(None, folder, **options)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_close(gradients, expected, 1e-5)


@pytest.mark.parametrize("matmul", ["bf16", "fp8"])
def test_4_bit_experts_that_no_gather_dequantises_take_small_buffers(sources, matmul, device, tmp_path):
    folder = sources["gpt_oss"][0]
    options = BASE | {"lora_rank": 2, "matmul": matmul, "dtype": "bfloat16", "device": device}
    run = Run(folder, arrange=everything, cuda_graph="full" if device == "cuda" else "off", **options)
    plan = run.trainer.executor.plan
    gather = next(op for op in plan.ops if op.kind == "gather" and op.weight == "layers.0.fc1")
    assert gather.region.size < 0.3 * math.prod(plan.weight_of(gather).shape)
    assert disturbed(run, tmp_path) == plainly(folder, options, 6 if device == "cuda" else 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "format"), [("gpt_oss", "native"), ("deepseek_v3", "nvfp4"), ("int4", "native")])
def test_offloaded_and_replayed_it_equals_resident_and_eager(sources, source, format, tmp_path):
    folder = sources[source][0]
    options = BASE | {"lora_rank": 2, "weight_format": format, "device": "cuda"}
    assert disturbed(Run(folder, arrange=everything, cuda_graph="full", **options), tmp_path) == plainly(
        folder, options, 6
    )


@pytest.mark.parametrize("source", ["gpt_oss", "deepseek_v3"])
def test_weights_that_stay_dequantised_change_no_bit(sources, source, device, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.planner.request._MAX_FP4_TOKENS", 0)
    folder = sources[source][0]
    options = BASE | {"lora_rank": 2, "device": device}

    def all_but_one(strategy):
        names = [name for name, weight in strategy.model_graph.weights.items() if weight.dequantizes]
        return replace(strategy, placement=Placement(dequantized=frozenset(names[:-1])))

    run = Run(folder, arrange=all_but_one, cuda_graph="full" if device == "cuda" else "off", **options)
    assert len({op.weight for op in run.trainer.executor.plan.ops if op.kind == "gather"}) == 1
    assert all(x.is_cpu for name in run.storage.dequantized for x in run.storage.shards[name].tensors.values())
    assert disturbed(run, tmp_path) == plainly(folder, options, 6 if device == "cuda" else 2)


def train(model, folder, **options):
    data = write_jsonl(folder.with_suffix(".jsonl"), EXAMPLES)
    options = {"seq_len": 32, "lora_rank": 2, "max_steps": 1} | options
    return command("train", model=model, data=data, output_dir=folder, **options)


@pytest.mark.parametrize("source", ["gpt_oss", "int4"])
def test_the_merge_is_of_the_sources_values(sources, source, tmp_path):
    assert (
        train(sources[source][0], tmp_path / "run", learning_rate=0)
        == convert(sources[source][0], tmp_path / "out")
        == 0
    )
    assert torch.equal(flatten(load_tensors(tmp_path / "run/final")), flatten(load_tensors(tmp_path / "out")))


def test_a_bare_configs_quantisation_counts_and_its_export_is_what_was_trained_on(tmp_path):
    (config := tmp_path / "config.json").write_text(
        json.dumps(GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    assert train(config, tmp_path / "run", learning_rate=0) == 0
    bare, exported = (Run(model, lora_rank=2) for model in (config, tmp_path / "run/final"))
    assert bare.storage.shards["layers.0.fc1"].quant.format.name == "mxfp4"
    assert bare.step(EXAMPLES).loss == pytest.approx(exported.step(EXAMPLES).loss, rel=1e-6)


def test_a_run_with_spare_memory_exports_the_same_and_resumes_without_it(tmp_path, capsys):
    model = tmp_path / "config.json"
    model.write_text(json.dumps(GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}))
    shared = {"dtype": "float32", "lr_scheduler": "constant", "warmup_steps": 0, "save_steps": 1}
    assert train(model, tmp_path / "plain", max_steps=2, **shared) == 0
    assert "dequantised" not in "".join(capsys.readouterr())
    assert train(model, tmp_path / "spare", gpu_memory="1GiB", **shared) == 0
    assert "dequantised into spare memory" in "".join(capsys.readouterr())
    assert train(model, tmp_path / "spare", max_steps=2, resume=True, recompute=True, **shared) == 0
    assert "dequantised" not in "".join(capsys.readouterr())
    assert train(model, tmp_path / "whole", max_steps=2, gpu_memory="1GiB", **shared) == 0
    plain, *others = (flatten(load_tensors(tmp_path / name / "final")) for name in ("plain", "spare", "whole"))
    assert all(torch.equal(plain, other) for other in others)


def test_modelopts_own_file_may_be_all_that_says_that_a_model_is_quantised(sources, tmp_path):
    folder = write_folder(tmp_path / "source", load_tensors(sources["modelopt"][0]), QWEN)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert torch.equal(flatten(Run(folder).weights()), flatten(sources["modelopt"][1]))


@pytest.mark.parametrize(
    ("change", "options", "said"),
    [
        ({}, {"weight_format": "nvfp4"}, "--lora-rank"),
        ({"moe_intermediate_size": 12}, {"weight_format": "nvfp4", "lora_rank": 2}, "blocks of 16"),
        ({"num_experts": 0}, {"weight_format": "nvfp4", "lora_rank": 2}, "has none"),
        ({"quantization_config": PACKED["modelopt"] | {"quant_algo": "W4A8_AWQ"}}, {}, "quant_algo"),
        (
            {"quantization_config": PACKED["int4"] | {"config_groups": {"g": {"weights": {"num_bits": 8}}}}},
            {},
            "num_bits",
        ),
        ({"quantization_config": PACKED["int4"] | {"transform_config": {"u": {}}}}, {}, "transform_config"),
    ],
)
def test_what_cannot_be_held_so_is_refused(tmp_path, change, options, said):
    (config := tmp_path / "config.json").write_text(json.dumps(QWEN | change))
    with pytest.raises(UserError, match=said):
        Run(config, **options)


def test_a_bare_run_of_the_first_release_resumes_on_the_unquantised_weights_that_it_had(tmp_path):
    config = GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}
    stored = {"options": {"lora_rank": 2}, "template_date": None, "config": config, "weights": None}
    assert inherit(Options(), migrate(stored, tmp_path)).weight_format == "plain"
    assert inherit(Options(), migrate(stored | {"kept": {}}, tmp_path)).weight_format == "native"


def test_plan_names_4_bits_where_experts_wait_on_the_host(tmp_path, capsys):
    model = tmp_path / "config.json"
    config = json.loads((Path(__file__).parents[2] / "benchmarks" / "qwen3-30b-a3b.json").read_text())
    model.write_text(json.dumps(config | {"num_hidden_layers": 4, "vocab_size": 12672}))

    def said(*flags):
        assert main(["plan", "--model", str(model), "--lora-rank", "8", "--hardware", "h100", *flags]) == 0
        return "--weight-format nvfp4" in capsys.readouterr().out

    assert said("--gpu-memory", "5GiB")
    assert not said("--gpu-memory", "5GiB", "--weight-format", "nvfp4")
