"""The supported families, and the reading of a config.json into a spec."""

import copy
import dataclasses
import importlib
import json
import pkgutil
import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any

import transformers
from transformers import CONFIG_MAPPING

from headrace.base.images import Vision
from headrace.errors import UserError, one_line
from headrace.model import families
from headrace.model.families.family import TEXT_CONFIG, Family, text_settings
from headrace.model.families.quantization import quantization_of
from headrace.model.spec import Spec

_MODULES = [importlib.import_module(f"{families.__name__}.{x.name}") for x in pkgutil.iter_modules(families.__path__)]
_DECLARED = [getattr(module, name) for module in _MODULES for name in ("FAMILY", "WRAPPER") if hasattr(module, name)]
FAMILIES: dict[str, Family] = {family.model_type: family for family in _DECLARED}
_NEAREST_SHOWN = 3


def is_available(family: Family) -> bool:
    """Whether the installed transformers has the family's type."""
    return family.since is None or family.model_type in CONFIG_MAPPING


def describe(config: dict[str, Any]) -> tuple[Family, Spec]:
    """Reads a config.json, as transformers 4.x or 5.x wrote it, into its family and spec.

    The config may be that of weights which cannot be read.
    """
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise _unsupported(config)
    family = FAMILIES[model_type]
    if not is_available(family):
        raise UserError(
            f"Models of type `{model_type}` need transformers {family.since} or later, and this is "
            f"{transformers.__version__}. Run `pip install 'transformers>={family.since}'`."
        )
    settings = _unwrapped(config, family.wraps) if family.wraps else config
    _refuse_unsupported(settings)
    try:
        text = CONFIG_MAPPING[family.text_class].from_dict(_decoded(settings | {"model_type": family.text_class}))
    except Exception as error:  # The config classes validate with several unrelated exception types.
        raise UserError(f"The config is not a valid {model_type} config. Correct it: {one_line(error)}") from error
    try:
        return family, family.describe(text).with_vision(_vision(config, family, text))
    except Exception as error:  # Besides a family's own refusals, a setting of the wrong type may raise anything.
        raise UserError(
            f"This {model_type} config is not supported: {one_line(error).rstrip('.')}. "
            "If you have edited the config, correct it. Otherwise use another model."
        ) from error


def _vision(config: dict[str, Any], family: Family, text: Any) -> Vision | None:
    """How the model takes images. A config without a valid tower takes none, and still serves for text."""
    if family.vision is None or not config.get("vision_config"):
        return None
    try:
        whole = CONFIG_MAPPING[family.model_type].from_dict(_decoded(config) | {TEXT_CONFIG: copy.deepcopy(text)})
        return family.vision(whole)
    except Exception:  # The config classes validate with several unrelated exception types.
        return None


def _unwrapped(config: dict[str, Any], text: Family) -> dict[str, Any]:
    """The text model's settings, with those that the wrapper decides."""
    model_type = config["model_type"]
    settings = config.get(TEXT_CONFIG)
    if not isinstance(settings, dict):
        raise UserError(f"The config of this {model_type} model has no `{TEXT_CONFIG}` object. Give its own config.")
    inner = settings.get("model_type", text.model_type)
    if inner not in (text.model_type, text.text_class):
        raise UserError(
            f"`{TEXT_CONFIG}` is of type `{inner}`, and {model_type} is supported only around {text.model_type}. "
            "If you have edited the config, correct it. Otherwise use another model."
        )
    # The head is the wrapper's, so that of `text_config` says nothing: Qwen3-VL's is tied by default, and wrongly.
    decided = {"tie_word_embeddings": config.get("tie_word_embeddings", CONFIG_MAPPING[model_type].tie_word_embeddings)}
    if quantization := quantization_of(config):
        decided["quantization_config"] = quantization
    if config.get("is_causal") is False:
        decided["is_causal"] = False
    return settings | decided


def _decoded(config: dict[str, Any]) -> Any:
    """A copy of the config with its infinities, which transformers 5 writes as {"__float__": "Infinity"}."""
    return json.loads(json.dumps(config), object_hook=lambda x: float(x["__float__"]) if "__float__" in x else x)


def _refuse_unsupported(config: dict[str, Any]) -> None:
    for name in ("attention_dropout", "router_jitter_noise"):
        if config.get(name):
            raise UserError(f"The config sets `{name}` to {config[name]}, which is not supported. Set it to 0.")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UserError(f"The config sets `hidden_act` to {config['hidden_act']}. Only models with silu are supported.")
    # Newer releases of transformers refuse this themselves, but under another setting's name.
    rotary = config.get("qk_rope_head_dim")
    if isinstance(rotary, int) and rotary % 2:
        raise UserError(f"The config sets `qk_rope_head_dim` to {rotary}, and RoPE turns pairs. Make it even.")
    if config.get("is_causal") is False:
        raise UserError("The config sets `is_causal` to false, so every token would see its own target. Remove it.")


def _series(model_type: str) -> str:
    """The series of a model type, such as `qwen` of `qwen3_moe`."""
    return re.split("[^a-z]", model_type.lower())[0]


def _similarity(config: Mapping[str, Any], family: Family) -> float:
    """A score of how near a family is to a config: by series first, then by name, shared settings and wrapping."""
    name = str(config.get("model_type"))
    text = text_settings(config)
    fields = dataclasses.fields(CONFIG_MAPPING[family.text_class]) if is_available(family) else ()
    known = {field.name for field in fields}
    same_series = _series(family.model_type) in (_series(name), _series(str(text.get("model_type"))))
    spelling = SequenceMatcher(None, name, family.model_type).ratio()
    settings = len(known & text.keys()) / max(len(known | text.keys()), 1)
    same_form = (text is not config) == (family.wraps is not None)
    return 2 * same_series + spelling + 2 * settings + same_form / 4


def _unsupported(config: Mapping[str, Any]) -> UserError:
    """The error for a model of no supported type, which names the nearest ones first."""
    ranked = sorted(FAMILIES, key=lambda name: -_similarity(config, FAMILIES[name]))
    return UserError(
        f"Models of type `{config.get('model_type')}` are not supported. "
        f"The nearest supported types are {', '.join(ranked[:_NEAREST_SHOWN])}. "
        f"Choose one of these, or of {', '.join(sorted(ranked[_NEAREST_SHOWN:]))}."
    )
