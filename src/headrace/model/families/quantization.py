"""The `quantization_config` entries whose weights can be read."""

from typing import Any

from headrace.errors import UserError


def refuse_quantization(settings: Any) -> None:
    """Block FP8 and MXFP4 pass. Scales say for themselves which format they have."""
    remedy = "Use its bf16, fp16, fp32, block-FP8 or MXFP4 release."
    method = settings.get("quant_method", "?") if isinstance(settings, dict) else settings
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
