"""--adapter: ours, our checkpoints and PEFT's are scored, trained on from, merged, and rewritten for servers."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import headrace
from headrace.cli import main
from headrace.errors import UserError
from tests.adapters import ALL_TARGETS, RANK, ROW_TOKENS, PeftOracle, whole
from tests.checkpoint.runs import history, same_tensors, train
from tests.checkpoint.test_lora import TOKENS, export, lora_options
from tests.configs.wrappers import WRAPPERS
from tests.generated import assert_generates
from tests.oracle import Oracle, load_tensors
from tests.ranks import on_ranks
from tests.tiny import (
    MODELS,
    UNLIKE_FAMILIES_THEN_THE_REST,
    Run,
    assert_close,
    batch_of,
    command,
    documents,
    flatten,
    read_metrics,
    relative_error,
    save_model,
    write_jsonl,
)

EXAMPLES = documents([20, 11, 30])
EXPERTS = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
FILE = "adapter_model.safetensors"
FROM_PEFT = {
    "q and v": ("qwen3_moe", {"target_modules": ["q_proj", "v_proj"]}),
    "one layer": ("qwen3_moe", {"target_modules": ["k_proj", "o_proj"], "layers_to_transform": [1]}),
    "rslora": ("olmoe", {"target_modules": ["o_proj"], "target_parameters": EXPERTS, "use_rslora": True}),
    "names of transformers 4": ("qwen2_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "gate and up": ("mixtral", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
    "down": ("gpt_oss", {"target_modules": ["v_proj"], "target_parameters": EXPERTS[:1]}),
    "patterns": (
        "llama",
        {"target_modules": r".*\.0\..*(o|up)_proj", "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"o_proj": 11}},
    ),
    "all-linear": ("qwen2_moe", {"target_modules": "all-linear"}),
    "all-linear with a linear router": ("gemma4_text", {"target_modules": "all-linear", "rank_pattern": {"proj": 2}}),
    "tied head": ("granitemoe", {"target_modules": ["lm_head", "q_proj"]}),
    "tied head and rows": ("granitemoe", {"target_modules": ["lm_head"], "trainable_token_indices": [7]}),
    "tied rows": ("granitemoe", {"target_modules": ["q_proj"], "trainable_token_indices": [7, 3]}),
    "embedding rows": ("qwen3_moe", {"target_modules": ["q_proj"], "trainable_token_indices": [7, 3]}),
}


def save_random_adapter(base, folder, **settings):
    """PEFT changes `base` in place."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(base, LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings))
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in filter(lambda x: x.requires_grad, model.parameters()):
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)


def from_peft(source, folder, **settings):
    save_random_adapter((oracle := Oracle(source)).model, folder, **settings)
    return oracle


def score(source, adapter, root):
    data = str(write_jsonl(root / "data.jsonl", EXAMPLES))
    return headrace.evaluate(
        headrace.Options(model=str(source), adapter=str(adapter), data=data, device="cpu", dtype="float32")
    ).loss


def convert(*words):
    return main(["convert", *map(str, words)])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("case", FROM_PEFT)
def test_an_adapter_from_peft_is_scored_merged_and_trained_on_from(tmp_path, folders, case):
    source, adapter, run = folders(FROM_PEFT[case][0]), tmp_path / "peft", tmp_path / "run"
    oracle = from_peft(source, adapter, **FROM_PEFT[case][1])
    loss, logits = oracle.losses(batch_of(EXAMPLES, 32, 2))[0].item(), oracle.logits(TOKENS)
    assert relative_error(Oracle(source).logits(TOKENS), logits) > 1e-2
    assert score(source, adapter, tmp_path) == pytest.approx(loss, rel=1e-5)

    assert convert(source, tmp_path / "merged", "--adapter", adapter) == 0
    assert relative_error(Oracle(tmp_path / "merged").logits(TOKENS), logits) < 1e-5
    assert_generates(source, adapter, TOKENS, logits)

    options = lora_options(source, tmp_path, lora_rank=None, lora_alpha=None, max_steps=1, save_steps=None)
    train(options | {"adapter": str(adapter), "train_tokens": ("3", "51")})
    assert read_metrics(run)[0]["loss"] == pytest.approx(loss, rel=1e-5)
    trained = PeftOracle(source).load(run / "adapter").logits(TOKENS)
    assert relative_error(trained, logits) > 1e-3
    assert relative_error(Oracle(run / "final").logits(TOKENS), trained) < 1e-5
    before, after = ({x for x in load_file(folder / FILE) if ".lora_" in x} for folder in (adapter, run / "adapter"))
    assert before == after


