"""Folders as ModelOpt and compressed-tensors publish them, against transformers on the values that they stand for."""

import json
import re

import pytest
import torch

from headrace.checkpoint.formats import row_reader
from headrace.checkpoint.read.source import Source
from headrace.errors import UserError
from headrace.model.families.quantization import announced_formats
from headrace.model.families.registry import describe
from tests.checkpoint.published import write_folder
from tests.checkpoint.quantizers import quantized_module
from tests.checkpoint.runs import options_for, train
from tests.checkpoint.test_convert import convert
from tests.checkpoint.test_experts import TOKENS, assert_same, assert_same_logits
from tests.configs.wrappers import WRAPPERS, with_text
from tests.generated import assert_generates, open_generator
from tests.oracle import TOWER, Oracle, load_tensors
from tests.tiny import FAMILIES, Run, batch_of, command, documents, exhaustive, relative_error, save_model, write_jsonl

EXAMPLES = documents([20, 11])
SIZES = {"hidden_size": 64, "moe_intermediate_size": 32}
GEMMA = with_text(WRAPPERS["gemma4"], **SIZES)
QWEN = FAMILIES["qwen3_moe"] | SIZES | {"num_attention_heads": 4}
HYBRID = with_text(WRAPPERS["qwen3_5_moe"], **SIZES, shared_expert_intermediate_size=32)
ATTENTION = r"self_attn\.[qkvo]_proj"


def compressed_tensors(format, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, "type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def modelopt(algorithm, **layers):
    listed = {f"model.layers.0.{name}": {"quant_algo": each} for name, each in layers.items()}
    return {"quant_method": "modelopt", "quant_algo": algorithm} | ({"quantized_layers": listed} if layers else {})


FP8_BLOCK = compressed_tensors("float-quantized", strategy="block", block_structure=[128, 128])
NVFP4 = compressed_tensors("nvfp4-pack-quantized", num_bits=4, group_size=16)
MIXED = modelopt("MIXED_PRECISION", **{"mlp.experts": "W4A16_NVFP4", "mlp.shared_expert.up_proj": "NVFP4", "o": "FP8"})
MIXED_GROUPS = NVFP4 | {
    "format": "mixed-precision",
    "config_groups": {
        name: settings["config_groups"]["group_0"] | {"format": settings["format"], "targets": [f"re:.*{name}.*"]}
        for name, settings in {"self_attn": FP8_BLOCK, "mlp": NVFP4}.items()
    },
}


def rotated(*locations):
    applied = [{"targets": ["Linear"], "location": location} for location in locations]
    return NVFP4 | {"transform_config": {"config_groups": {"R1": {"type": "hadamard", "apply": applied}}}}


# The model, its settings, the quantiser for each pattern of modules, and the formats that LoRA holds by role.
CASES = {
    "gemma modelopt": (GEMMA, modelopt("NVFP4"), {"experts": "modelopt"}, {"fc1": "nvfp4", "fc2": "nvfp4"}),
    "gemma compressed-tensors": (GEMMA, NVFP4, {"experts|q_proj": "nvfp4"}, {"fc1": "nvfp4", "qkv": None}),
    "gemma with unlike experts": (
        GEMMA,
        modelopt("MIXED_PRECISION"),
        {r"experts\.1\.up_proj": None, "up_proj": "modelopt fp8", "experts": "modelopt"},
        {"fc1": None, "fc2": "nvfp4"},
    ),
    "mixed precision": (
        HYBRID,
        MIXED,
        {r"expert(s|\.)|lm_head": "modelopt", ATTENTION + "|in_proj_(qkv|z)|out_proj": "modelopt fp8"},
        {"fc1": "nvfp4", "shared_fc2": "nvfp4", "qkv": "fp8", "mixer_out": "fp8", "mixer_in": None},
    ),
    "one layer left fused": (QWEN, modelopt("NVFP4"), {r"layers\.0.*experts": "modelopt"}, {"fc1": "nvfp4"}),
    "block fp8": (QWEN | {"hidden_size": 160}, FP8_BLOCK, {"_proj": "fp8 block"}, {"fc1": "fp8", "qkv": "fp8"}),
    "mxfp4": (
        QWEN,
        compressed_tensors("mxfp4-pack-quantized", num_bits=4, group_size=32),
        {"_proj": "mxfp4"},
        {"fc1": "mxfp4", "out": "mxfp4"},
    ),
    "fp8 by channel and tensor": (
        QWEN | {"hidden_size": 160},
        compressed_tensors("float-quantized", strategy="channel"),
        {"experts": "fp8 channel", "q_proj": "modelopt fp8 channel", "_proj": "fp8 tensor"},
        {"fc1": "fp8", "qkv": "fp8"},
    ),
    "qwen3-vl": (
        with_text(WRAPPERS["qwen3_vl_moe"], **SIZES),
        MIXED_GROUPS,
        {"experts": "nvfp4", ATTENTION: "fp8 block"},
        {"fc1": "nvfp4", "qkv": "fp8"},
    ),
    "laguna": (
        FAMILIES["laguna"] | SIZES | {"shared_expert_intermediate_size": 32},
        rotated("weight_input", "weight_output"),
        {"expert": "nvfp4", ATTENTION: "fp8 block"},
        {"fc1": "nvfp4", "out": "fp8", "qkvg": None},
    ),
    "granite": (FAMILIES["granitemoe"], FP8_BLOCK, {"experts": "fp8 block"}, {"fc1": "fp8"}),
}
MAIN_CASES = ["gemma modelopt", "mixed precision"]


def linear_modules(name, tensor):
    """The modules that a quantiser makes of a tensor, with views of their weights."""
    parent, _, leaf = name.rpartition(".")
    if parent.endswith("experts"):
        projections = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}[leaf]
        return {
            f"{parent}.{expert}.{projection}": part
            for expert, matrix in enumerate(tensor)
            for projection, part in zip(projections, matrix.chunk(len(projections)), strict=True)
        }
    return {parent: tensor} if tensor.ndim == 2 and leaf == "weight" and not TOWER.search(name) else {}


