"""The families of tests/configs/recent.py: the settings that are refused, and the quirks of their published files."""

import json

import pytest
import torch

from headrace.errors import UserError
from headrace.model.families.registry import describe
from tests.adapters import needs_mlp_adapters
from tests.checkpoint import test_lora
from tests.checkpoint.published import write_folder
from tests.checkpoint.runs import options_for, same_tensors, train
from tests.checkpoint.test_convert import convert
from tests.configs.recent import FAMILIES, MIMO_AS_PUBLISHED
from tests.model.test_deepseek_v3 import build
from tests.model.test_parity import assert_step_matches
from tests.oracle import load_tensors
from tests.tiny import Run, assert_close, documents, save_model

_MISTRAL_ROPE = FAMILIES["mistral4"]["rope_parameters"]
REFUSED = {
    "ernie4_5_moe": {
        "use_bias": True,
        "moe_norm_min": 0.1,
        "use_moe": False,
        "moe_use_aux_free": False,
        "moe_gate_act": "sigmoid",
        "moe_layer_interval": 0,
    },
    "deepseek_v2": {
        "mlp_bias": True,
        "norm_topk_prob": True,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 2,
        "rope_interleave": False,
        "n_group": None,
        "num_experts_per_tok": None,
    },
    "afmoe": {"attention_bias": True, "score_func": "softmax", "route_norm": False, "n_group": 5, "sliding_window": 0},
    "mistral4": {
        "num_key_value_heads": 1,
        "topk_group": 4,
        "scoring_func": "sigmoid",
        "moe_layer_freq": 2,
        "mlp_bias": True,
    },
    "hy_v3": {
        "mlp_bias": True,
        "qk_norm": False,
        "route_norm": False,
        "moe_router_use_sigmoid": False,
        "moe_router_enable_expert_bias": False,
        "expert_hidden_dim": 16,
        "first_k_dense_replace": 2,
        "num_shared_experts": 0,
    },
    "laguna": {
        "attention_bias": True,
        "gating": False,
        "moe_router_logit_softcapping": 30.0,
        "moe_apply_router_weight_on_input": True,
        "norm_topk_prob": False,
        "mlp_only_layers": [1],
        "swa_attention_sink_enabled": True,
        "swa_rope_parameters": {"rope_type": "default", "rope_theta": 7.0},
        "rope_parameters": {"rope_type": "default", "rope_theta": 7.0},
    },
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [1, 1],
        "moe_layer_freq": [1, 1],
        "layernorm_epsilon": 1e-6,
        "rope_theta": 7.0,
        "swa_rope_theta": 7.0,
        "partial_rotary_factor": 0.5,
        "swa_num_key_value_heads": 2,
        "swa_head_dim": 16,
        "add_swa_attention_sink_bias": False,
        "add_full_attention_sink_bias": True,
        "n_shared_experts": 1,
        "scoring_func": "softmax",
    },
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_setting_that_is_not_honoured_is_refused_by_name(name):
    for setting, value in REFUSED[name].items():
        with pytest.raises(UserError, match=setting):
            build(name, **{setting: value})


@pytest.mark.parametrize(("setting", "value"), [("llama_4_scaling_beta", None), ("partial_rotary_factor", 0.5)])
def test_mistral_s_rope_settings_are_refused_by_name(setting, value):
    with pytest.raises(UserError, match=setting):
        build("mistral4", rope_parameters=_MISTRAL_ROPE | {setting: value})


def test_deepseek_v2_s_greedy_routing_is_refused_beside_a_limit_on_groups():
    with pytest.raises(UserError, match="`topk_group` is 2, but transformers ignores it"):
        build("deepseek_v2", topk_method="greedy")


def test_mistral_small_3_is_refused_for_its_text_model():
    with pytest.raises(UserError, match="supported only around mistral4"):
        describe({"model_type": "mistral3", "text_config": {"model_type": "mistral"}})


def test_mimo_s_window_has_the_query_s_own_key_beside_the_published_size():
    spec = describe(FAMILIES["mimo_v2_flash"] | MIMO_AS_PUBLISHED | {"sliding_window": 8, "sliding_window_size": 8})[1]
    assert [block[0].window for block in spec.blocks] == [None, 9]


def test_laguna_s_outer_rotary_factor_leaves_the_sliding_layers_their_own(tmp_path):
    config = FAMILIES["laguna"] | {"partial_rotary_factor": 0.5, "mlp_only_layers": [0], "norm_topk_prob": True}
    save_model(tmp_path, config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_step_matches(tmp_path)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("ernie4_5_moe", ["model.mtp_block.0.self_attn.q_proj.weight", "model.mtp_emb_norm.0.weight"]),
        ("hy_v3", ["model.layers.2.eh_proj.weight", "model.layers.2.final_layernorm.weight"]),
        ("mimo_v2_flash", ["model.mtp.layers.0.eh_proj.weight"]),
    ],
)
def test_mtp_tensors_reach_the_export(tmp_path, folders, name, extra):
    tensors = load_tensors(folders(name)) | {key: torch.randn(3, 5) for key in extra}
    source = write_folder(tmp_path / "source", tensors, FAMILIES[name] | {"num_nextn_predict_layers": 1})
    train(options_for(source, tmp_path, max_steps=1, learning_rate=0))
    assert same_tensors(tmp_path / "run/final", source)


@needs_mlp_adapters
def test_peft_and_headrace_both_read_the_adapter_of_laguna_s_shared_expert(tmp_path, folders):
    adapters = test_lora.export(None, folders("laguna"), tmp_path, {"lora_targets": ("mlp",)})
    test_lora.assert_same_logits(folders("laguna"), tmp_path, adapters)
    assert convert(folders("laguna"), tmp_path / "merged", "--adapter", tmp_path / "adapter") == 0
    assert_close(load_tensors(tmp_path / "merged"), load_tensors(tmp_path / "final"), 1e-6)


def test_ernie_s_bias_moves_in_its_published_shape(folders):
    name = "model.layers.1.mlp.moe_statics.e_score_correction_bias"
    run = Run(folders("ernie4_5_moe"), router_bias_rate=0.25)
    before = run.weights()[name]
    run.step(documents([20, 11, 9]))
    counts = torch.tensor(run.assignments()[1])
    assert torch.equal(run.weights()[name], before + 0.25 * (counts.mean() - counts).sign()[None].float())
