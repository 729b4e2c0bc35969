"""Qwen3-VL-MoE: Qwen3-MoE's layers, with fused experts. In text the three axes of its RoPE have one position."""

from dataclasses import replace
from typing import Any

from headrace.base.images import Vision
from headrace.model.families import common, qwen3_moe
from headrace.model.families.family import NAMES, Family, under, wrapper
from headrace.model.families.vision import qwen_vision
from headrace.model.spec import Spec

_NAMES = {**NAMES, "fc1": [("mlp.experts.gate_up_proj",)], "fc2": [("mlp.experts.down_proj",)]}


def _describe(config: Any) -> Spec:
    common.refuse_other_values(config, {"norm_topk_prob": True})  # transformers always normalises.
    config.norm_topk_prob = True
    config.sliding_window = None
    return qwen3_moe.FAMILY.describe(config)


def _describe_wrapped(config: Any) -> Spec:
    return replace(_describe(config), either_orientation=True)


def _vision(config: Any) -> Vision:
    deepstack_layers = min(len(config.vision_config.deepstack_visual_indexes), config.text_config.num_hidden_layers)
    return replace(qwen_vision(config, (24, 20, 20)), deepstack_layers=deepstack_layers)


# Its only class in transformers has no head, and saves its tensors without `model.`.
FAMILY = Family("qwen3_vl_moe_text", _describe, under(_NAMES, ["model.", "", "model."]))
WRAPPER = wrapper("qwen3_vl_moe", FAMILY, describe=_describe_wrapped, vision=_vision)
