"""The dense Qwen3: a norm on each head of q and k, and a window that is set for each layer."""

from typing import Any

from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.families.llama import dense_spec
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    biased = config.attention_bias
    return dense_spec(config, common.windows(config), qk_norm="each head", qkv_bias=biased, out_bias=biased)


FAMILY = Family("qwen3", _describe, NAMES)
