FAMILIES = {
    "gpt_oss": {
        "model_type": "gpt_oss",
        "vocab_size": 101,
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "sliding_window": 5,
        "intermediate_size": 20,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 64,
        "rope_theta": 500.0,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "truncate": False},
        "swiglu_limit": 7.0,
        "eos_token_id": 2,
        "initializer_range": 0.1,
    }
}
SWITCHES = {
    # Weights large enough to reach the activation's limit, and square matrices, whose shape hides a transpose.
    "gpt_oss_clamped_square": FAMILIES["gpt_oss"]
    | {
        "initializer_range": 0.4,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
        "attention_bias": False,
    }
}