def test_an_adapter_on_part_of_a_stack_has_the_gradients_of_peft(tmp_path, folders, device):
    oracle = from_peft(folders("qwen3_moe"), tmp_path, target_modules=["q_proj", "v_proj"])
    run = Run(folders("qwen3_moe"), adapter=str(tmp_path), device=device)
    run.step(EXAMPLES)
    oracle.backward(run.batch(EXAMPLES))
    expected = {
        f"layers.{n}.qkv_{letter.lower()}": torch.cat(
            [getattr(x, f"lora_{letter}").default.weight.grad for x in (layer.self_attn.q_proj, layer.self_attn.v_proj)]
        )
        for n, layer in enumerate(oracle.body.layers)
        for letter in "AB"
    }
    assert_close(whole(run, "gradient"), expected)


@pytest.mark.parametrize("name", [*UNLIKE_FAMILIES_THEN_THE_REST, *WRAPPERS])
def test_our_adapter_is_read_back_and_merges_to_the_runs_own_model(tmp_path, folders, name):
    adapters = export(None, folders(name), tmp_path, {})
    again = Run(folders(name), adapter=str(tmp_path / "adapter"))
    assert torch.equal(flatten(whole(again)), flatten(adapters))
    assert convert(folders(name), tmp_path / "merged", "--adapter", tmp_path / "adapter") == 0
    logits = Oracle(tmp_path / "final").logits(TOKENS)
    assert relative_error(Oracle(tmp_path / "merged").logits(TOKENS), logits) < 1e-6
    assert_generates(folders(name), tmp_path / "adapter", TOKENS, logits)


def test_an_adapter_from_the_text_only_class_goes_on_the_wrapper(tmp_path, folders):
    text = AutoModelForCausalLM.from_pretrained(folders("qwen3_5_moe"))
    targets = {"target_modules": ["q_proj", "in_proj_z"], "target_parameters": EXPERTS, "trainable_token_indices": [7]}
    save_random_adapter(text, tmp_path, **targets)
    assert_generates(folders("qwen3_5_moe"), tmp_path, TOKENS, text(TOKENS[None]).logits[0])


def test_a_quantised_base_is_merged_as_training_merges_it(tmp_path):
    plain = save_model(tmp_path / "plain", MODELS["qwen3_moe"] | {"hidden_size": 128, "moe_intermediate_size": 128})
    source = tmp_path / "source"
    assert convert(plain, source, "--quantize", "fp8") == 0
    export(None, source, tmp_path, {})
    assert convert(source, tmp_path / "merged", "--adapter", tmp_path / "adapter") == 0
    assert_close(load_tensors(tmp_path / "merged"), load_tensors(tmp_path / "final"), 1e-3)
    assert convert(source, tmp_path / "wide", "--adapter", tmp_path / "adapter", "--dtype", "float32") == 0
    assert_generates(source, tmp_path / "adapter", TOKENS, Oracle(tmp_path / "wide").logits(TOKENS))


def _loaded_on(world, source, adapter):
    return whole(Run(source, world=world, adapter=str(adapter), micro_batch_size=1, gtp=2, ep=2))


def test_each_rank_takes_its_share(tmp_path, folders):
    adapters = export(None, folders("qwen2_moe"), tmp_path, {"lora_targets": ALL_TARGETS})
    loaded = on_ranks(2, _loaded_on, folders("qwen2_moe"), tmp_path / "adapter")[0]
    assert torch.equal(flatten(loaded), flatten(adapters))


