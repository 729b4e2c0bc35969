"""Llama, and the many models in its form, such as SmolLM2: attention and an MLP in every layer."""

from collections.abc import Iterable
from typing import Any

from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.parts.mlp import Mlp
from headrace.model.spec import Spec


def dense_spec(config: Any, windows: Iterable[int | None], **attention_options: Any) -> Spec:
    """The spec of a dense model. `windows` has an entry for each layer."""
    eps = config.rms_norm_eps
    mlp = Mlp(width=config.intermediate_size, eps=eps)
    blocks = [(common.attention(config, eps, window=window, **attention_options), mlp) for window in windows]
    return common.spec(config, blocks)


def _describe(config: Any) -> Spec:
    common.refuse_other_values(config, {"mlp_bias": False})
    biased = config.attention_bias
    return dense_spec(config, [None] * config.num_hidden_layers, qkv_bias=biased, out_bias=biased)


FAMILY = Family("llama", _describe, NAMES)
