"""The families with recurrent layers, and Gemma 4."""

_SHAPE = {
    "vocab_size": 101,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 20,
    "max_position_embeddings": 256,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_MIXERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_DELTA = (
    _SHAPE
    | _MIXERS
    | {
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 10,
        "linear_value_head_dim": 12,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    }
)
_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 28,
}
FAMILIES = {
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "qwen3_5_text": _DELTA | {"model_type": "qwen3_5_text"},
    "qwen3_next": _DELTA | _EXPERTS | {"model_type": "qwen3_next"},
    "gemma4_text": _SHAPE
    | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 5,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 12,
        "final_logit_softcapping": 3.0,
    },
    "nemotron_h": _SHAPE
    | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "ME*-",
        "head_dim": 16,
        "mamba_num_heads": 6,
        "mamba_head_dim": 12,
        "n_groups": 2,
        "ssm_state_size": 10,
        "chunk_size": 16,
        "n_routed_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 12,
        "moe_shared_expert_intermediate_size": 28,
        "routed_scaling_factor": 2.5,
    },
    "granitemoehybrid": _SHAPE
    | {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 8,
        "mamba_d_state": 10,
        "mamba_chunk_size": 16,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 28,
        "position_embedding_type": "nope",
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
}
SWITCHES = {
    "qwen3_next_dense_biases": FAMILIES["qwen3_next"]
    | {"mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True, "linear_conv_kernel_dim": 3},
    "gemma4_dense_own_values": FAMILIES["gemma4_text"]
    | {"enable_moe_block": False, "attention_k_eq_v": False, "final_logit_softcapping": None, "attention_bias": True},
    "nemotron_latent_biases": FAMILIES["nemotron_h"]
    | {"hybrid_override_pattern": "EM", "moe_latent_size": 20, "use_bias": True, "use_conv_bias": False},
    "granite_hybrid_dense_rope": FAMILIES["granitemoehybrid"]
    | {"num_local_experts": 0, "position_embedding_type": "rope", "time_step_limit": [0.5, 1.5]},
}
