"""Block FP8, written by `convert` and read by `convert`, `train` and `eval`, against a block-by-block reference."""

import json
from itertools import product

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from headrace.checkpoint.formats import row_reader
from tests import tiny
from tests.checkpoint.test_convert import convert, folder_of
from tests.checkpoint.test_experts import TOKENS, assert_same, in_layout
from tests.oracle import Oracle, load_tensors
from tests.ranks import on_ranks
from tests.tiny import exported_config

# No side is a multiple of 128, and all exceed it.
SIZES = {"hidden_size": 136, "moe_intermediate_size": 260, "shared_expert_intermediate_size": 130, "head_dim": 24}
CONFIG = tiny.FAMILIES["qwen2_moe"] | SIZES | {"num_experts": 3, "num_hidden_layers": 1, "torch_dtype": "float32"}
SETTINGS = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
WHOLE = CONFIG | {"hidden_size": 256, "moe_intermediate_size": 384, "shared_expert_intermediate_size": 128}
WHOLE |= {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
UP = "model.layers.0.mlp.experts.1.up_proj.weight"


def blocks(x):
    """The index of each block's scale, and that of its values."""
    for *stack, i, j in product(*map(range, x.shape[:-2]), *(range(0, side, 128) for side in x.shape[-2:])):
        yield (*stack, i // 128, j // 128), (*stack, slice(i, i + 128), slice(j, j + 128))


def dequantize(tensors):
    plain = {name: x.float() for name, x in tensors.items() if not name.endswith("_scale_inv")}
    for name, x in plain.items():
        for scale, block in blocks(x) if name + "_scale_inv" in tensors else ():
            x[block] *= tensors[name + "_scale_inv"][scale].float()
    return plain


def as_fp8(tensors):
    """With scales that differ widely, so that a neighbour's scale would show."""
    result, random = {name: x.bfloat16() for name, x in tensors.items()}, torch.Generator().manual_seed(0)
    for name, x in tensors.items():
        if ("proj" in name or "linear_fc" in name) and x.ndim > 1:
            result[name] = (x * 500).to(torch.float8_e4m3fn)
            shape = (*x.shape[:-2], *((side + 127) // 128 for side in x.shape[-2:]))
            result[name + "_scale_inv"] = (0.2 + torch.rand(shape, generator=random)) / 500
    return result


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("plain"), CONFIG)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory, plain):
    """Its scales are in a file of their own, and it has an FP8 tensor that is not trained."""
    folder = tmp_path_factory.mktemp("fp8")
    tensors = as_fp8(load_tensors(plain) | {"mtp.proj.weight": torch.randn(130, 7) / 10})
    files = {name: f"model-{int('scale' in name)}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": SETTINGS}))
    return folder


def trained(folder):
    return {name: x for name, x in dequantize(load_tensors(folder)).items() if not name.startswith("mtp.")}


@pytest.mark.parametrize("layout", ["per-expert", "automodel"])
def test_every_block_is_scaled_by_its_own_largest_value(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(row_reader, "CHUNK_ELEMENTS", 1)
    fused = Oracle(tiny.save_model(tmp_path / "plain", WHOLE)).model.state_dict()
    up = fused["model.layers.0.mlp.experts.gate_up_proj"][1, 384:]
    up[:128, :128], up[256:, 128:], up[128:256, 128:] = 0, up[256:, 128:] * 1e-4, up[128:256, 128:] * 1e3
    source = folder_of(tmp_path / "source", in_layout(fused, layout), WHOLE)
    out = tmp_path / "out"
    assert convert(source, out, "--quantize", "fp8") == 0

    written, original = load_tensors(out), in_layout(fused, "per-expert")
    for name, x in original.items():
        if not name.endswith("_proj.weight"):
            assert torch.equal(written.pop(name), x)
            continue
        values, scales = written.pop(name), written.pop(name + "_scale_inv")
        assert (values.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float32)
        assert scales.numel() == len(list(blocks(x)))
        for scale, block in blocks(x):
            assert scales[scale] == (x[block].abs().max() / 448 or 1)
            assert torch.equal(values[block].float(), (x[block] / scales[scale]).to(values.dtype).float())
    assert written == {}
    kept = ["lm_head", "model.layers.0.mlp.gate", "model.layers.0.mlp.shared_expert_gate"]
    settings = SETTINGS | {"modules_to_not_convert": kept}
    assert exported_config(out) == WHOLE | {"quantization_config": settings}


LATENT = tiny.FAMILIES["deepseek_v3"] | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "hidden_size": 128}
LATENT |= {"intermediate_size": 128, "moe_intermediate_size": 128, "q_lora_rank": 128, "kv_lora_rank": 128}
LATENT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "qk_nope_head_dim": 64, "v_head_dim": 64}
LATENT |= {"qk_rope_head_dim": 64, "head_dim": 64}
MLP = ("gate_proj", "up_proj", "down_proj")


