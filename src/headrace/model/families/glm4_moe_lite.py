"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list of those that are dense."""

from typing import Any

from headrace.model.families import deepseek_v3
from headrace.model.families.family import Family
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    kinds = config.mlp_layer_types
    if len(kinds) != config.num_hidden_layers or set(kinds) - {"dense", "sparse"}:
        raise ValueError("`mlp_layer_types` must say dense or sparse for each of the `num_hidden_layers`.")
    dense = [layer for layer, kind in enumerate(kinds) if kind == "dense"]
    first = getattr(config, "first_k_dense_replace", None)  # Servers read this one, and transformers does not.
    if first is not None and dense != list(range(len(kinds))[:first]):
        raise ValueError(f"`first_k_dense_replace` is {first}, but by `mlp_layer_types` the dense layers are {dense}.")
    return deepseek_v3.deepseek_spec(config, deepseek_v3.mla(config), dense)


FAMILY = Family("glm4_moe_lite", _describe, deepseek_v3.FAMILY.names)
