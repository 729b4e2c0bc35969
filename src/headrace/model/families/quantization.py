"""The `quantization_config` entries whose weights can be read."""

from collections.abc import Mapping
from typing import Any

from headrace.errors import UserError
from headrace.model.families.wrapping import text_settings


def quantization_of(config: Mapping[str, Any]) -> Any:
    """As in transformers, a wrapper's own entry comes before that of its text model."""
    return config.get("quantization_config") or text_settings(config).get("quantization_config")


def refuse_quantization(config: Mapping[str, Any]) -> None:
    """Block FP8 and MXFP4 pass. Scales say for themselves which format they have."""
    if not (settings := quantization_of(config)):
        return
    remedy = "Use its bf16, fp16, fp32, block-FP8 or MXFP4 release."
    method = settings.get("quant_method", "?") if isinstance(settings, dict) else settings
    if method == "compressed-tensors":  # Kimi K2.5 has no other release.
        raise UserError(
            "The model is quantized (`quantization_config`: compressed-tensors, such as INT4), which cannot be read. "
            "Give a copy that is dequantized to bf16, and whose config has no `quantization_config`."
        )
    if method not in ("fp8", "mxfp4") or not isinstance(settings, dict):
        raise UserError(f"The model is quantized (`quantization_config`: {method}), which is not supported. {remedy}")
    if method == "mxfp4":
        return
    usual = {"fmt": "e4m3", "activation_scheme": "dynamic"}
    if settings.get("fmt") == "float8_e4m3fn":  # MiniMax's name for the same
        settings = settings | {"fmt": "e4m3"}
    for name, supported in {**usual, "weight_block_size": [128, 128]}.items():
        if (value := settings.get(name, usual.get(name))) != supported:
            raise UserError(
                f"The model is quantized to FP8 with `{name}` {value}, and only {supported} is supported. {remedy}"
            )
