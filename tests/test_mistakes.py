"""A mistake gets one message that names it, and leaves the files as they were."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from headrace.config import Options
from headrace.engine.fused_step import FusedStep
from headrace.train.build import build_config, replan
from tests.oracle import load_tensors
from tests.tiny import FAMILIES, command, documents, save_model, write_jsonl

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def model(tmp_path, folders):
    return shutil.copytree(folders("qwen3_moe"), tmp_path / "model")


@pytest.fixture
def refused(tmp_path, model, capsys):
    data = write_jsonl(tmp_path / "data.jsonl", documents([9, 20]))

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def check(*words, arguments=(), **options):
        before = contents()
        capsys.readouterr()
        defaults = {"model": model, "data": data, "output_dir": tmp_path / "run", "seq_len": 32}
        assert command("train", *arguments, **{**defaults, **options}) == 2
        (message,) = capsys.readouterr().err.splitlines()
        assert message.startswith("error: ")
        assert [word for word in words if word not in message] == [], message
        assert contents() == before
        return message

    return check


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "falcon"}, ["falcon", "qwen3_moe", "granitemoe"]),
        ({"quantization_config": {"quant_method": "gptq"}}, ["quantized", "gptq"]),
        ({"quantization_config": FP8 | {"weight_block_size": [1, 32]}}, ["weight_block_size", "[1, 32]"]),
        ({"quantization_config": FP8 | {"fmt": "e5m2"}}, ["fmt", "e5m2"]),
        ({"attention_dropout": 0.1}, ["attention_dropout"]),
        ({"model_type": "mixtral", "router_jitter_noise": 0.01}, ["router_jitter_noise"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
        ({"model_type": "llama", "mlp_bias": True}, ["mlp_bias"]),
        ({"model_type": "minimax_m2", "use_qk_norm": False}, ["use_qk_norm"]),
        ({"model_type": "minimax_m2", "rotary_dim": 8, "partial_rotary_factor": 0.25}, ["rotary_dim"]),
        ({"model_type": "glm4_moe_lite", "first_k_dense_replace": 2}, ["first_k_dense_replace"]),
        ({"is_causal": False}, ["is_causal"]),
        (FAMILIES["nemotron_h"] | {"ssm_state_size": 256}, ["not supported", "state size up to 128, not 256"]),
        ({"hidden_size": "wide"}, ["hidden_size"]),
        ({"num_key_value_heads": 4}, ["num_key_value_heads"]),
        ({"num_experts_per_tok": 6}, ["num_experts_per_tok"]),
        ({"rope_scaling": {"rope_type": "spiral"}}, ["spiral"]),
        ({"rope_theta": "1e6"}, ["RoPE", "rope_theta"]),
        ({"transformers_weights": "other.safetensors"}, ["transformers_weights"]),
        ({"model_type": "qwen2_moe", "layer_types": ["full_attention", "linear_attention"]}, ["linear_attention"]),
        ({"num_hidden_layers": 1}, ["model.layers.1.", "no place"]),
        ({"tie_word_embeddings": True}, ["lm_head.weight", "tie_word_embeddings"]),
    ],
)
def test_an_unsupported_or_mismatched_config(model, refused, change, words):
    (model / "config.json").write_text(json.dumps(FAMILIES["qwen3_moe"] | change))
    refused(*words)


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        (EXPERT, None, ["missing"]),
        ("lm_head.weight", None, ["missing"]),
        (EXPERT, torch.zeros(48, 12), ["[48, 12]", "[12, 48]"]),
        (EXPERT, torch.zeros(12, 48).to(torch.float8_e4m3fn), ["quantized", "F8_E4M3"]),
        (EXPERT.replace(".3.", ".5."), torch.zeros(12, 48), ["no place"]),
        ("lm_head.bias", torch.zeros(101), ["no place"]),
    ],
)
def test_a_missing_misshapen_quantized_or_extra_tensor(model, refused, name, tensor, words):
    tensors = {key: x.clone() for key, x in (load_tensors(model) | {name: tensor}).items() if x is not None}
    save_file(tensors, model / "model.safetensors")
    refused(name, *words)


@pytest.mark.parametrize(
    ("dtype", "scales", "words"),
    [
        (torch.float8_e4m3fn, None, ["scales are missing", "_scale_inv"]),
        (torch.float8_e4m3fn, torch.ones(6, 1), ["[6, 1]", "[1, 1]"]),
        (torch.float8_e4m3fn, torch.ones(1, 1, dtype=torch.uint8), ["U8"]),
        (torch.float8_e5m2, torch.ones(1, 1), ["F8_E5M2"]),
        (torch.bfloat16, torch.ones(1, 1), ["_scale_inv", "no place"]),
    ],
)
def test_fp8_values_and_scales_that_do_not_match(model, refused, dtype, scales, words):
    tensors = load_tensors(model) | {EXPERT: torch.zeros(12, 48).to(dtype), EXPERT + "_scale_inv": scales}
    save_file({key: x.clone() for key, x in tensors.items() if x is not None}, model / "model.safetensors")
    (model / "config.json").write_text(json.dumps(FAMILIES["qwen3_moe"] | {"quantization_config": FP8}))
    refused(EXPERT, *words)


def test_a_truncated_absent_or_foreign_weight_file(tmp_path, model, refused):
    file = model / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    refused(str(file))
    file.unlink()
    refused("safetensors", "random weights")
    shard = next(save_model(model, FAMILIES["qwen3_moe"], max_shard_size="50KB").glob("model-00002*"))
    shard.rename(tmp_path / shard.name)
    refused(shard.name)
    index = model / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(shard.name, f"../{shard.name}"))
    refused(f"../{shard.name}", "not a file in")


def test_a_model_that_is_not_there(tmp_path, model, refused):
    refused("does not exist", model=tmp_path / "nowhere")
    refused("owner/absent", "hub", model="owner/absent")
    refused("no config.json", model=tmp_path)
    (model / "config.json").write_text("{")
    refused("config.json", "JSON")


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ('{"input_ids": [1, 2]}\n{"input_ids": [1,\n', ["bad.jsonl", "line 2"]),
        ('{"input_ids": [1, 2], "labels": [-100, -100]}\n', ["target"]),
        ('{"input_ids": [1, 101]}\n', ["bad.jsonl", "line 1", "101"]),
        ('{"text": "some words"}\n', ["--tokenizer"]),
    ],
)
@pytest.mark.parametrize("option", ["data", "eval_data"])
def test_bad_data(tmp_path, refused, option, lines, words):
    (tmp_path / "bad.jsonl").write_text(lines)
    refused(*words, **{option: tmp_path / "bad.jsonl"})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"learning_rat": 1}, ["--learning-rat.", "--learning-rate?"]),
        ({"learning_rate": "fast"}, ["--learning-rate", "a number"]),
        ({"learning_rate": "nan"}, ["--learning-rate"]),
        ({"max_steps": 0}, ["--max-steps", "at least 1"]),
        ({"adam_beta2": 1}, ["--adam-beta2", "less than 1"]),
        ({"lr_scheduler": "cosin"}, ["cosin", "cosine, linear"]),
        ({"max_steps": 3, "epochs": 1}, ["--max-steps", "--epochs"]),
        ({"global_batch_size": 6, "micro_batch_size": 4}, ["--micro-batch-size 4", "--global-batch-size 6"]),
        ({"cuda_graph": "full"}, ["needs a GPU"]),
        ({"output_dir": ""}, ["Missing --output-dir"]),
        ({"nproc": 3, "global_batch_size": 8}, ["3 ranks", "--global-batch-size 8", "such as 9"]),
        ({"nproc": 4, "gtp": 3}, ["--gtp 3", "1, 2, 4"]),
        ({"nproc": 4, "ep": 2, "egtp": 4}, ["--ep 2", "--egtp 4", "1, 2, 4"]),
        ({"ep": 2}, ["--ep 2", "--nproc"]),
        ({"seed": True}, ["--seed"]),
    ],
)
def test_a_bad_option(refused, options, words):
    refused(*words, **options)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\nlearning_rat: 1\n", ["line 2", "learning_rate?"]),
        ("seed: 1\nseed: 2\n", ["line 2", "twice"]),
        ("seed: [\n", ["not valid YAML"]),
        ("seed: {a: 1}\n", ["nested"]),
        ("- seed\n", ["holds no options"]),
        ("max_steps: 1.5\n", ["--max-steps", "whole number"]),
    ],
)
def test_a_bad_run_file(tmp_path, refused, text, words):
    (tmp_path / "options.yaml").write_text(text)
    refused(*words, arguments=[tmp_path / "options.yaml"])


def test_an_output_folder_that_holds_a_run_or_is_a_file(tmp_path, model, refused):
    assert command("train", model=model, data=tmp_path / "data.jsonl", output_dir=tmp_path / "run", seq_len=32) == 0
    refused("already holds a run", "--output-dir")
    refused("--output-dir", output_dir=tmp_path / "data.jsonl")


def test_running_out_of_memory_names_the_options_that_would_help(refused, monkeypatch):
    def exhausted(self, op):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(FusedStep, "perform", exhausted)
    refused("--optimizer-state bf16", "--micro-batch-size", "--recompute", "--seq-len", micro_batch_size=2)
    message = refused("--seq-len", optimizer_state="bf16", recompute=True)
    assert not any(option in message for option in ("--optimizer-state", "--micro-batch-size", "--recompute"))


def test_a_run_that_cannot_fit_is_refused_before_any_loading(tmp_path, refused, device, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES["qwen3_moe"] | {"moe_intermediate_size": 2**32}))
    monkeypatch.delattr("headrace.train.run.load_state")
    refused("does not fit", "GiB of", model=tmp_path / "config.json", device=device)
    refused("--gpu-memory allows 10.00 KiB", "leaving out --gpu-memory", gpu_memory="10KiB", device=device)


@pytest.mark.gpu
def test_the_allocator_stops_at_the_budget_when_a_plan_is_wrong(tmp_path, refused, monkeypatch):
    def greedy(self, op):
        torch.empty(3 << 30, dtype=torch.uint8, device="cuda")

    monkeypatch.setattr(FusedStep, "perform", greedy)
    refused("GPU ran out of memory", "a --gpu-memory below", device="cuda", gpu_memory="3GiB")
    assert torch.cuda.get_per_process_memory_fraction() == 1


def test_options_that_contradict_each_other(refused):
    refused("cannot clip", "--max-grad-norm 0", early_update=True)
    refused("--lora-rank as well", lora_alpha=4)


def test_options_that_a_family_cannot_honour(refused, folders):
    refused("no router bias", "--aux-loss-coef", router_bias_rate=0.1)
    refused("no layer for --mtp-loss-weight", mtp_loss_weight=0.1)
    for option in ("router_bias_rate", "mtp_loss_weight"):
        refused("an adapter cannot hold", model=folders("deepseek_v3"), lora_rank=2, **{option: 0.1})


def test_tensors_that_only_pass_through_count_against_the_hosts_memory(tmp_path, monkeypatch):
    model = save_model(tmp_path / "extra", FAMILIES["qwen3_moe"])
    tensors = {name: x.clone() for name, x in load_tensors(model).items()} | {"mtp.weight": torch.zeros(1 << 21)}
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    monkeypatch.setattr("headrace.planner.machine.free_host_memory", lambda: 8 << 20)
    chosen = build_config(Options(model=str(model), device="cpu", seq_len=32, offload=True))
    assert chosen.strategy.memory.host > 0
    assert replan(chosen).strategy.memory.host == 0
