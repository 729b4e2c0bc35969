"""Checkpoints with a vision tower, and those of their text types that transformers has no language model for."""

from tests.configs import deepseek_v3, dense, hybrids, qwen4, recent

_TOWER = {"hidden_size": 16, "intermediate_size": 12, "patch_size": 2}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 4}
_LAYERED_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VL_TEXT = {
    "model_type": "qwen3_vl_moe_text",
    "vocab_size": 101,
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "mlp_only_layers": [0],
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 20,
    "moe_intermediate_size": 10,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]},
    "max_position_embeddings": 64,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_KIMI_TEXT = deepseek_v3.FAMILIES["deepseek_v3"] | {"model_type": "kimi_k2", "num_hidden_layers": 2}


def with_text(config, **settings):
    """With these settings of its text model, whether that is wrapped or not."""
    return config | ({"text_config": config["text_config"] | settings} if "text_config" in config else settings)


def _wrap(model_type, text, tower, tied):
    config = {"model_type": model_type, "text_config": text, "vision_config": tower, "tie_word_embeddings": tied}
    return {model_type: config}


WRAPPERS = {
    **_wrap("qwen3_5_moe", hybrids.FAMILIES["qwen3_5_moe_text"], _QWEN_TOWER, tied=False),
    **_wrap("qwen3_5", hybrids.FAMILIES["qwen3_5_text"], _QWEN_TOWER, tied=True),  # Its text config is not.
    **_wrap("qwen3_vl_moe", _QWEN_VL_TEXT, _QWEN_TOWER | {"deepstack_visual_indexes": [0]}, tied=False),  # This one is.
    **_wrap(
        "gemma4",
        hybrids.FAMILIES["gemma4_text"],
        _LAYERED_TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
        | {"use_clipped_linears": True, "standardize": True},  # They bring buffers, some of them without an axis.
        tied=True,
    ),
    **_wrap("idefics3", dense.FAMILIES["llama"], _LAYERED_TOWER | {"image_size": 8}, tied=False),
    **_wrap("kimi_k25", _KIMI_TEXT, _LAYERED_TOWER | {"pos_emb_height": 2, "pos_emb_width": 2}, tied=False),
    **_wrap("mistral3", recent.FAMILIES["mistral4"], _LAYERED_TOWER | {"model_type": "pixtral"}, tied=False),
}
for _name, _text in qwen4.FAMILIES.items():
    WRAPPERS |= _wrap(_name.removesuffix("_text"), _text, _QWEN_TOWER, tied=False)
WRAPPERS["kimi_k25"]["projection_hidden_size"] = 16
# Each config, and the type whose class in transformers computes the same.
HEADLESS = {
    "qwen3_vl_moe_text": (_QWEN_VL_TEXT | {"tie_word_embeddings": True}, "qwen3_moe"),
    "kimi_k2": (_KIMI_TEXT, "deepseek_v3"),
}
