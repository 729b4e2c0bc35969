"""The `quantization_config` entries whose weights can be read, and the formats that they announce."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from headrace.base.quant_formats import FP8, INT4, MXFP4, NVFP4, QuantFormat
from headrace.errors import UserError
from headrace.model.families.family import text_settings
from headrace.model.spec import Spec

USE_ORIGINAL = "Use the model that it was quantized from."
MIXED_PRECISION = "MIXED_PRECISION"
_BLOCK = [FP8.block, FP8.block]
# FP8 with a scale for each tensor or row is held as block FP8, which repeats that scale.
_MODELOPT = {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_BLOCK_SCALES": FP8,
}
_COMPRESSED_TENSORS = {
    "nvfp4-pack-quantized": NVFP4,
    "mxfp4-pack-quantized": MXFP4,
    "pack-quantized": INT4,
    "float-quantized": FP8,
    "naive-quantized": FP8,
}
_ALL_MODULES = "Linear"
# The groups of weights that planning tells apart, each with a pattern for its modules. The first match counts.
_GROUPS = {"experts": r"(?<!shared_)experts", "mlp": r"mlp|shared_expert|(gate|up|down)_proj", "matrix": ""}
_Targets = dict[str, QuantFormat]  # by a module's name or pattern


def quantization_of(config: Mapping[str, Any]) -> Any:
    """The `quantization_config`. As in transformers, a wrapper's own entry comes before that of its text model."""
    return config.get("quantization_config") or text_settings(config).get("quantization_config")


def _require(how: str, settings: Any, name: str, *supported: Any) -> Any:
    """Returns a setting's value, which must be among `supported`. None among them means that it may be left out."""
    if not isinstance(settings, dict):
        raise UserError(f"The `quantization_config` has {settings!r} where an object belongs. Fetch the config again.")
    value = settings.get(name)
    if value not in supported:
        shown = " or ".join(str(x) for x in supported if x is not None) or "null"
        raise UserError(
            f"The model is quantized {how} with `{name}` {value}, and only {shown} is supported. {USE_ORIGINAL}"
        )
    return value


def _check_weights(how: str, weights: Mapping[str, Any], format: QuantFormat) -> None:
    """Checks the `weights` of a group in compressed-tensors against what the reader of `format` takes."""
    _require(how, weights, "num_bits", format.bits)
    _require(how, weights, "type", "int" if format is INT4 else "float", None)
    _require(how, weights, "symmetric", True, None)
    _require(how, weights, "actorder", None, "weight", "static", False)  # The others reorder the columns.
    size = weights.get("group_size")
    if format is FP8:
        _require(how, weights, "strategy", "tensor", "channel", "block", None)
        _require(how, weights, "block_structure", _BLOCK, None)
    elif format is not INT4:
        _require(how, weights, "group_size", format.block, None)
    elif isinstance(size, int) and size > 0 and size % INT4.block:
        raise UserError(
            f"The model is quantized {how} with `group_size` {size}, and only multiples of {INT4.block} are supported. "
            f"{USE_ORIGINAL}"
        )


def _is_folded(transforms: Any) -> bool:
    """Whether a `transform_config` only rotated the weights before they were quantised, which leaves a plain model."""
    schemes = transforms.get("config_groups") if isinstance(transforms, dict) else None
    locations = {x.get("location") for scheme in (schemes or {}).values() for x in scheme.get("apply") or ()}
    return bool(locations) and locations <= {"weight_input", "weight_output"}


def _compressed_tensors(settings: Mapping[str, Any]) -> _Targets:
    how = "by compressed-tensors"
    overall = _require(how, settings, "format", *_COMPRESSED_TENSORS, "mixed-precision")
    if not _is_folded(settings.get("transform_config")):
        _require(how, settings, "transform_config", None, {})
    _require(how, settings.get("sparsity_config") or {}, "format", None, "dense")
    targets: _Targets = {}
    for group in (settings.get("config_groups") or {}).values():
        if not group.get("weights"):  # It quantises only activations.
            continue
        stated = {"format": group.get("format") or overall}
        format = _COMPRESSED_TENSORS[_require(how, stated, "format", *_COMPRESSED_TENSORS)]
        _check_weights(how, group["weights"], format)
        targets |= dict.fromkeys(group.get("targets") or [_ALL_MODULES], format)
    return targets or {_ALL_MODULES: _COMPRESSED_TENSORS.get(overall, NVFP4)}


def _modelopt(settings: Mapping[str, Any]) -> _Targets:
    how = "by ModelOpt"
    if _require(how, settings, "quant_algo", *_MODELOPT, MIXED_PRECISION) == MIXED_PRECISION:
        layers = settings.get("quantized_layers") or {_ALL_MODULES: {"quant_algo": "NVFP4"}}
    else:
        layers = {_ALL_MODULES: settings}
    targets: _Targets = {}
    for name, layer in layers.items():
        targets[name] = _MODELOPT[_require(how, layer, "quant_algo", *_MODELOPT)]
        if targets[name] is NVFP4:
            _require(how, layer, "group_size", NVFP4.block, None)
    return targets


def _method(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return settings.get("quant_method", "modelopt" if "quant_algo" in settings else "?")  # Older ModelOpt names none.


def _targets(settings: Any) -> _Targets:
    match _method(settings), settings:
        case "mxfp4", dict():
            return {_ALL_MODULES: MXFP4}
        case "fp8", dict():
            _require("to FP8", settings, "fmt", "e4m3", "float8_e4m3fn", None)
            _require("to FP8", settings, "weight_block_size", _BLOCK, None)
            return {_ALL_MODULES: FP8}
        case "compressed-tensors", dict():
            return _compressed_tensors(settings)
        case "modelopt", dict():
            return _modelopt(settings)
    raise UserError(
        f"The model is quantized (`quantization_config`: {_method(settings)}), which is not supported. {USE_ORIGINAL}"
    )


def refuse_quantization(config: Mapping[str, Any]) -> None:
    if settings := quantization_of(config):
        _targets(settings)


def _mixed_formats(targets: _Targets) -> dict[str, QuantFormat]:
    """The format that most targets have, for each group of weights."""
    counts: dict[str, Counter[QuantFormat]] = defaultdict(Counter)
    for target, format in targets.items():
        group = next(group for group, pattern in _GROUPS.items() if re.search(pattern, target))
        counts[group][format] += 1
    formats = {group: count.most_common(1)[0][0] for group, count in counts.items()}
    if "mlp" in formats:  # A pattern for the MLPs covers the experts within them.
        formats.setdefault("experts", formats["mlp"])
    if _ALL_MODULES in targets:
        formats = dict.fromkeys(_GROUPS, targets[_ALL_MODULES]) | formats
    return formats


def announced_formats(spec: Spec) -> dict[str, QuantFormat]:
    """The formats of "experts", of each dense "mlp" and of any other "matrix", as far as the config tells.

    It is an estimate for planning. Each tensor says for itself which format it has.
    """
    settings = getattr(spec.config, "quantization_config", None)
    if not settings:
        return {}
    targets = _targets(settings)
    first, *others = dict.fromkeys(targets.values())
    if others:
        formats = _mixed_formats(targets)
    elif first.bits == 4 and spec.experts:
        formats = {"experts": first}
    else:
        formats = dict.fromkeys(_GROUPS, first)
    if getattr(spec.config, "expert_dtype", None) == "fp4" and formats.get("experts") is FP8:
        formats["experts"] = MXFP4
    return formats
