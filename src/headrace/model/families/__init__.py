"""The supported families, and the reading of a config.json into a spec."""

import importlib
import json
import pkgutil
from typing import Any

from transformers import CONFIG_MAPPING

from headrace.errors import UserError, one_line
from headrace.model.families.family import Family
from headrace.model.families.quantization import refuse_quantization
from headrace.model.spec import Spec

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
FAMILIES: dict[str, Family] = {x.FAMILY.model_type: x.FAMILY for x in _MODULES if hasattr(x, "FAMILY")}


def describe(config: dict[str, Any]) -> tuple[Family, Spec]:
    """`config` is a config.json as transformers 4.x or 5.x wrote it."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(f"Models of type `{model_type}` are not supported. Choose one of {', '.join(FAMILIES)}.")
    _refuse_unsupported(config)
    family = FAMILIES[model_type]
    try:
        spec = family.describe(CONFIG_MAPPING[model_type].from_dict(_decoded(config)))
    except Exception as error:  # The config classes validate with several unrelated exception types.
        raise UserError(f"The config is not a valid {model_type} config. Correct it: {one_line(error)}") from error
    return family, spec


def _decoded(config: dict[str, Any]) -> Any:
    """A copy. transformers 5 writes an infinity as {"__float__": "Infinity"}."""
    return json.loads(json.dumps(config), object_hook=lambda x: float(x["__float__"]) if "__float__" in x else x)


def _refuse_unsupported(config: dict[str, Any]) -> None:
    if quantization := config.get("quantization_config"):
        refuse_quantization(quantization)
    for name in ("attention_dropout", "router_jitter_noise"):
        if config.get(name):
            raise UserError(f"The config sets `{name}` to {config[name]}, which is not supported. Set it to 0.")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UserError(f"The config sets `hidden_act` to {config['hidden_act']}. Only models with silu are supported.")
    # Newer releases of transformers refuse this themselves, but under another setting's name.
    if isinstance(rotary := config.get("qk_rope_head_dim"), int) and rotary % 2:
        raise UserError(f"The config sets `qk_rope_head_dim` to {rotary}, and RoPE turns pairs. Make it even.")
    if config.get("is_causal") is False:
        raise UserError("The config sets `is_causal` to false, so every token would see its own target. Remove it.")
