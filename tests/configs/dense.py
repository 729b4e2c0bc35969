"""The families without experts whose layers are all alike."""

_SHAPE = {
    "vocab_size": 101,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 20,
    "max_position_embeddings": 64,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_SECOND_SLIDES = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "llama": _SHAPE | {"model_type": "llama", "tie_word_embeddings": True},
    "mistral": _SHAPE | {"model_type": "mistral", "sliding_window": 5, "head_dim": 10},
    "qwen2": _SHAPE | _SECOND_SLIDES | {"model_type": "qwen2"},
    "qwen3": _SHAPE | {"model_type": "qwen3", "head_dim": 16},
}
SWITCHES = {
    "llama_biases_untied": FAMILIES["llama"]
    | {"attention_bias": True, "tie_word_embeddings": False, "head_dim": 12, "pad_token_id": 7},
    "mistral_layer_types": FAMILIES["mistral"] | {"layer_types": ["full_attention", "sliding_attention"]},
    "qwen3_dense_biases_window": FAMILIES["qwen3"] | _SECOND_SLIDES | {"attention_bias": True},
}
