"""Families that recombine the parts of others: ERNIE 4.5, DeepSeek-V2, AFMoE, Mistral 4, Hy3, Laguna and MiMo."""

from tests.configs import deepseek_v3

_SHAPE = {
    "vocab_size": 101,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "intermediate_size": 20,
    "moe_intermediate_size": 14,
    "max_position_embeddings": 64,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2}
_WINDOW = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 5}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
_LATENT = deepseek_v3.FAMILIES["deepseek_v3"] | {"num_hidden_layers": 2}
_MISTRAL_ROPE = _YARN | {"original_max_position_embeddings": 6, "mscale": 1.0, "mscale_all_dim": 1.0}
FAMILIES = {
    "ernie4_5_moe": _SHAPE | {"model_type": "ernie4_5_moe", "moe_num_experts": 5, "moe_k": 2, "rope_theta": 500.0},
    "deepseek_v2": _LATENT | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"},
    "afmoe": {**_SHAPE, **_EXPERTS, **_WINDOW, "model_type": "afmoe", "route_scale": 1.7, "mup_enabled": True},
    "mistral4": {
        **{key: value for key, value in _LATENT.items() if not key.startswith("rope_")},
        "model_type": "mistral4",
        "rope_parameters": _MISTRAL_ROPE | {"llama_4_scaling_beta": 0.4},
    },
    "hy_v3": {**_SHAPE, **_EXPERTS, "model_type": "hy_v3", "num_shared_experts": 2, "rope_theta": 500.0},
    "laguna": {
        **_SHAPE,
        **_EXPERTS,
        **_WINDOW,
        "model_type": "laguna",
        "num_attention_heads_per_layer": [6, 4],
        "shared_expert_intermediate_size": 10,
        "moe_routed_scaling_factor": 2.5,
        "rope_parameters": {
            "full_attention": _YARN | {"partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 90.0, "partial_rotary_factor": 1.0},
        },
    },
    "mimo_v2_flash": {
        **_SHAPE,
        **_WINDOW,
        "model_type": "mimo_v2_flash",
        "num_attention_heads": 8,
        "v_head_dim": 10,
        "n_routed_experts": 5,
        "num_experts_per_tok": 2,
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.334},
            "sliding_attention": {"rope_type": "default", "rope_theta": 90.0, "partial_rotary_factor": 0.334},
        },
    },
}
# A dense layer and one with experts, at transformers' default widths.
_TWO_LAYERS = {"num_hidden_layers": 2, "vocab_size": 8192, "layer_types": _WINDOW["layer_types"]}
REAL_WIDTHS = {
    "afmoe": _TWO_LAYERS | {"model_type": "afmoe", "num_experts": 16},
    "laguna": _TWO_LAYERS | {"model_type": "laguna", "num_experts": 16, "num_attention_heads_per_layer": [48, 64]},
    "mimo": _TWO_LAYERS | {"model_type": "mimo_v2_flash", "n_routed_experts": 8},
}
# The spellings of the published config, which transformers ignores, but for the window's.
MIMO_AS_PUBLISHED = {
    "hybrid_layer_pattern": [0, 1],
    "moe_layer_freq": [0, 1],
    "layernorm_epsilon": 1e-5,
    "rope_theta": 500.0,
    "swa_rope_theta": 90.0,
    "partial_rotary_factor": 0.334,
    "swa_num_attention_heads": 8,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 12,
    "swa_v_head_dim": 10,
    "sliding_window_size": 4,
    "add_swa_attention_sink_bias": True,
    "add_full_attention_sink_bias": False,
    "n_shared_experts": None,
}
SWITCHES = {
    "ernie_interval_unshared": FAMILIES["ernie4_5_moe"]
    | {"num_hidden_layers": 4, "moe_layer_interval": 2, "moe_layer_end_index": 2, "moe_num_shared_experts": 0},
    "deepseek_v2_lite": FAMILIES["deepseek_v2"] | {"topk_method": "greedy", "topk_group": 3, "q_lora_rank": None},
    "hy_v3_biases_dense_last": FAMILIES["hy_v3"] | {"attention_bias": True, "mlp_layer_types": ["sparse", "dense"]},
    "laguna_gate_per_element": FAMILIES["laguna"] | {"gating": "per-element"},
    "mimo_biases_groups": FAMILIES["mimo_v2_flash"]
    | MIMO_AS_PUBLISHED
    | {"attention_bias": True, "attention_value_scale": None, "n_routed_experts": 6, "n_group": 3, "topk_group": 2},
}