@pytest.mark.parametrize(
    ("config", "kept"),
    [
        (WHOLE | {"shared_expert_intermediate_size": 192}, [f"shared_expert.{name}" for name in MLP]),
        (WHOLE | {"moe_intermediate_size": 192}, [f"experts.{e}.{name}" for e in range(3) for name in MLP]),
        (WHOLE | {"head_dim": 64, "num_key_value_heads": 1}, ["q_proj", "k_proj", "v_proj"]),
        (LATENT | {"kv_lora_rank": 512, "intermediate_size": 192}, [f"0.mlp.{name}" for name in MLP]),
        (LATENT | {"kv_lora_rank": 512, "q_lora_rank": 64}, ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"]),
        (LATENT, ["q_a_proj", "kv_a_proj_with_mqa"]),  # Its 192 rows would be taken for two blocks of 96.
    ],
)
def test_what_a_server_cannot_load_as_blocks_stays_as_it_is_and_is_listed(tmp_path, capsys, config, kept):
    source, out = tiny.save_model(tmp_path / "plain", config, dtype=torch.bfloat16), tmp_path / "out"
    assert convert(source, out, "--quantize", "fp8") == 0
    assert "are not quantised" in capsys.readouterr().out
    written, original = load_tensors(out), load_tensors(source)
    listed = json.loads((out / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    for name in (name for name in original if "_proj" in name and name.endswith(".weight")):
        module = name.removesuffix(".weight")
        stays = module.endswith(tuple(f".{end}" for end in kept))
        assert (module in listed, name + "_scale_inv" not in written) == (stays, stays), name
        assert torch.equal(written[name], original[name]) if stays else written[name].dtype == torch.float8_e4m3fn
    assert ("model.layers.0.mlp.experts" in listed) == ("experts.0.up_proj" in kept)


@pytest.mark.parametrize(("family", "width"), [("qwen2_moe", 128), ("qwen2_moe", 192), ("mixtral", 128)])
def test_transformers_reads_what_was_quantized(tmp_path, family, width):
    pytest.importorskip("accelerate", reason="transformers needs it for FP8")
    sizes = dict.fromkeys([*SIZES, "intermediate_size"], 128) | {"hidden_size": 256, "num_hidden_layers": 1}
    config = tiny.FAMILIES[family] | sizes | {"moe_intermediate_size": width}
    out = tmp_path / "out"
    assert convert(tiny.save_model(tmp_path / "plain", config), out, "--quantize", "fp8") == 0
    expected = Oracle(folder_of(tmp_path / "reference", dequantize(load_tensors(out)), config)).logits(TOKENS)
    settings = json.loads((out / "config.json").read_text())
    settings["quantization_config"]["dequantize"] = True  # as it does by itself where there is no GPU
    (out / "config.json").write_text(json.dumps(settings))
    assert tiny.relative_error(Oracle(out).logits(TOKENS), expected) < 1e-5


BLOCK_WIDE = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}


@pytest.mark.parametrize(
    ("family", "blocked"),
    [
        ("llama", "mlp.down_proj"),
        ("qwen3_next", "experts.0.up_proj"),
        ("glm4_moe_lite", "experts.0.up_proj"),
        ("minimax_m2", "experts.0.w1"),
        ("nemotron_h", "experts.0.up_proj"),
        ("lfm2_moe", "conv.in_proj"),
    ],
)
def test_a_family_is_quantized_and_trains_as_transformers_reads_it(tmp_path, family, blocked):
    pytest.importorskip("accelerate", reason="transformers needs it for FP8")
    config, out = tiny.FAMILIES[family] | BLOCK_WIDE, tmp_path / "out"
    config |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    assert convert(tiny.save_model(tmp_path / "plain", config), out, "--quantize", "fp8") == 0
    scales = [name for name in load_tensors(out) if name.endswith("_scale_inv")]
    assert any(blocked in name for name in scales)
    assert not any("mixer.in_proj" in name for name in scales)
    settings = json.loads((out / "config.json").read_text())
    settings["quantization_config"] |= {"dequantize": True, "fmt": "float8_e4m3fn"}  # as MiniMax spells it
    (out / "config.json").write_text(json.dumps(settings))
    run, examples = tiny.Run(out), tiny.documents([20, 11])
    assert run.step(examples).loss == pytest.approx(Oracle(out).losses(run.batch(examples))[0].item(), rel=1e-5)


def test_values_that_are_not_finite_are_refused(tmp_path, capsys):
    tensors = {name: x.clone() for name, x in load_tensors(tiny.save_model(tmp_path / "plain", WHOLE)).items()}
    tensors[UP][-1, -1] = torch.nan
    assert convert(folder_of(tmp_path / "source", tensors, WHOLE), tmp_path / "out", "--quantize", "fp8") == 2
    assert f"{UP} holds NaN" in capsys.readouterr().err
    assert list(tmp_path.glob("*out*")) == []


@pytest.mark.parametrize("layout", ["per-expert", "fused", "automodel", "transformer-engine"])
def test_fp8_in_any_layout_converts_to_its_values(tmp_path, plain, layout):
    tensors = as_fp8(in_layout(Oracle(plain).model.state_dict(), layout))
    source = folder_of(tmp_path / "source", tensors, CONFIG | {"quantization_config": SETTINGS})
    out = tmp_path / "out"
    assert convert(source, out, "--layout", layout) == 0
    assert_same(load_tensors(out), {name: x.bfloat16() for name, x in dequantize(tensors).items()})
    assert exported_config(out) == CONFIG | {"torch_dtype": "bfloat16"}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_fp8_in_torchs_shards_converts_to_its_values(tmp_path, plain, quantized):
    tensors, shards = as_fp8(load_tensors(plain)), tmp_path / "shards"
    dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(shards), save_distributed=True), no_dist=True)
    assert convert(shards, tmp_path / "out", "--config", quantized / "config.json", "--dtype", "float32") == 0
    assert_same(load_tensors(tmp_path / "out"), dequantize(tensors))


