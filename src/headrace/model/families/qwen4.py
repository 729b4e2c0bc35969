"""The dense Qwen4, which has no n-gram embeddings."""

from typing import Any

from headrace.model.families.qwen4_moe import family_and_wrapper, gated_residual_spec, read_streams
from headrace.model.parts.mlp import Mlp
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    if getattr(config, "ple_layer_ids", None):
        raise ValueError("`ple_layer_ids` is set, and the dense Qwen4 has no n-gram embeddings.")
    mlp = Mlp(width=config.intermediate_size, eps=config.rms_norm_eps, bare=True)
    return gated_residual_spec(config, (read_streams(config, "mlp"), mlp))


FAMILY, WRAPPER = family_and_wrapper("qwen4", _describe)
