"""Qwen3-MoE: a norm on each head of q and k."""

from typing import Any

from headrace.model.families.family import NAMES, Family, make_spec
from headrace.model.families.qwen2_moe import qwen_mlps
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    return make_spec(
        config,
        **qwen_mlps(config),
        qk_norm="each head",
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        windows=(config.sliding_window,) * config.num_hidden_layers,
    )


FAMILY = Family("qwen3_moe", _describe, NAMES)
