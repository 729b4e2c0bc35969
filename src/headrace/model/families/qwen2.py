"""The dense Qwen2 and Qwen2.5: biases on q, k and v, and a window that is set for each layer."""

from typing import Any

from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.families.llama import dense_spec
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    return dense_spec(config, common.windows(config), qkv_bias=True)


FAMILY = Family("qwen2", _describe, NAMES)
