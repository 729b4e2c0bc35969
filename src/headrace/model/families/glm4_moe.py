"""GLM-4.5 and later: DeepSeek-V3's experts and MTP, with ordinary attention whose RoPE turns part of a head."""

from dataclasses import replace
from typing import Any

from headrace.model.families.deepseek_v3 import DEEPSEEK_NAMES, deepseek_layers
from headrace.model.families.family import Family, make_spec
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    qk_norm = "each head" if config.use_qk_norm else None
    spec = make_spec(config, **deepseek_layers(config), qkv_bias=config.attention_bias, qk_norm=qk_norm)
    turned = int(spec.head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0))
    if turned % 2 or not 0 < turned <= spec.head_dim:
        raise ValueError(f"`partial_rotary_factor` must give an even part of a head, not {turned} of {spec.head_dim}.")
    return replace(spec, rotary_dim=turned)


FAMILY = Family("glm4_moe", _describe, DEEPSEEK_NAMES)
