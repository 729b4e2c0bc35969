"""Mistral Small 4: DeepSeek-V2's layers with fused experts, and queries that grow with their position."""

from dataclasses import replace
from typing import Any

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.families import common, deepseek_v2, deepseek_v3
from headrace.model.families.family import NAMES, TEXT_MODULE, Family, under, wrapper
from headrace.model.families.vision import pixtral_vision
from headrace.model.parts.mla import QueryScaling
from headrace.model.spec import Spec


def _query_scaling(rope: dict[str, Any]) -> QueryScaling | None:
    beta = rope.get("llama_4_scaling_beta")
    period = rope.get("original_max_position_embeddings") or 0
    if beta is None or period < 1:
        raise ValueError(
            "`rope_parameters` must have `llama_4_scaling_beta` and a positive `original_max_position_embeddings`."
        )
    return QueryScaling(beta, period) if beta else None


def _describe(config: Any) -> Spec:
    common.refuse_contradictions(config, {"scoring_func": "softmax", "moe_layer_freq": 1, "mlp_bias": False})
    # transformers takes the part that RoPE turns as a share of the whole head. DeepSeek's configs state its size.
    rotary_dim = int(config.head_dim * config.rope_parameters.pop("partial_rotary_factor"))
    if rotary_dim != config.qk_rope_head_dim:
        raise ValueError(f"`partial_rotary_factor` turns {rotary_dim} values, which is not `qk_rope_head_dim`.")
    config.head_dim = rotary_dim
    config.partial_rotary_factor = None
    attention = replace(deepseek_v3.mla(config), query_scaling=_query_scaling(config.rope_parameters))
    routing = RoutingConfig(
        config.num_experts_per_tok,
        normalize=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
    )
    return deepseek_v2.softmax_spec(config, attention, routing)


_NAMES = {**deepseek_v2.FAMILY.names, "fc1": NAMES["fc1"][-1:], "fc2": NAMES["fc2"][-1:]}
FAMILY = Family("mistral4", _describe, _NAMES)
_WRAPPED = under(_NAMES, ["language_model.model.", TEXT_MODULE], ["language_model.", ""])
WRAPPER = wrapper("mistral3", FAMILY, names=_WRAPPED, vision=pixtral_vision)
