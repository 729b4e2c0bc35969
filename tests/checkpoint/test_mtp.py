"""The tensors of an MTP layer: passed through, trained, started afresh and converted."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace import UserError, save_model
from headrace.checkpoint.write.sharded import ShardWriter
from tests.checkpoint.published import mtp_prefix, with_mtp, write_folder
from tests.checkpoint.runs import history, options_for, same_tensors, train
from tests.checkpoint.test_convert import convert
from tests.checkpoint.test_experts import assert_same
from tests.checkpoint.test_fp8 import SETTINGS, dequantize
from tests.oracle import load_tensors
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, Run, exported_config

V3, PREFIX = FAMILIES["deepseek_v3"], mtp_prefix(FAMILIES["deepseek_v3"])
SHORT = {"max_steps": 2, "save_steps": 1, "warmup_steps": 0, "global_batch_size": 2, "resume": True}


def in_layer(tensors, config):
    return {name: x for name, x in tensors.items() if name.startswith(mtp_prefix(config))}


@pytest.mark.parametrize(("family", "lora_rank"), [("deepseek_v3", 0), ("glm4_moe", 2), ("deepseek_v4", 0)])
def test_an_untrained_layer_reaches_the_export_unchanged(tmp_path, family, lora_rank):
    tensors = with_mtp(tmp_path / "saved", config := FAMILIES[family])
    source = write_folder(tmp_path / "source", tensors, config)
    train(options_for(source, tmp_path, **SHORT | {"max_steps": 1} | ({"lora_rank": lora_rank} if lora_rank else {})))
    assert_same(in_layer(load_tensors(tmp_path / "run/final"), config), in_layer(tensors, config))


def test_an_ordinary_layer_that_the_config_leaves_out_does_not_pass_for_one(tmp_path, folders):
    with pytest.raises(UserError, match=r"model\.layers\.2\..*no place"):
        Run(write_folder(tmp_path, load_tensors(folders("deepseek_v3")), V3 | {"num_hidden_layers": 2}))


@pytest.mark.parametrize(
    ("family", "more"), [("deepseek_v3", {}), ("glm4_moe", {"tie_word_embeddings": True}), ("deepseek_v4", {})]
)
@pytest.mark.parametrize("fresh", [False, True], ids=["loaded", "fresh"])
def test_a_trained_layer_is_exported_under_its_published_names_and_resumes(tmp_path, family, more, fresh):
    config = FAMILIES[family] | more | {"num_nextn_predict_layers": 0}
    tensors = with_mtp(tmp_path / "saved", config, torch.bfloat16)
    given = {name: x for name, x in tensors.items() if not (fresh and name in in_layer(tensors, config))}
    source = write_folder(tmp_path / "source", given, config)
    options = options_for(source, tmp_path, **SHORT, mtp_loss_weight=0.3)
    train(options | {"output_dir": tmp_path / "unbroken"})
    train(options | {"max_steps": 1})
    train(options)
    final, prefix = tmp_path / "run/final", mtp_prefix(config)
    assert same_tensors(final, tmp_path / "unbroken/final")
    assert history(tmp_path / "run") == history(tmp_path / "unbroken")

    exported = load_tensors(final)
    assert {name: x.shape for name, x in exported.items()} == {name: x.shape for name, x in tensors.items()}
    assert exported_config(final) == config | {"num_nextn_predict_layers": 1}
    start = 1 if fresh else tensors[prefix + "enorm.weight"]
    assert 0 < (exported[prefix + "enorm.weight"] - start).abs().max() < 0.02
    if family != "deepseek_v4":
        embedding = exported["model.embed_tokens.weight"]
        assert (embedding - tensors["model.embed_tokens.weight"]).abs().max() < 0.02  # The copy gave way.
        assert torch.equal(exported[prefix + "embed_tokens.weight"], embedding)
        assert torch.equal(exported[prefix + "shared_head.head.weight"], exported.get("lm_head.weight", embedding))
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "run/checkpoint-1", output_loading_info=True)
    assert not report["missing_keys"]
    assert all(name.startswith(prefix) for name in report["unexpected_keys"])


@pytest.mark.parametrize("name", ["eh_proj.weight", "mlp.experts.3.up_proj.weight", "mlp.extra.weight"])
def test_a_layer_with_a_tensor_too_few_or_too_many_is_not_trained(tmp_path, name):
    tensors = with_mtp(tmp_path / "saved", V3)
    if tensors.pop(PREFIX + name, None) is None:
        tensors[PREFIX + name] = torch.zeros(3)
    with pytest.raises(UserError, match=PREFIX + name):
        Run(write_folder(tmp_path / "source", tensors, V3), mtp_loss_weight=0.3)


def on_a_mesh(world, without, source, options):
    fresh = Run(without, world=world, mtp_loss_weight=0.3).weights()
    run = Run(source, world=world)
    runs = ShardWriter(run.storage, run.config.weights.layout, run.config.world)._untrained
    for each in options:
        train(each)
    return fresh, sum(piece.nbytes for _, own in runs for piece in own.pieces())


def test_ranks_start_a_fresh_layer_alike_share_an_untrained_one_and_write_the_copies(tmp_path, folders):
    tensors = with_mtp(tmp_path / "saved", V3)
    source = write_folder(tmp_path / "source", tensors, V3)
    options = options_for(source, tmp_path, **SHORT | {"max_steps": 1, "learning_rate": 0})
    runs = [options, options | {"mtp_loss_weight": 0.3, "output_dir": tmp_path / "trained"}]
    alone, total = on_a_mesh(None, folders("deepseek_v3"), source, [])
    for fresh, held in on_ranks(2, on_a_mesh, folders("deepseek_v3"), source, runs):
        assert_same(fresh, alone)
        assert held < 0.7 * total
    assert_same(load_tensors(tmp_path / "run/final"), tensors)
    copies = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
    assert_same(load_tensors(tmp_path / "trained/final"), tensors | {PREFIX + a: tensors[b] for a, b in copies.items()})


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4"])
def test_converting_covers_the_layer(tmp_path, family):
    tensors = with_mtp(tmp_path / "saved", config := FAMILIES[family])
    save_model(tensors, config, tmp_path / "foreign", layout="automodel")
    assert mtp_prefix(config) + "mlp.experts.down_projs" in load_tensors(tmp_path / "foreign")
    assert convert(tmp_path / "foreign", tmp_path / "out") == 0
    assert_same(load_tensors(tmp_path / "out"), tensors)


def test_fp8_covers_the_layers_block_and_leaves_a_run_as_bf16(tmp_path):
    blocks = V3 | {"hidden_size": 128, "moe_intermediate_size": 128}
    source = write_folder(tmp_path / "source", with_mtp(tmp_path / "saved", blocks), blocks)
    assert convert(source, tmp_path / "fp8", "--quantize", "fp8", "--dtype", "bfloat16") == 0
    written = in_layer(load_tensors(tmp_path / "fp8"), V3)
    names = ["mlp.experts.0.up_proj.weight", "eh_proj.weight", "mlp.gate.e_score_correction_bias"]
    assert [written[PREFIX + name].dtype for name in names] == [torch.float8_e4m3fn, torch.bfloat16, torch.float32]
    assert json.loads((tmp_path / "fp8/config.json").read_text())["quantization_config"].items() >= SETTINGS.items()
    train(options_for(tmp_path / "fp8", tmp_path, **SHORT | {"max_steps": 1}))
    expected = {name: x if "correction" in name else x.bfloat16() for name, x in dequantize(written).items()}
    assert_same(in_layer(load_tensors(tmp_path / "run/final"), V3), expected)


def test_a_v4_layer_may_have_copies_too_and_is_announced_as_sliding(tmp_path):
    config = FAMILIES["deepseek_v4"] | {"compress_ratios": [128, 4, 0, 4, 128]}  # As in a model that was cut short.
    tensors, copies = with_mtp(tmp_path / "saved", config), ["mtp.0.emb.tok_emb.weight", "mtp.0.head.weight"]
    tensors |= {name: torch.zeros(config["vocab_size"], config["hidden_size"]) for name in copies}
    source = write_folder(tmp_path / "source", tensors, config)
    train(options_for(source, tmp_path, **SHORT | {"max_steps": 1}, mtp_loss_weight=0.3))
    exported = load_tensors(tmp_path / "run/final")
    assert torch.equal(exported[copies[1]], exported["head.weight"])
    assert json.loads((tmp_path / "run/final/config.json").read_text())["compress_ratios"] == [128, 4, 0, 0]
