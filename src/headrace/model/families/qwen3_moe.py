"""Qwen3-MoE: a norm on each head of q and k."""

from typing import Any

from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.families.qwen2_moe import qwen_feed_forward
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    biased = config.attention_bias
    attention = common.attention(
        config, config.rms_norm_eps, qk_norm="each head", window=config.sliding_window, qkv_bias=biased, out_bias=biased
    )
    return common.spec(config, [(attention, *qwen_feed_forward(config, n)) for n in range(config.num_hidden_layers)])


FAMILY = Family("qwen3_moe", _describe, NAMES)
