FAMILIES = {
    "lfm2_moe": {
        "model_type": "lfm2_moe",
        "vocab_size": 101,
        "hidden_size": 48,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "num_dense_layers": 1,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "intermediate_size": 20,
        "moe_intermediate_size": 12,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 64,
        "eos_token_id": 2,
        "initializer_range": 0.1,
    }
}
SWITCHES = {
    "lfm2_biases_no_attention": FAMILIES["lfm2_moe"]
    | {
        "num_hidden_layers": 2,
        "layer_types": ["conv", "conv"],
        "conv_bias": True,
        "conv_L_cache": 4,
        "use_expert_bias": False,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.5,
        "tie_word_embeddings": False,
    }
}
