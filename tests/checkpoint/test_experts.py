"""Expert layouts and `save_model`. The layouts are built here from their definitions, and judged by logits."""

import gc
import io
import json
import re
import weakref

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from headrace import UserError, save_model
from tests.checkpoint.published import as_published
from tests.oracle import Oracle, load_tensors
from tests.tiny import FAMILIES, MODELS, VOCAB, exported_config, relative_error

LAYOUTS = ["per-expert", "fused", "automodel", "transformer-engine"]
TOKENS = torch.arange(3, 40) * 7 % VOCAB
STACK = re.compile(r"(model\.layers\.\d+)\.\w+\.experts\.(gate_up|down)_proj")


def in_layout(fused, layout):
    """`fused` is a state dict of transformers: gate_up_proj [E, 2I, H] with the gate first, and down_proj [E, H, I]."""
    tensors = {}
    for name, x in fused.items():
        if layout == "fused" or not (match := STACK.fullmatch(name)):
            tensors[name] = x
            continue
        module, first = f"{match[1]}.mlp.experts", match[2] == "gate_up"
        if layout == "automodel":
            tensors[f"{module}.{'gate_and_up_projs' if first else 'down_projs'}"] = x.transpose(1, 2).contiguous()
        for e, matrix in enumerate(x):
            if layout == "transformer-engine":
                tensors[f"{module}.linear_fc{2 - first}.weight{e}"] = matrix.clone()
            elif layout == "per-expert":
                parts = zip(("gate", "up"), matrix.chunk(2), strict=True) if first else [("down", matrix)]
                tensors |= {f"{module}.{e}.{part}_proj.weight": values.clone() for part, values in parts}
    return tensors


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name, x in expected.items() if x.dtype != actual[name].dtype] == []
    assert [name for name, x in expected.items() if not torch.equal(actual[name].cpu(), x.cpu())] == []


def assert_same_logits(actual, expected):
    """Not bit for bit: transformers maps the files, and a matmul's rounding depends on its operands' alignment."""
    assert relative_error(actual.logits(TOKENS), expected.logits(TOKENS)) < 1e-5


@pytest.fixture(scope="module")
def qwen(folders):
    return Oracle(folders("qwen3_moe")).model.state_dict()


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *(("qwen3_moe", layout) for layout in LAYOUTS),
        *((name, layout) for name in ("mixtral", "granitemoe") for layout in LAYOUTS[1:]),
        ("qwen2_empty_shared_expert", "automodel"),
        ("qwen3_dense_layers", "transformer-engine"),
        ("olmoe_clip_biases", "fused"),
        ("deepseek_v3", "automodel"),
        ("glm4_moe", "transformer-engine"),
        ("gpt_oss_clamped_square", "fused"),
        *(("deepseek_v4", layout) for layout in LAYOUTS[1:3]),
    ],
)
def test_any_layout_is_saved_as_published_and_gives_the_same_logits(tmp_path, folders, device, name, layout):
    oracle = Oracle(folders(name))
    state = in_layout(oracle.model.to(device).state_dict(), layout)
    if layout == "transformer-engine":
        state |= {"model.layers.1.mlp.experts.linear_fc1._extra_state": io.BytesIO(), "lm_head._extra_state": None}
    save_model(state, folders(name), tmp_path / "saved")
    assert_same(load_tensors(tmp_path / "saved"), as_published(load_tensors(folders(name)), MODELS[name]))
    oracle.model.cpu()
    assert_same_logits(Oracle(tmp_path / "saved"), oracle)


@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.parametrize("target", LAYOUTS)
def test_each_layout_is_written_from_each(tmp_path, qwen, device, source, target):
    state = {name: x.to(device) for name, x in in_layout(qwen, source).items()}
    save_model(state, FAMILIES["qwen3_moe"], tmp_path, layout=target, dtype=torch.bfloat16)
    assert_same(load_tensors(tmp_path), {name: x.bfloat16() for name, x in in_layout(qwen, target).items()})


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "deepseek_v4"])
def test_transformers_loads_the_fused_layout(tmp_path, folders, name):
    oracle = Oracle(folders(name))
    save_model(load_tensors(folders(name)), oracle.model.config, tmp_path, layout="fused")
    assert load_tensors(tmp_path).keys() <= oracle.model.state_dict().keys()
    assert_same_logits(Oracle(tmp_path), oracle)


