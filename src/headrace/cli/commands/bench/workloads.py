"""The models of `headrace bench`, which get random weights."""

from typing import Any

# Two layers of Qwen3-30B-A3B, with a twelfth of its vocabulary.
TIMED: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "vocab_size": 12672,
    "hidden_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# For ranks that have no GPU of their own.
LIGHT = TIMED | {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 4, "head_dim": 16}
LIGHT |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# With a shared expert, which runs while tokens travel. Three layers make every chain use a buffer again.
CHECKED = LIGHT | {"model_type": "qwen2_moe", "num_hidden_layers": 3, "shared_expert_intermediate_size": 32}
# The narrowest tokens that DeepEP takes.
DEEPEP_WIDTH = {"hidden_size": 256}
