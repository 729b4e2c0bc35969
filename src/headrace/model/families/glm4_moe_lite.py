"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list of those that are dense."""

from typing import Any

from headrace.model.families import common, deepseek_v3
from headrace.model.families.family import Family
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    dense = common.dense_layers(config)
    return deepseek_v3.deepseek_spec(config, deepseek_v3.mla(config), dense)


FAMILY = Family("glm4_moe_lite", _describe, deepseek_v3.FAMILY.names)
