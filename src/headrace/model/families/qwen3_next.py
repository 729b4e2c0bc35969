"""Qwen3-Next: Qwen3.5's layers, with the delta rule's projections joined and ordered by key head."""

from typing import Any

from headrace.model.families.family import Family
from headrace.model.families.qwen2_moe import qwen_feed_forward
from headrace.model.families.qwen3_5_moe import HYBRID_NAMES, hybrid_spec
from headrace.model.parts.mlp import SharedExpert
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    shared = SharedExpert(width=config.shared_expert_intermediate_size, gated=True)
    layers = [*range(config.num_hidden_layers), 0]  # Servers build the MTP layer as a layer 0.
    return hybrid_spec(config, [qwen_feed_forward(config, layer, shared) for layer in layers], by_group=True)


FAMILY = Family(
    "qwen3_next",
    _describe,
    {**HYBRID_NAMES, "mixer_in": [("linear_attn.in_proj_qkvz.weight", "linear_attn.in_proj_ba.weight")]},
)
