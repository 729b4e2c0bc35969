"""The `quantization_config` entries whose weights can be read."""

from collections.abc import Mapping
from typing import Any

from headrace.errors import UserError
from headrace.formats import FP8, INT4, MXFP4, NVFP4, Format
from headrace.model.families.wrapping import text_settings
from headrace.model.spec import Spec

_REMEDY = "Use its bf16, fp16, fp32, block-FP8, MXFP4, NVFP4 or INT4 (compressed-tensors) release."
_PACKED = {"nvfp4-pack-quantized": NVFP4, "pack-quantized": INT4}


def quantization_of(config: Mapping[str, Any]) -> Any:
    """As in transformers, a wrapper's own entry comes before that of its text model."""
    return config.get("quantization_config") or text_settings(config).get("quantization_config")


def _require(how: str, settings: Mapping[str, Any], name: str, *supported: Any) -> None:
    """None among them means that it may be left out."""
    if (value := settings.get(name)) not in supported:
        shown = " or ".join(str(x) for x in supported if x is not None) or "null"
        raise UserError(f"The model is quantized {how} with `{name}` {value}, and only {shown} is supported. {_REMEDY}")


def _compressed_tensors(settings: Mapping[str, Any]) -> Format:
    how = "by compressed-tensors"
    _require(how, settings, "format", *_PACKED)
    _require(how, settings, "transform_config", None, {})
    _require(how, settings.get("sparsity_config") or {}, "format", None, "dense")
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        _require(how, weights, "num_bits", 4)
        _require(how, weights, "symmetric", True, None)
        _require(how, weights, "actorder", None, "weight", "static", False)  # The others reorder the columns.
    return _PACKED[settings["format"]]


def _format(settings: Any) -> Format:
    method = settings.get("quant_method", "?") if isinstance(settings, dict) else None
    match method:
        case "mxfp4":
            return MXFP4
        case "fp8":
            _require("to FP8", settings, "fmt", "e4m3", "float8_e4m3fn", None)
            _require("to FP8", settings, "activation_scheme", "dynamic", None)
            _require("to FP8", settings, "weight_block_size", [128, 128])
            return FP8
        case "compressed-tensors":
            return _compressed_tensors(settings)
        case "modelopt":
            _require("by ModelOpt", settings, "quant_algo", "NVFP4")
            return NVFP4
    raise UserError(
        f"The model is quantized (`quantization_config`: {method or settings}), which is not supported. {_REMEDY}"
    )


def refuse_quantization(config: Mapping[str, Any]) -> None:
    if settings := quantization_of(config):
        _format(settings)


def announced_formats(spec: Spec) -> dict[str, Format]:
    """By kind of weight, as far as the config tells. Each tensor says for itself which format it has."""
    if not (settings := getattr(spec.config, "quantization_config", None)):
        return {}
    if (format := _format(settings)) is FP8:
        return {"matrix": FP8, "experts": MXFP4 if getattr(spec.config, "expert_dtype", None) == "fp4" else FP8}
    return {"experts" if spec.experts else "matrix": format}
