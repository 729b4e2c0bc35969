"""DeepSeek-V3 and Moonlight: latent attention, sigmoid routing within the best groups of experts, shared experts."""

import math
from typing import Any

from headrace.model.families.family import NAMES, Family, Names, make_spec
from headrace.model.spec import Latent, Spec

# Settings of the models' own code. transformers, which reads the export, behaves as if they had these values.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}

DEEPSEEK_NAMES: Names = {
    **NAMES,
    "selection_bias": [("mlp.gate.e_score_correction_bias",)],
    "shared_fc1": [("mlp.shared_experts.gate_proj.weight", "mlp.shared_experts.up_proj.weight")],
    "shared_fc2": [("mlp.shared_experts.down_proj.weight",)],
    "mtp_embedding_norm": [("enorm.weight",)],
    "mtp_hidden_norm": [("hnorm.weight",)],
    "mtp_projection": [("eh_proj.weight",)],
    "mtp_norm": [("shared_head.norm.weight",)],
    # The MTP layer's copies of the weights that it shares.
    "mtp_embedding": [("embed_tokens.weight",)],
    "mtp_head": [("shared_head.head.weight",)],
}


def deepseek_layers(config: Any) -> dict[str, Any]:
    """The fields of the feed-forward stages and of MTP, which GLM shares."""
    for name, value in _FIXED.items():
        if getattr(config, name, value) != value:
            raise ValueError(f"`{name}` is {getattr(config, name)}, and only {value} is supported.")
    groups, top_groups = config.n_group or 1, config.topk_group or 1
    size, rest = divmod(config.n_routed_experts, groups)
    if rest or size < min(groups, 2):
        raise ValueError("`n_group` must divide `n_routed_experts` into groups of two or more.")
    if not 0 < top_groups <= groups or top_groups * size < config.num_experts_per_tok:
        raise ValueError("`topk_group` must be at most `n_group`, and so many groups must hold `num_experts_per_tok`.")
    return {
        "experts": config.n_routed_experts,
        "expert_width": config.moe_intermediate_size,
        "normalize_gates": bool(config.norm_topk_prob),
        "scoring": "sigmoid",
        "gate_scale": config.routed_scaling_factor,
        "expert_groups": groups,
        "top_groups": top_groups,
        "selection_bias": True,
        "shared_expert_width": config.moe_intermediate_size * config.n_shared_experts,
        "shared_expert_gate": False,
        "dense_layers": frozenset(range(min(config.first_k_dense_replace, config.num_hidden_layers))),
        "dense_width": config.intermediate_size,
        "has_mtp": True,
        "windows": (None,) * (config.num_hidden_layers + 1),
    }


def _sharpening(rope: dict[str, Any]) -> float:
    """YaRN's factor on the attention logits. It applies to the whole head, and so is not part of cos and sin."""
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2


def _describe(config: Any) -> Spec:
    if config.num_key_value_heads != config.num_attention_heads:
        raise ValueError("`num_key_value_heads` must equal `num_attention_heads` in latent attention.")
    if config.head_dim != config.qk_rope_head_dim:
        raise ValueError("`head_dim` must equal `qk_rope_head_dim`, or be left out.")
    if config.q_lora_rank is not None and config.q_lora_rank < 1:
        raise ValueError("`q_lora_rank` must be positive, or null.")
    for name in ("kv_lora_rank", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"):
        if (getattr(config, name) or 0) < 1:
            raise ValueError(f"`{name}` must be positive.")
    head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    return make_spec(
        config,
        **deepseek_layers(config),
        latent=Latent(query_rank=config.q_lora_rank, key_value_rank=config.kv_lora_rank, value_dim=config.v_head_dim),
        head_dim=head_dim,
        rotary_dim=config.qk_rope_head_dim,
        interleaved_rope=bool(config.rope_interleave),
        attention_scale=head_dim**-0.5 * _sharpening(config.rope_parameters),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )


FAMILY = Family(
    "deepseek_v3",
    _describe,
    {
        **DEEPSEEK_NAMES,
        "q": [("self_attn.q_proj.weight",)],
        "q_down": [("self_attn.q_a_proj.weight",)],
        "q_down_bias": [("self_attn.q_a_proj.bias",)],
        "q_latent_norm": [("self_attn.q_a_layernorm.weight",)],
        "q_up": [("self_attn.q_b_proj.weight",)],
        "kv_down": [("self_attn.kv_a_proj_with_mqa.weight",)],
        "kv_down_bias": [("self_attn.kv_a_proj_with_mqa.bias",)],
        "kv_latent_norm": [("self_attn.kv_a_layernorm.weight",)],
        "kv_up": [("self_attn.kv_b_proj.weight",)],
    },
)
