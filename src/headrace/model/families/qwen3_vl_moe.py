"""Qwen3-VL-MoE: Qwen3-MoE's layers, with fused experts. In text the three axes of its RoPE have one position."""

from dataclasses import replace
from typing import Any

from headrace.model.families import common, qwen3_moe
from headrace.model.families.family import NAMES, Family, under, wrapper
from headrace.model.spec import Spec

_NAMES = {**NAMES, "fc1": [("mlp.experts.gate_up_proj",)], "fc2": [("mlp.experts.down_proj",)]}


def _describe(config: Any) -> Spec:
    common.refuse_other_values(config, {"norm_topk_prob": True})  # transformers always normalises.
    config.norm_topk_prob = True
    config.sliding_window = None
    return qwen3_moe.FAMILY.describe(config)


def _describe_wrapped(config: Any) -> Spec:
    return replace(_describe(config), either_orientation=True)


# Its only class in transformers has no head, and saves its tensors without `model.`.
FAMILY = Family("qwen3_vl_moe_text", _describe, under(_NAMES, ["model.", "", "model."]))
WRAPPER = wrapper("qwen3_vl_moe", FAMILY, describe=_describe_wrapped)
