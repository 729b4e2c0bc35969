"""Mistral: Llama's layers, with a sliding window."""

from typing import Any

from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.families.llama import dense_spec
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    if getattr(config, "layer_types", None):  # `AutoConfig` then takes it for a Ministral, which follows them.
        return dense_spec(config, common.windows(config))
    return dense_spec(config, [config.sliding_window] * config.num_hidden_layers)


FAMILY = Family("mistral", _describe, NAMES)
