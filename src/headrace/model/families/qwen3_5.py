"""The dense Qwen3.5 and 3.6."""

from typing import Any

from headrace.model.families.family import Family, wrapper
from headrace.model.families.qwen3_5_moe import TEXT_NAMES, hybrid_spec
from headrace.model.families.vision import qwen_vision
from headrace.model.parts.mlp import Mlp
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    mlp = Mlp(width=config.intermediate_size, eps=config.rms_norm_eps)
    return hybrid_spec(config, [(mlp,)] * (config.num_hidden_layers + 1))


FAMILY = Family("qwen3_5_text", _describe, TEXT_NAMES)
WRAPPER = wrapper("qwen3_5", FAMILY, vision=qwen_vision)