def publish(root, case):
    """The quantised folder, a plain one with its values in fp32, and one with them in bf16."""
    config, settings, quantizers, _ = CASES[case]
    plain = load_tensors(save_model(root / "saved", config, dtype=torch.bfloat16, save_original_format=False))
    plain = {name: x.float() for name, x in plain.items()}
    tensors = {}
    for name, tensor in sorted(plain.items()):
        modules = linear_modules(name, tensor)
        kinds = {x: next((kind for key, kind in quantizers.items() if re.search(key, x)), None) for x in modules}
        if not any(kinds.values()):
            tensors[name] = tensor.bfloat16()
            continue
        for module, weight in modules.items():
            if kinds[module] is None:
                tensors[f"{module}.weight"] = weight.bfloat16()
                continue
            stored, values = quantized_module(kinds[module], module, weight.shape)
            tensors |= stored
            weight.copy_(values)
    source = write_folder(root / "source", tensors, config | {"quantization_config": settings})
    rounded = {name: x.bfloat16() for name, x in plain.items()}
    return source, write_folder(root / "exact", plain, config), write_folder(root / "rounded", rounded, config)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    made = {}

    def get(case):
        if case not in made:
            made[case] = publish(tmp_path_factory.mktemp("published"), case)
        return made[case]

    return get


@pytest.mark.parametrize("case", CASES)
def test_lora_keeps_the_sources_formats_and_has_the_loss_of_its_values(published, case):
    source, exact, _ = published(case)
    run, expected = Run(source, lora_rank=2), CASES[case][3]
    held = {x.role: x.quant.format.name for x in run.config.model.weights if x.quant}
    assert {role: held.get(role) for role in expected} == expected
    assert run.step(EXAMPLES).loss == pytest.approx(Oracle(exact).losses(run.batch(EXAMPLES))[0].item(), rel=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_convert_writes_a_plain_folder_that_transformers_loads(tmp_path, published, case, monkeypatch):
    monkeypatch.setattr(row_reader, "CHUNK_ELEMENTS", 1)
    source, _, rounded = published(case)
    assert convert(source, tmp_path / "out") == 0
    assert_same_logits(Oracle(tmp_path / "out"), Oracle(rounded))
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize(
    ("case", "lora_rank"),
    [
        ("gemma modelopt", None),
        ("mixed precision", 2),
        ("one layer left fused", 2),
        exhaustive("gemma modelopt", 2),
        exhaustive("mixed precision", None),
        exhaustive("one layer left fused", None),
    ],
)
def test_a_run_resumes_and_exports_a_folder_that_transformers_loads(tmp_path, published, case, lora_rank):
    source, _, rounded = published(case)
    options = options_for(source, tmp_path, learning_rate=0, global_batch_size=1, resume=True, lora_rank=lora_rank)
    train(options | {"max_steps": 1})
    train(options | {"max_steps": 2})
    assert relative_error(Oracle(tmp_path / "run/final").logits(TOKENS), Oracle(rounded).logits(TOKENS)) < 1e-5


def test_a_shard_of_stacked_experts_may_start_and_end_inside_any_projection(published):
    source, exact, _ = published("gemma modelopt")
    name = "model.language_model.layers.1.experts.gate_up_proj"
    stack, values = Run(source).config.weights.layout.stored[name], load_tensors(exact)[name].flatten()
    for start, stop in [(5, 2047), (2040, 2100), (3000, 9001)]:
        assert torch.equal(torch.cat([*stack.elements(range(start, stop))]), values[start:stop])


@pytest.mark.parametrize("case", MAIN_CASES)
def test_generate_takes_the_values_and_not_the_codes(published, case):
    source, exact, _ = published(case)
    assert_generates(source, None, TOKENS, Oracle(exact).logits(TOKENS))


@pytest.mark.parametrize("case", MAIN_CASES)
def test_eval_gives_the_loss_of_the_values_and_plan_takes_the_folder(tmp_path, published, capsys, case):
    source, exact, _ = published(case)
    assert command("eval", model=source, data=write_jsonl(tmp_path / "data.jsonl", EXAMPLES), seq_len=32) == 0
    loss = json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]
    assert loss == pytest.approx(Oracle(exact).losses(batch_of(EXAMPLES, 32, 2))[0].item(), rel=1e-5)
    assert command("plan", model=source, seq_len=32, lora_rank=2) == 0