def test_eval_gives_the_loss_of_the_dequantized_model(tmp_path, quantized, capsys):
    examples = tiny.documents([9, 20])
    data = tiny.write_jsonl(tmp_path / "data.jsonl", examples)
    assert tiny.command("eval", model=quantized, data=data, seq_len=32) == 0
    loss = json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]
    oracle = Oracle(folder_of(tmp_path / "reference", trained(quantized), CONFIG))
    assert loss == pytest.approx(oracle.losses(tiny.batch_of(examples, 32, 2))[0].item(), rel=1e-5)


def loaded_weights(world, folder):
    return tiny.Run(folder, world=world, gtp=2, ep=1, egtp=2).weights()


def test_a_shard_may_start_inside_a_block(quantized):
    for weights in on_ranks(2, loaded_weights, quantized):
        assert_same(weights, trained(quantized))


def test_training_exports_and_resumes_plain_bf16(tmp_path, quantized):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents([9, 20]))
    options = {"model": quantized, "data": data, "seq_len": 32, "output_dir": tmp_path / "run", "learning_rate": 0}
    assert tiny.command("train", **options, max_steps=1, save_steps=1) == 0
    assert tiny.command("train", **options, max_steps=2, save_steps=1, resume=True) == 0
    final = tmp_path / "run" / "final"
    assert_same(load_tensors(final), {name: x.bfloat16() for name, x in dequantize(load_tensors(quantized)).items()})
    assert exported_config(final) == CONFIG | {"torch_dtype": "bfloat16"}