def test_a_run_from_a_checkpoint_resumes_only_with_that_adapter(tmp_path, folders, capsys):
    source, first, run = folders("olmoe"), tmp_path / "first", tmp_path / "run"
    train(lora_options(source, tmp_path, output_dir=str(first), train_tokens=ROW_TOKENS))
    options = lora_options(source, tmp_path, lora_rank=None, lora_alpha=None, adapter=str(first / "checkpoint-2"))
    train(options | {"output_dir": str(tmp_path / "unbroken")})
    train(options | {"max_steps": 2})
    for adapter, message in ((None, "needs it again"), (str(first / "adapter"), "which was another")):
        with pytest.raises(UserError, match=message):
            train(options | {"resume": True, "adapter": adapter})
    train(options | {"resume": True})
    assert history(run) == history(tmp_path / "unbroken")
    assert same_tensors(run / "adapter", tmp_path / "unbroken/adapter")

    losses = []
    for flags in ({}, {"adapter": run / "adapter"}, {"model": run / "final"}):
        assert command("eval", run / "run.yaml", **flags) == 0
        losses.append(json.loads(capsys.readouterr().out.splitlines()[-1])["loss"])
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-5)
    with pytest.raises(UserError, match="is for another model: it was trained on other weights"):
        score(first / "final", first / "adapter", tmp_path)
    with pytest.raises(UserError, match="has --lora-rank 3, and keeps it"):
        train(options | {"output_dir": str(tmp_path / "other"), "lora_rank": 4})


@pytest.fixture(scope="module")
def plain(tmp_path_factory, folders):
    from_peft(folders("qwen3_moe"), folder := tmp_path_factory.mktemp("plain"), target_modules=["q_proj", "k_proj"])
    return folder


def edited(folder, target, settings=None, tensors=None):
    shutil.copytree(folder, target)
    config = json.loads((target / "adapter_config.json").read_text())
    (target / "adapter_config.json").write_text(json.dumps(config | (settings or {})))
    save_file(load_file(folder / FILE) | (tensors or {}), target / FILE)
    return target


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [5]},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"a_setting_of_next_year": 1},
        {"alpha_pattern": {"q_proj": 1}},
        {"rank_pattern": {"(": 1}},
        {"r": "4"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tmp_path, folders, plain, settings):
    with pytest.raises(UserError, match=f"`{next(iter(settings))}`"):
        Run(folders("qwen3_moe"), adapter=str(edited(plain, tmp_path / "adapter", settings)))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.norm.lora_A.weight", torch.ones(4, 48), r"adapts model\.norm, which"),
        ("model.embed_tokens.lora_embedding_A", torch.ones(4, 101), r"adapts model\.embed_tokens, which"),
        ("lm_head.weight", torch.ones(101, 48), r"brings its own .*lm_head\.weight"),
        ("model.layers.1.self_attn.q_proj.lora_A.weight", torch.full((4, 48), torch.nan), "is not finite"),
    ],
    ids=["norm", "embedding", "table", "nan"],
)
def test_a_tensor_that_is_not_honoured_is_refused_by_name(tmp_path, folders, plain, name, tensor, message):
    adapter = edited(plain, tmp_path / "adapter", tensors={f"base_model.model.{name}": tensor})
    with pytest.raises(UserError, match=message):
        score(folders("qwen3_moe"), adapter, tmp_path)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"hidden_size": 32}, r"q_proj\.lora_A\.weight is \[4, 48\], where this model needs \[4, 32\]"),
        ({"num_hidden_layers": 1}, r"layers\.1\..* has no place"),
        ({"num_hidden_layers": 3}, r"no tensors for model\.layers\.2\.self_attn\.q_proj"),
    ],
    ids=["narrower", "shallower", "deeper"],
)
def test_an_adapter_for_another_model_gets_one_message(tmp_path, plain, change, why, capsys):
    other = save_model(tmp_path / "other", MODELS["qwen3_moe"] | change)
    data = write_jsonl(tmp_path / "data.jsonl", EXAMPLES)
    capsys.readouterr()
    assert command("train", model=other, adapter=plain, data=data, output_dir=tmp_path / "run") == 2
    assert command("generate", model=other, adapter=plain, prompt="a") == 2
    assert convert(other, tmp_path / "merged", "--adapter", plain) == 2
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 3
    assert all(re.match(f"error: The adapter .* is for another model: .*{why}", line) for line in lines)


