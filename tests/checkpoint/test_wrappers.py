"""Checkpoints that wrap a vision tower: their text model trains, and all else comes through whole."""

import json
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from transformers import AutoModel, AutoModelForCausalLM

from headrace import UserError, save_model
from headrace.checkpoint.read.source import Source
from headrace.model.families.registry import describe
from tests import tiny
from tests.adapters import RANK, PeftOracle
from tests.checkpoint import test_lora
from tests.checkpoint.published import write_folder
from tests.checkpoint.runs import history, options_for, same_tensors, train
from tests.checkpoint.test_convert import convert
from tests.checkpoint.test_experts import assert_same, assert_same_logits
from tests.checkpoint.test_fp8 import SETTINGS, dequantize
from tests.configs.wrappers import HEADLESS, WRAPPERS, with_text
from tests.model import test_lora as adapter_steps
from tests.oracle import TOWER, Oracle, load_tensors
from tests.ranks import on_ranks
from tests.tiny import Run, assert_close, documents, exhaustive, exported_config, read_metrics

PROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
SHORT = {"max_steps": 2, "save_steps": 1, "warmup_steps": 0, "global_batch_size": 2, "resume": True}
EXAMPLES = documents([20, 11, 9, 7])
STACKS = ("experts.gate_up_proj", "experts.down_proj")


def tower_of(tensors):
    return {name: x for name, x in tensors.items() if TOWER.search(name)}


def transposed(tensors):
    return {name: x.mT.contiguous() if name.endswith(STACKS) else x for name, x in tensors.items()}


def published(name, folder):
    """`save_pretrained` leaves Qwen's experts and Kimi's layers otherwise than their makers do."""
    if name == "qwen3_5_moe":
        return Oracle(folder).model.state_dict()
    if name == "qwen3_vl_moe":
        return transposed(load_tensors(folder))
    return {key.replace("model.model.blocks.", "model.model.layers."): x for key, x in load_tensors(folder).items()}


@pytest.fixture(scope="module")
def sources(folders, tmp_path_factory):
    def write(name):
        folder = write_folder(tmp_path_factory.mktemp(name), published(name, folders(name)), WRAPPERS[name])
        for file in (*PROCESSORS, "generation_config.json"):
            (folder / file).write_text(f'{{ "file":"{file}" }}')
        return folder

    return {name: write(name) for name in WRAPPERS}


def assert_whole(folder, source):
    actual, expected = load_tensors(folder), load_tensors(source)
    assert {name: x.shape for name, x in actual.items()} == {name: x.shape for name, x in expected.items()}
    assert len(tower_of(expected)) > 10
    assert_same(tower_of(actual), tower_of(expected))
    assert exported_config(folder) == json.loads((source / "config.json").read_text())
    for file in ("generation_config.json", *PROCESSORS):
        assert (folder / file).read_bytes() == (source / file).read_bytes()


def assert_has_the_loss_it_reached(run):
    batch = tiny.batch_of(EXAMPLES, 32, 2)
    assert Oracle(run / "final").losses(batch)[0].item() == pytest.approx(read_metrics(run)[-1]["eval_loss"], rel=1e-5)


def scored(model, root, **options):
    return options_for(model, root, **SHORT | options, eval_data=str(tiny.write_jsonl(root / "eval.jsonl", EXAMPLES)))


