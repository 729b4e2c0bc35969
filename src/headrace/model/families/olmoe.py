"""OLMoE: one norm over all heads of q, one over those of k, and an optional clamp on q, k and v."""

from typing import Any

from headrace.model.families.family import NAMES, Family, make_spec
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    return make_spec(
        config,
        experts=config.num_experts,
        expert_width=config.intermediate_size,
        normalize_gates=config.norm_topk_prob,
        qk_norm="all heads",
        clip_qkv=config.clip_qkv,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )


FAMILY = Family("olmoe", _describe, NAMES)
