"""The commands that `convert` prints give vLLM the weights of final/. CONTRIBUTING.md says how to install vLLM."""

import importlib.util
import json

import pytest
import torch
from safetensors.torch import save_file

from headrace.checkpoint.convert import vllm_support
from headrace.checkpoint.convert.vllm_support import VLLM_SUPPORT
from headrace.cli import main
from tests.adapters import ALL_TARGETS
from tests.checkpoint.test_lora import export
from tests.cli.test_convert_adapter import convert_adapter, taught_with_template
from tests.configs import recent
from tests.configs.wrappers import HEADLESS, with_text
from tests.data.tiny import PLAIN
from tests.oracle import TOWER, load_tensors
from tests.tiny import MODELS, assert_close, relative_error, save_named

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]
SERVED = [name for name, support in VLLM_SUPPORT.items() if support.has_model]
WITH_LORA = [name for name in SERVED if VLLM_SUPPORT[name].has_lora]
WITH_EMBEDDING_LORA = [name for name in WITH_LORA if VLLM_SUPPORT[name].embedding_lora]
_DEEPSEEK = {"topk_method": "noaux_tc"}
_DSA = _DEEPSEEK | {"index_head_dim": 128, "qk_rope_head_dim": 64}
_V4_HEADS = {"head_dim": 512, "index_head_dim": 128, "qk_rope_head_dim": 64}
_V4_RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
# What the published configs say and vLLM relies on, where the tiny ones differ.
AS_PUBLISHED = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DSA,
    "deepseek_v4": _DEEPSEEK | _V4_HEADS | {"compress_rates": _V4_RATES},
    "glm4_moe_lite": _DEEPSEEK | {"first_k_dense_replace": 1},
    "glm_moe_dsa": _DSA | {"index_topk_pattern": "FFS", "indexer_rope_interleave": True},
    "gpt_oss": {"rope_scaling": MODELS["gpt_oss"]["rope_scaling"] | {"beta_fast": 32.0, "beta_slow": 1.0}},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 14, "qk_norm": True, "route_norm": True},
    "idefics3": {"tie_word_embeddings": False},
    "kimi_k2": _DEEPSEEK,
    "kimi_k25": _DEEPSEEK,
    "mimo_v2_flash": recent.MIMO_AS_PUBLISHED,
    "minimax_m2": {"rotary_dim": 8, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_5": {"tie_word_embeddings": True},
    "qwen3_vl_moe": {"mlp_only_layers": []},
    **{name: {"indexer_compress_ratio": 4, "indexer_budget": 2048} for name in SERVED if name.startswith("qwen4")},
}
ARCHITECTURES = {"kimi_k2": "DeepseekV3ForCausalLM", "kimi_k25": "KimiK25ForConditionalGeneration"}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_TARGET_DEVICE", "cpu")
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        from tests.checkpoint import vllm_loader

        with vllm_loader.one_rank_without_kernels(tmp_path_factory.mktemp("vllm") / "rendezvous"):
            yield vllm_loader


@pytest.fixture
def base(name, tmp_path, monkeypatch):
    """An fp32 model of that family, in the names and layouts in which it is published."""
    settings = AS_PUBLISHED.get(name, {})
    if name in HEADLESS:
        config, like = HEADLESS[name]
        monkeypatch.setitem(HEADLESS, name, (config | settings, like))
    else:
        monkeypatch.setitem(MODELS, name, with_text(MODELS[name], **settings))
    saved = save_named(tmp_path / "saved", name)
    if name in ARCHITECTURES:
        config = json.loads((saved / "config.json").read_text())
        (saved / "config.json").write_text(json.dumps(config | {"architectures": [ARCHITECTURES[name]]}))
    if name == "kimi_k25":  # `save_pretrained` leaves one module of the tower under a name that vLLM does not know.
        tensors = {key.replace("model.mm_projector", "mm_projector"): x for key, x in load_tensors(saved).items()}
        save_file(tensors, saved / "model.safetensors")
    assert main(["convert", str(saved), str(tmp_path / "base")]) == 0
    return tmp_path / "base"


def unloaded(folder, served):
    """The folder's tensors that have a value which vLLM does not hold. Loaders skip some names without a word."""
    held = torch.cat([x.flatten().float() for x in served.values()])
    tensors = {key: x for key, x in load_tensors(folder).items() if not TOWER.search(key)}
    tensors |= {key: -x.exp() for key, x in tensors.items() if key.endswith(("mamba.A_log", "mixer.A_log"))}
    return [key for key, x in tensors.items() if not torch.isin(x, held).all()]


def assert_serves_final(vllm, name, command, base, root):
    assert command[:2] == ["vllm", "serve"]
    flags = VLLM_SUPPORT[name].flags
    expected = vllm.served_weights([root / "final", *flags])
    untrained = vllm.served_weights([base, *flags])
    assert unloaded(root / "final", expected) == []
    assert max(relative_error(untrained[key], expected[key]) for key in expected) > 0.05
    assert_close(vllm.served_weights(command[2:]), expected, 1e-6)