@pytest.mark.parametrize(
    ("name", "lora_rank"),
    [
        *((name, None) for name in WRAPPERS),
        *((name, RANK) if name in ("gemma4", "qwen3_vl_moe") else exhaustive(name, RANK) for name in WRAPPERS),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one_and_its_export_is_whole(tmp_path, sources, name, lora_rank):
    options = scored(sources[name], tmp_path, lora_rank=lora_rank)
    train(options | {"output_dir": tmp_path / "unbroken", "save_steps": None})
    train(options | {"max_steps": 1})
    train(options)
    run = tmp_path / "run"
    assert same_tensors(run / "final", tmp_path / "unbroken/final")
    assert not same_tensors(run / "final", sources[name])
    assert history(run) == history(tmp_path / "unbroken")
    for folder in ["final"] if lora_rank else ["final", "checkpoint-1"]:
        assert_whole(run / folder, sources[name])
    assert_has_the_loss_it_reached(run)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_bare_config_is_exported_with_a_random_tower(tmp_path, name):
    config = with_text(WRAPPERS[name], dtype="bfloat16")
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = scored(tmp_path / "config.json", tmp_path)
    train(options | {"max_steps": 1})
    train(options)
    run = tmp_path / "run"
    assert_has_the_loss_it_reached(run)
    tower = tower_of(load_tensors(run / "final"))
    assert_same(tower, tower_of(load_tensors(run / "checkpoint-1")))
    assert all(0.01 < x.std() < 0.2 for key, x in tower.items() if x.ndim == 2 and re.search(r"mlp\..*weight", key))
    assert all((x == 1).all() for key, x in tower.items() if re.search(r"norm\d?\.weight", key))
    expected = with_text(config, dtype="float32") | {"torch_dtype": "float32"}
    assert exported_config(run / "final") == expected
    assert json.loads((run / "final/generation_config.json").read_text())["eos_token_id"] == 2


@pytest.mark.parametrize("name", WRAPPERS)
def test_peft_loads_the_adapter_onto_the_wrapper_and_leaves_its_tower_alone(tmp_path, sources, name):
    test_lora.assert_same_logits(sources[name], tmp_path, test_lora.export(None, sources[name], tmp_path, {}))
    adapted = [key for key, _ in PeftOracle(sources[name]).load(tmp_path / "adapter").peft.named_parameters()]
    body = "text_model" if name == "idefics3" else "language_model"
    assert {key.partition(".layers.")[0] for key in adapted if "lora_" in key} == {f"base_model.model.model.{body}"}


def test_the_text_only_class_takes_the_export_and_refuses_the_wrappers_adapter(tmp_path, sources):
    from peft import PeftModel

    test_lora.export(None, sources["qwen3_5_moe"], tmp_path, {})
    text, tokens = AutoModelForCausalLM.from_pretrained(tmp_path / "final"), test_lora.TOKENS
    assert type(text).__name__ == "Qwen3_5MoeForCausalLM"
    assert tiny.relative_error(text(tokens[None]).logits[0], Oracle(tmp_path / "final").logits(tokens)) < 1e-5
    with pytest.raises(ValueError, match=r"(?i)target"):
        PeftModel.from_pretrained(text, tmp_path / "adapter")


def test_a_text_model_that_was_taken_out_of_its_wrapper_trains_under_the_wrappers_names(tmp_path, sources):
    tensors = {name: x for name, x in load_tensors(sources["qwen3_5_moe"]).items() if not TOWER.search(name)}
    run = Run(write_folder(tmp_path, tensors, WRAPPERS["qwen3_5_moe"]["text_config"]))
    assert_same(run.weights(), tensors)
    assert run.step(EXAMPLES).loss == Run(sources["qwen3_5_moe"]).step(EXAMPLES).loss


@pytest.mark.parametrize("name", HEADLESS)
def test_a_text_type_without_a_language_model_in_transformers_has_the_gradients_of_its_like(tmp_path, folders, name):
    config, like = HEADLESS[name]
    oracle = Oracle(write_folder(tmp_path, load_tensors(folders(name)), config | {"model_type": like}))
    run = Run(folders(name))
    assert run.step(EXAMPLES).loss == pytest.approx(oracle.backward(run.batch(EXAMPLES))[0], rel=1e-5)
    assert_close(run.gradients(), {key: x.grad for key, x in oracle.model.named_parameters()})


def test_qwen3_vls_text_model_trains_as_its_own_class_saves_it(tmp_path, folders):
    AutoModel.from_pretrained(folders("qwen3_vl_moe_text")).save_pretrained(tmp_path)
    assert "embed_tokens.weight" in load_tensors(tmp_path)
    assert Run(tmp_path).step(EXAMPLES).loss == Run(folders("qwen3_vl_moe_text")).step(EXAMPLES).loss


def test_transposed_experts_have_the_gradients_of_transformers(sources, device):
    run, oracle = Run(sources["qwen3_vl_moe"], device=device), Oracle(sources["qwen3_vl_moe"])
    assert run.step(EXAMPLES).loss == pytest.approx(oracle.backward(run.batch(EXAMPLES))[0], rel=1e-5)
    expected = {name: x.grad for name, x in oracle.model.named_parameters() if x.requires_grad}
    assert_close(run.gradients(), transposed(expected))
    adapted = adapter_steps.adapted(sources["qwen3_vl_moe"], device=device)
    adapter_steps.assert_step_matches(sources["qwen3_vl_moe"], adapted)


@pytest.mark.parametrize("width", [24, 48], ids=["gate and up", "down"])
def test_square_experts_are_read_and_written_as_transformers_reads_them(tmp_path, width):
    config = with_text(WRAPPERS["qwen3_vl_moe"], moe_intermediate_size=width)
    saved = tiny.save_model(tmp_path / "saved", config, save_original_format=False)
    run = Run(saved)
    assert run.step(EXAMPLES).loss == pytest.approx(Oracle(saved).losses(run.batch(EXAMPLES))[0].item(), rel=1e-5)
    assert convert(saved, tmp_path / "out") == 0
    assert_same(load_tensors(tmp_path / "out"), load_tensors(saved))
    with pytest.raises(UserError, match="square"):
        Run(write_folder(tmp_path / "turned", transposed(load_tensors(saved)), config))


def test_the_orientation_is_read_from_the_one_file_that_an_index_names(tmp_path, sources):
    folder = shutil.copytree(sources["qwen3_vl_moe"], tmp_path / "source")
    names = load_tensors(folder)
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    index = {"weight_map": dict.fromkeys(names, "part.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert Source(str(folder), None).file_with("lm_head.weight") == folder / "part.safetensors"
    assert all(x.transposed for x in Run(folder).config.model.weights if x.kind == "experts")


@pytest.mark.parametrize("name", WRAPPERS)
def test_converting_there_and_back_keeps_the_model_whole(tmp_path, sources, name):
    source = sources[name]
    for layout in ("fused", "automodel"):
        assert convert(source, tmp_path / layout, "--layout", layout) == 0
        back = tmp_path / f"from {layout}"
        assert convert(tmp_path / layout, back) == 0
        assert_whole(back, source)
        assert same_tensors(back, source)
    oracle = Oracle(source)
    assert_same_logits(Oracle(tmp_path / "fused"), oracle)
    save_model(oracle.model.state_dict(), source, tmp_path / "saved")
    assert_same(Oracle(tmp_path / "saved").model.state_dict(), oracle.model.state_dict())


def write_shards(world, tensors, folder):
    """The tower's convolution has five axes, and is cut along the third."""
    mesh = init_device_mesh("cpu", (world.size,))
    cuts = {name: Shard(x.ndim // 2) if TOWER.search(name) else Replicate() for name, x in tensors.items()}
    state = {name: distribute_tensor(x, mesh, [cuts[name]], src_data_rank=None) for name, x in tensors.items()}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True))


def test_a_tower_in_shards_is_put_together_and_none_of_it_may_be_missing(tmp_path, sources):
    source = sources["qwen3_5_moe"]
    tensors = {name: x.clone() for name, x in load_tensors(source).items()}
    on_ranks(2, write_shards, tensors, tmp_path / "shards")
    assert convert(tmp_path / "shards", tmp_path / "out", "--config", source) == 0
    assert_same(load_tensors(tmp_path / "out"), tensors)
    del tensors[name := "model.visual.merger.norm.bias"]
    with pytest.raises(UserError, match=f"{name} is missing"):
        save_model(tensors, source, tmp_path / "saved")


def test_fp8_spares_the_tower_and_is_read_from_either_level_of_the_config(tmp_path):
    config = with_text(WRAPPERS["qwen3_5_moe"], hidden_size=128, moe_intermediate_size=128)
    saved = tiny.save_model(tmp_path / "saved", config, dtype=torch.bfloat16, save_original_format=False)
    assert convert(saved, tmp_path / "fp8", "--quantize", "fp8") == 0
    written = load_tensors(tmp_path / "fp8")
    assert written["model.language_model.layers.0.mlp.experts.4.up_proj.weight"].dtype == torch.float8_e4m3fn
    assert_same(tower_of(written), tower_of(load_tensors(saved)))
    settings = json.loads((tmp_path / "fp8/config.json").read_text())["quantization_config"]
    assert "model.visual" in settings["modules_to_not_convert"]

    inner = write_folder(tmp_path / "inner", written, with_text(config, quantization_config=SETTINGS))
    for source in (tmp_path / "fp8", inner):
        run = tmp_path / f"from {source.name}"
        train(options_for(source, tmp_path, max_steps=1, learning_rate=0, output_dir=run))
        assert_same(load_tensors(run / "final"), {name: x.bfloat16() for name, x in dequantize(written).items()})
        assert "quantization_config" not in (run / "final/config.json").read_text()


def test_small_fp32_weights_beside_bf16_ones_keep_their_dtype(tmp_path, sources):
    small = ("A_log", "linear_attn.norm.weight")
    tensors = {
        name: x if name.endswith(small) else x.bfloat16() for name, x in load_tensors(sources["qwen3_5"]).items()
    }
    source = write_folder(tmp_path / "source", tensors, WRAPPERS["qwen3_5"])
    train(options_for(source, tmp_path, max_steps=1, learning_rate=0, dtype="bfloat16", optimizer_state="fp32"))
    assert_same(load_tensors(tmp_path / "run/final"), tensors)
    assert convert(source, tmp_path / "out") == 0
    assert_same(load_tensors(tmp_path / "out"), tensors)


def test_a_text_models_quantisation_counts(tmp_path):
    int4 = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config = with_text(WRAPPERS["kimi_k25"], hidden_size=64, quantization_config=int4)
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = Run(tmp_path / "config.json", lora_rank=2).config.model.weights
    assert {(x.role, x.quant.format.name) for x in weights if x.quant} == {("fc1", "int4")}


def test_no_level_of_an_exported_config_names_code(tmp_path, sources):
    config = with_text(WRAPPERS["kimi_k25"], auto_map={"AutoConfig": "configuration.Config"})
    source = write_folder(tmp_path / "source", load_tensors(sources["kimi_k25"]), config)
    train(options_for(source, tmp_path, max_steps=1))
    assert exported_config(tmp_path / "run/final") == WRAPPERS["kimi_k25"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5_moe", {"attention_dropout": 0.1}),
        ("qwen3_5", {"hidden_act": "gelu"}),
        ("qwen3_vl_moe", {"norm_topk_prob": False}),
        ("gemma4", {"num_kv_shared_layers": 1}),
    ],
)
def test_a_setting_of_the_text_model_is_refused_by_name(name, settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        describe(with_text(WRAPPERS[name], **settings))


@pytest.mark.parametrize("text", [None, {"model_type": "llama"}])
def test_a_wrapper_needs_its_own_text_config(text):
    with pytest.raises(UserError, match="text_config"):
        describe(WRAPPERS["kimi_k25"] | {"text_config": text})