def test_token_rows_are_served_as_their_difference_from_a_quantised_head(tmp_path, published):
    source, exact, _ = published("mixed precision")
    train(options_for(source, tmp_path, max_steps=1, lora_rank=2, train_tokens=("7",), no_export=True))
    (tmp_path / "run/adapter/headrace.json").unlink()  # It binds the adapter to the quantised files.
    for name, base in (("ours", source), ("expected", exact)):
        assert convert(tmp_path / "run/adapter", tmp_path / name, "--config", base) == 0
    assert_same(load_tensors(tmp_path / "ours"), load_tensors(tmp_path / "expected"))


def test_gemmas_experts_may_have_vllms_prefix_and_a_missing_one_is_named(tmp_path, published):
    source, exact, _ = published("gemma modelopt")
    tensors = {name.replace(".experts.", ".moe.experts."): x for name, x in load_tensors(source).items()}
    config = json.loads((source / "config.json").read_text())
    assert_same(Run(write_folder(tmp_path / "whole", tensors, config)).weights(), Run(exact).weights())
    lacking = {name: x for name, x in tensors.items() if ".1.moe.experts.3.up_proj" not in name}
    with pytest.raises(UserError, match=r"layers\.1\.moe\.experts\.3\.up_proj\.weight is missing"):
        Run(write_folder(tmp_path / "lacking", lacking, config))


@pytest.mark.parametrize("stated", [None, {"quant_algo": "MIXED_PRECISION"}])
@pytest.mark.parametrize("nested", [True, False])
def test_modelopts_own_file_may_be_all_that_lists_the_layers(tmp_path, stated, nested):
    (tmp_path / "config.json").write_text(json.dumps(HYBRID | {"quantization_config": stated}))
    settings = {key: value for key, value in MIXED.items() if key != "quant_method"}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings} if nested else settings))
    formats = announced_formats(describe(Source(str(tmp_path), None).config)[1])
    assert {group: x.name for group, x in formats.items()} == {"experts": "nvfp4", "mlp": "nvfp4", "matrix": "fp8"}


def test_a_bare_config_holds_each_group_of_weights_in_its_announced_format(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(HYBRID | {"quantization_config": MIXED_GROUPS}))
    held = {x.role: x.quant.format.name for x in Run(config, lora_rank=2).config.model.weights if x.quant}
    assert (held["fc1"], held["shared_fc1"], held["qkv"]) == ("nvfp4", "nvfp4", "fp8")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (modelopt("NVFP4_AWQ"), "`quant_algo` NVFP4_AWQ"),
        (modelopt("MIXED_PRECISION", mlp="NVFP4", self_attn="W4A8_AWQ"), "`quant_algo` W4A8_AWQ"),
        (modelopt("NVFP4") | {"group_size": 32}, "`group_size` 32"),
        (compressed_tensors("int-quantized", type="int"), "`format` int-quantized"),
        (compressed_tensors("naive-quantized", type="int"), "`type` int"),
        (compressed_tensors("float-quantized", strategy="group", group_size=32), "`strategy` group"),
        (compressed_tensors("float-quantized", block_structure=[64, 64]), "`block_structure` [64, 64]"),
        (compressed_tensors("pack-quantized", type="int", num_bits=4, group_size=16), "`group_size` 16"),
        (rotated("weight_input", "input"), "`transform_config`"),
    ],
)
def test_another_scheme_is_refused_by_its_setting_before_any_weight_is_needed(tmp_path, capsys, settings, cause):
    (tmp_path / "config.json").write_text(json.dumps(QWEN | {"quantization_config": settings}))
    assert convert(tmp_path, tmp_path / "out") == command("plan", model=tmp_path) == 2
    with pytest.raises(UserError) as refusal:
        open_generator(tmp_path)
    for message in (*capsys.readouterr().err.splitlines(), str(refusal.value)):
        assert cause in message
        assert message.endswith("Use the model that it was quantized from.")