@pytest.mark.parametrize("name", WITH_LORA)
def test_the_base_and_the_adapter_s_slots_equal_final(vllm, name, base, tmp_path, capsys):
    options = {"lora_targets": ALL_TARGETS[:3]}
    if name not in WITH_EMBEDDING_LORA:
        options["train_tokens"] = "none"
    export(None, base, tmp_path, options)
    (command,), _ = convert_adapter(capsys, tmp_path)
    assert_serves_final(vllm, name, command, base, tmp_path)


@pytest.mark.parametrize("name", [name for name in WITH_EMBEDDING_LORA if name != "lfm2_moe"])
def test_an_adapter_on_the_head_is_served(vllm, name, base, tmp_path, capsys):
    export(None, base, tmp_path, {"lora_targets": ("head",), "train_tokens": "none"})
    (command,), _ = convert_adapter(capsys, tmp_path)
    assert_serves_final(vllm, name, command, base, tmp_path)


@pytest.mark.parametrize("name", ["lfm2_moe"])
def test_lfm2_s_head_is_served_from_the_adapter_and_not_from_final(vllm, name, base, tmp_path, capsys):
    """vLLM ties this family's head whatever the config says."""
    export(None, base, tmp_path, {"lora_targets": ("head",), "train_tokens": "none"})
    (command,), _ = convert_adapter(capsys, tmp_path)
    head = load_tensors(tmp_path / "final")["lm_head.weight"]
    assert relative_error(vllm.served_weights(command[2:])["lm_head.weight"][: len(head)], head) < 1e-6
    assert relative_error(vllm.served_weights([tmp_path / "final"])["lm_head.weight"][: len(head)], head) > 0.05


@pytest.mark.parametrize("name", [name for name in WITH_LORA if name not in WITH_EMBEDDING_LORA])
def test_where_vllm_refuses_token_rows_the_printed_merge_equals_final(vllm, name, base, tmp_path, capsys):
    export(None, base, tmp_path, {})
    (merge, command), _ = convert_adapter(capsys, tmp_path)
    assert main(merge[1:]) == 0
    assert_serves_final(vllm, name, command, base, tmp_path)
    flags = ["--enable-lora", "--enable-lora-embedding-modules", "--lora-modules", f"rows={tmp_path / 'served'}"]
    if name == "mistral3":  # It loads the adapter, but for the head's rows.
        heads = [vllm.served_weights([base, *VLLM_SUPPORT[name].flags, *x])["lm_head.weight"] for x in (flags, [])]
        assert torch.equal(*heads)
        return
    with pytest.raises(ValueError, match=r"expected target modules .* but received .*head"):
        vllm.served_weights([base, *flags])


@pytest.mark.parametrize("name", [name for name in SERVED if name not in WITH_LORA])
def test_where_vllm_takes_no_adapter_the_printed_merge_equals_final(vllm, name, base, tmp_path, capsys):
    export(None, base, tmp_path, {"train_tokens": "none"})
    (merge, command), _ = convert_adapter(capsys, tmp_path)
    assert main(merge[1:]) == 0
    assert_serves_final(vllm, name, command, base, tmp_path)
    with pytest.raises(ValueError, match="LoRA is not supported"):
        vllm.served_weights([base, "--enable-lora", "--lora-modules", f"served={tmp_path / 'served'}"])


@pytest.mark.parametrize("name", ["laguna", "mistral3"])
def test_vllm_s_own_class_fails_where_the_command_names_its_transformers_backend(vllm, name, base):
    with pytest.raises(ValueError, match=r"not initialized from checkpoint|No model architectures"):
        vllm.served_weights([base])


def test_vllm_reads_the_trained_template_tokenizer_and_stop_token_from_an_awkward_path(vllm, tmp_path, capsys):
    from vllm.renderers.chat_utils.chat_template import load_chat_template
    from vllm.tokenizers import get_tokenizer

    stop_token = taught_with_template(tmp_path)
    (tmp_path / "base/tokenizer.json").unlink()
    (command,), _ = convert_adapter(capsys, tmp_path, target="it's a=b, c")
    arguments, config = vllm.parse_serve(command[2:])
    assert [(x.name, x.path) for x in arguments.lora_modules] == [("it's a=b, c", str(tmp_path / "it's a=b, c"))]
    assert load_chat_template(arguments.chat_template) == PLAIN
    assert get_tokenizer(config.model_config.tokenizer).convert_tokens_to_ids("<end>") == stop_token
    assert stop_token in config.model_config.try_get_generation_config()["eos_token_id"]


def test_the_ranks_are_vllm_s(vllm):
    from vllm.config.lora import MaxLoRARanks

    assert MaxLoRARanks.__args__ == vllm_support.LORA_RANKS