def as_a_server_merges(source, served):
    """The source's tensors, each plus alpha / r * B @ A of the module that has its name."""
    config, tensors = json.loads((served / "adapter_config.json").read_text()), dict(load_tensors(source))
    adapter = {name.removeprefix("base_model.model."): x for name, x in load_file(served / FILE).items()}
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())
    for name, a in adapter.items():
        module, _, kind = name.rpartition(".lora_")
        assert kind in ("A.weight", "B.weight", "embedding_A", "embedding_B")
        if "A" not in kind:
            continue
        assert len(a) == config["r"]
        gain = adapter[f"{module}.lora_{kind.replace('A', 'B')}"] @ a * config["lora_alpha"] / config["r"]
        if f"{module}.weight" not in tensors:  # Granite's experts are stacked.
            block, expert, projection = re.fullmatch(r"(.*)\.experts\.(\d+)\.(gate|up|down)_proj", module).groups()
            stack = tensors[f"{block}.{'output' if projection == 'down' else 'input'}_linear.weight"][int(expert)]
            (stack[len(gain) :] if projection == "up" else stack[: len(gain)]).add_(gain)
        else:
            tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + (gain.T if "embedding" in kind else gain)
    return tensors, config


@pytest.mark.parametrize(
    ("name", "head"),
    [("qwen2_moe", False), ("mixtral", True), ("moonlight", False), ("granitemoe", False), ("granitemoe", True)],
)
def test_the_served_layout_has_a_tensor_for_each_expert_and_gives_the_merged_model(tmp_path, folders, name, head):
    export(None, folders(name), tmp_path, {"lora_targets": ALL_TARGETS} if head else {})
    assert convert(tmp_path / "adapter", tmp_path / "served") == 0
    tensors, config = as_a_server_merges(folders(name), tmp_path / "served")
    expected = dict(load_tensors(tmp_path / "final"))
    expected.setdefault("lm_head.weight", expected["model.embed_tokens.weight"])
    assert_close(tensors, expected, 1e-6)
    assert config["r"] == len(ROW_TOKENS) + RANK * head
    assert {"q_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"} <= set(config["target_modules"])
    assert not config.keys() & {"target_parameters", "trainable_token_indices", "rank_pattern", "alpha_pattern"}


@pytest.mark.parametrize(
    ("name", "layout"), [("qwen2_moe", "per-expert"), ("gpt_oss", "per-expert"), ("gpt_oss", "fused")]
)
def test_the_served_layouts_are_read_back(tmp_path, folders, name, layout):
    export(None, folders(name), tmp_path, {"train_tokens": "none", "lora_targets": ("attention", "experts")})
    assert convert(tmp_path / "adapter", tmp_path / "served", "--layout", layout) == 0
    assert convert(folders(name), tmp_path / "merged", "--adapter", tmp_path / "served") == 0
    assert_close(load_tensors(tmp_path / "merged"), load_tensors(tmp_path / "final"), 1e-6)
    assert same_tensors(tmp_path / "served", tmp_path / "adapter") == (layout == "fused")


def test_a_server_gets_all_of_a_stack_at_one_rank_and_scale(tmp_path, folders):
    source, settings = folders("olmoe"), {"rank_pattern": {"o_proj": 6}, "use_rslora": True}
    from_peft(source, tmp_path / "peft", target_modules=["q_proj", "o_proj"], target_parameters=EXPERTS[:1], **settings)
    assert convert(tmp_path / "peft", tmp_path / "served") == 0
    assert convert(source, tmp_path / "merged", "--adapter", tmp_path / "peft") == 0
    tensors, config = as_a_server_merges(source, tmp_path / "served")
    assert_close(tensors, load_tensors(tmp_path / "merged"), 1e-6)
    assert config["target_modules"] == [f"{x}_proj" for x in ("down", "gate", "k", "o", "q", "up", "v")]
