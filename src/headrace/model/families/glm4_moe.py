"""GLM-4.5 and later: DeepSeek-V3's experts and MTP, with grouped-query attention and partial RoPE."""

from typing import Any

from headrace.model.families import common
from headrace.model.families.deepseek_v3 import DEEPSEEK_NAMES, deepseek_spec
from headrace.model.families.family import Family
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    qk_norm = "each head" if config.use_qk_norm else None
    attention = common.attention(
        config, config.rms_norm_eps, rope=common.partial_rope(config), qkv_bias=config.attention_bias, qk_norm=qk_norm
    )
    return deepseek_spec(config, attention, range(config.first_k_dense_replace))


FAMILY = Family("glm4_moe", _describe, DEEPSEEK_NAMES)
