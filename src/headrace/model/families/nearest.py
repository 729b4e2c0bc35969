"""What to tell a user whose model is of no supported type."""

import dataclasses
import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any

from transformers import CONFIG_MAPPING

from headrace.errors import UserError
from headrace.model.families.family import Family
from headrace.model.families.wrapping import text_settings

_SHOWN = 3


def _line(model_type: str) -> str:
    """Such as `qwen` of `qwen3_moe`."""
    return re.split("[^a-z]", model_type.lower())[0]


def _likeness(config: Mapping[str, Any], family: Family) -> float:
    """By the line of models first, and then by the name, the settings that both have, and whether both wrap."""
    name, text = str(config.get("model_type")), text_settings(config)
    known = {field.name for field in dataclasses.fields(CONFIG_MAPPING[family.text_class])}
    same_line = _line(family.model_type) in (_line(name), _line(str(text.get("model_type"))))
    spelling = SequenceMatcher(None, name, family.model_type).ratio()
    settings = len(known & text.keys()) / len(known | text.keys())
    same_form = (text is not config) == (family.wraps is not None)
    return 2 * same_line + spelling + 2 * settings + same_form / 4


def unsupported(config: Mapping[str, Any], families: Mapping[str, Family]) -> UserError:
    ranked = sorted(families, key=lambda name: -_likeness(config, families[name]))
    return UserError(
        f"Models of type `{config.get('model_type')}` are not supported. "
        f"The nearest supported types are {', '.join(ranked[:_SHOWN])}. "
        f"Choose one of these, or of {', '.join(sorted(ranked[_SHOWN:]))}."
    )
