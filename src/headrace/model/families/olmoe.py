"""OLMoE: one norm over all heads of q, one over those of k, and an optional clamp on q, k and v."""

from typing import Any

from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    biased = config.attention_bias
    attention = common.attention(
        config, config.rms_norm_eps, qk_norm="all heads", clip=config.clip_qkv, qkv_bias=biased, out_bias=biased
    )
    experts = common.softmax_routed(config, config.num_experts, config.intermediate_size, config.norm_topk_prob)
    return common.spec(config, [(attention, *experts)] * config.num_hidden_layers)


FAMILY = Family("olmoe", _describe, NAMES)
