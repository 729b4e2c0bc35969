"""The `quantization_config` entries whose weights can be read."""

from typing import Any

from headrace.errors import UserError


def refuse_quantization(settings: Any) -> None:
    """Block FP8 alone passes."""
    remedy = "Use its bf16, fp16, fp32 or block-FP8 release."
    method = settings.get("quant_method", "?") if isinstance(settings, dict) else settings
    if method != "fp8" or not isinstance(settings, dict):
        raise UserError(f"The model is quantized (`quantization_config`: {method}), which is not supported. {remedy}")
    usual = {"fmt": "e4m3", "activation_scheme": "dynamic"}
    for name, supported in {**usual, "weight_block_size": [128, 128]}.items():
        if (value := settings.get(name, usual.get(name))) != supported:
            raise UserError(
                f"The model is quantized to FP8 with `{name}` {value}, and only {supported} is supported. {remedy}"
            )
