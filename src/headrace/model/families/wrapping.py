"""Checkpoints that hold a text model beside a vision tower. Their config has the text model's as `text_config`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from headrace.model.families.family import Family, Names

TEXT_CONFIG = "text_config"
TEXT_MODULE = "model.language_model."  # in each of transformers' wrappers


def under(names: Names, bodies: Sequence[str], heads: Sequence[str] = ("",)) -> Names:
    """`names`, with each of `bodies` in place of `model.`, and each of `heads` before `lm_head`."""
    return {
        **names,
        "layer": [(body + "layers.{n}.",) for body in bodies],
        "embedding": [(body + "embed_tokens.weight",) for body in bodies],
        "final_norm": [(body + "norm.weight",) for body in bodies],
        "head": [(head + "lm_head.weight",) for head in heads],
    }


def wrapper(model_type: str, text: Family, **particular: Any) -> Family:
    usual = Family(model_type, text.describe, under(text.names, [TEXT_MODULE]), wraps=text)
    return replace(usual, **particular)


def text_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a config.json that describes the text model, which is all of it where nothing is wrapped."""
    inner = config.get(TEXT_CONFIG)
    return inner if isinstance(inner, dict) else config


def with_text_settings(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    return dict(settings) if text_settings(config) is config else {**config, TEXT_CONFIG: dict(settings)}
