"""DeepSeek-V3 and V3.2, and GLM, which has its experts."""

_SHAPE = {
    "vocab_size": 101,
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "intermediate_size": 20,
    "moe_intermediate_size": 12,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7,
    "max_position_embeddings": 64,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "deepseek_v3": {
        **_SHAPE,
        "model_type": "deepseek_v3",
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "q_lora_rank": 22,
        "kv_lora_rank": 18,
        "qk_nope_head_dim": 10,
        "qk_rope_head_dim": 6,
        "v_head_dim": 14,
        "rope_theta": 500.0,
        "rope_scaling": _YARN | {"mscale": 0.6, "mscale_all_dim": 1.3},
    },
    "glm4_moe": {
        **_SHAPE,
        "model_type": "glm4_moe",
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "attention_bias": True,
        "use_qk_norm": True,
    },
}
_ONE_GROUP = {"num_hidden_layers": 2, "n_routed_experts": 5, "n_group": 1, "topk_group": 1, "n_shared_experts": 2}
SWITCHES = {
    # The large epsilon is not that of the latent's norm.
    "moonlight": FAMILIES["deepseek_v3"]
    | _ONE_GROUP
    | {"q_lora_rank": None, "rope_scaling": None, "rms_norm_eps": 0.01, "attention_bias": True},
    "deepseek_v3_biases_halves": FAMILIES["deepseek_v3"]
    | {"num_hidden_layers": 2, "attention_bias": True, "rope_interleave": False, "norm_topk_prob": False}
    | {"v_head_dim": 20, "rms_norm_eps": 0.01},
    "glm4_air_yarn": FAMILIES["glm4_moe"]
    | _ONE_GROUP
    | {"use_qk_norm": False, "attention_bias": False, "head_dim": 16, "partial_rotary_factor": 0.25}
    | {"first_k_dense_replace": 0, "rope_theta": 500.0, "rope_scaling": _YARN},
}
FAMILIES["glm4_moe_lite"] = {key: x for key, x in FAMILIES["deepseek_v3"].items() if key != "first_k_dense_replace"} | {
    "model_type": "glm4_moe_lite",
    "num_hidden_layers": 2,
}
SWITCHES["glm_lite_dense_last"] = FAMILIES["glm4_moe_lite"] | {
    "mlp_layer_types": ["sparse", "dense"],
    "q_lora_rank": None,
    "rope_interleave": False,
}
# With few indexer heads, scores of zero tie. In rows of 32, the first masks its keys and the second gathers them.
_INDEXER = {"index_n_heads": 23, "index_head_dim": 8}
FAMILIES["deepseek_v32"] = FAMILIES["deepseek_v3"] | _INDEXER | {"model_type": "deepseek_v32", "index_topk": 7}
FAMILIES["deepseek_v32"]["num_hidden_layers"] = 2
FAMILIES["glm_moe_dsa"] = FAMILIES["deepseek_v32"] | {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 3,
    "indexer_types": ["full", "full", "shared"],
    "index_topk": 4,
    "rope_scaling": None,
}
SWITCHES["deepseek_v32_gathered"] = FAMILIES["deepseek_v32"] | {"index_topk": 3, "attention_bias": True}
SWITCHES["glm_dsa_masked_pattern"] = FAMILIES["glm_moe_dsa"] | {
    "indexer_types": None,
    "index_topk_pattern": "FSF",
    "index_topk": 9,
    "index_head_dim": 6,
    "v_head_dim": 20,
}