def test_the_config_keeps_its_spellings_and_brings_its_neighbours(tmp_path, qwen):
    config = MODELS["rope_yarn"] | {"torch_dtype": "float32", "attention_dropout": 0.1}
    files = {"config.json": json.dumps(config), "tokenizer.json": "{ }", "generation_config.json": '{"top_k":3}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    save_model(qwen, tmp_path / "config.json", saved := tmp_path / "saved", dtype="float16")
    assert exported_config(saved) == config | {"torch_dtype": "float16"}
    assert [(saved / name).read_text() for name in list(files)[1:]] == list(files.values())[1:]
    assert AutoConfig.from_pretrained(saved).dtype == torch.float16
    assert_same(load_tensors(saved), {name: x.half() for name, x in in_layout(qwen, "per-expert").items()})


EXPERTS = "model.layers.0.mlp.experts."


@pytest.mark.parametrize(
    ("layout", "name", "value", "words"),
    [
        ("automodel", EXPERTS + "gate_and_up_projs", None, "missing"),
        ("transformer-engine", EXPERTS + "linear_fc1.weight0", None, "missing"),
        ("per-expert", EXPERTS + "4.up_proj.weight", None, "missing"),
        ("fused", "lm_head.weight", None, "missing"),
        ("transformer-engine", EXPERTS + "linear_fc2.weight5", torch.zeros(48, 12), "no place"),
        ("fused", EXPERTS + "down_projs", torch.zeros(5, 12, 48), "no place"),
        ("fused", "value_head.weight", torch.zeros(1, 48), "no place"),
        ("automodel", EXPERTS + "down_projs", torch.zeros(5, 48, 12), "[5, 48, 12] instead of [5, 12, 48]"),
        ("fused", "model.norm.weight", torch.zeros(48, device="meta"), "meta device"),
        ("fused", "model.norm.weight", torch.zeros(48, dtype=torch.int8), "int8"),
        ("fused", "model.norm.weight", [0.0] * 48, "list"),
        ("per-expert", EXPERTS + "3.up_proj.weight", torch.zeros(12, 48).half(), "Choose a dtype"),
    ],
)
def test_a_wrong_tensor_is_named_and_nothing_is_written(tmp_path, qwen, layout, name, value, words):
    state = {key: x for key, x in (in_layout(qwen, layout) | {name: value}).items() if x is not None}
    with pytest.raises(UserError, match=f"{re.escape(name)} .*{re.escape(words)}"):
        save_model(state, FAMILIES["qwen3_moe"], tmp_path / "saved")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({"tie_word_embeddings": True}, {}, "lm_head.weight.*values differ"),
        ({"dtype": torch.float32}, {}, "JSON"),
        ({}, {"layout": "stacked"}, "stacked.*per-expert, fused"),
        ({}, {"dtype": torch.int8}, "int8"),
        ({}, {"dtype": "float16"}, "model.norm.weight.*too large for float16"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, qwen, change, options, words):
    state = qwen | {"model.norm.weight": torch.full((48,), -7e4)}
    with pytest.raises(UserError, match=words):
        save_model(state, FAMILIES["qwen3_moe"] | change, tmp_path / "saved", **options)
    assert list(tmp_path.iterdir()) == []


def test_saving_runs_no_full_collection_and_keeps_no_tensor_alive(tmp_path, qwen):
    state = {name: x.clone() for name, x in in_layout(qwen, "automodel").items()}
    alive, generations = [weakref.ref(x) for x in state.values()], []
    gc.disable()
    gc.callbacks.append(lambda _, info: generations.append(info["generation"]))
    try:
        save_model(state, FAMILIES["qwen3_moe"], tmp_path)
        del state
        assert not any(reference() is not None for reference in alive)
    finally:
        gc.callbacks.pop()
        gc.enable()
    assert generations == []


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [("automodel", "per-expert"), ("per-expert", "automodel")])
def test_transposing_576_mib_of_experts_takes_little_gpu_memory(tmp_path, source, target):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 32}
    config = AutoConfig.for_model(**FAMILIES["qwen3_moe"] | sizes)
    with torch.device("cuda"):
        fused = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).state_dict()
    assert sum(x.nbytes for name, x in fused.items() if ".experts." in name) == 576 << 20
    state = in_layout(fused, source)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gc.disable()
    try:
        save_model(state, config, tmp_path, layout=target)
        extra, left = torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
    finally:
        gc.enable()
    print(f"{source} to {target}: {extra / 2**20:.0f} MiB of extra GPU memory")
    assert extra <= 256 << 20
    assert left == 0
    assert_same(load_tensors(tmp_path), in_layout(fused, target))
