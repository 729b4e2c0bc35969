"""MiMo-V2-Flash: short windows with sinks between a few global layers, values narrower than keys, sigmoid routing."""

from typing import Any

from headrace.model.core.part import Part
from headrace.model.core.rope import Rope
from headrace.model.families import common
from headrace.model.families.deepseek_v3 import sigmoid_router
from headrace.model.families.family import NAMES, Family
from headrace.model.parts.norm import Norm
from headrace.model.spec import Spec

_ROTARY_FACTOR = 0.334  # transformers' default
_THETAS = {"full_attention": "rope_theta", "sliding_attention": "swa_rope_theta"}


def _published_settings(config: Any) -> dict[str, Any]:
    """What transformers builds, in the terms of the published config. Servers read those, and transformers does not."""
    return {
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in config.layer_types],
        "moe_layer_freq": [int(kind == "sparse") for kind in config.mlp_layer_types],
        "layernorm_epsilon": config.rms_norm_eps,
        "swa_num_attention_heads": config.num_attention_heads,
        "swa_num_key_value_heads": 2 * config.num_key_value_heads,
        "swa_head_dim": config.head_dim,
        "swa_v_head_dim": config.v_head_dim,
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "n_shared_experts": None,
    }


def _rope(config: Any, layer_type: str) -> Rope:
    rope = common.partial_rope(config, layer_type, _ROTARY_FACTOR)
    published = {
        _THETAS[layer_type]: rope.parameters["rope_theta"],
        "partial_rotary_factor": rope.parameters.get("partial_rotary_factor", _ROTARY_FACTOR),
    }
    common.refuse_contradictions(config, published)
    return rope


def _attention(config: Any, layer_type: str, window: int | None) -> Part:
    sliding = window is not None
    return common.attention(
        config,
        config.rms_norm_eps,
        kv_heads=config.num_key_value_heads * (2 if sliding else 1),
        value_dim=config.v_head_dim,
        rope=_rope(config, layer_type),
        window=window,
        sinks=sliding,
        qkv_bias=config.attention_bias,
        residual_scale=config.attention_value_scale,  # All that follows the values is linear.
    )


def _describe(config: Any) -> Spec:
    if getattr(config, "sliding_window_size", None) is not None:  # transformers 5.17 ignores it.
        config.sliding_window = config.sliding_window_size + 1  # It counts the keys before the query's own.
    windows = common.windows(config)
    dense = common.dense_layers(config)
    common.refuse_contradictions(config, _published_settings(config))
    attentions = [_attention(config, kind, window) for kind, window in zip(config.layer_types, windows, strict=True)]
    experts = common.routed(Norm("mlp_norm", config.rms_norm_eps), sigmoid_router(config), config.moe_intermediate_size)
    return common.spec(config, common.blocks(config, attentions, experts, dense))


FAMILY = Family(
    "mimo_v2_flash",
    _describe,
    {
        **NAMES,
        "sinks": [("self_attn.attention_sink_bias",), ("self_attn.sinks",)],
        "selection_bias": [("mlp.gate.e_score_correction_bias",)],
    },
)
