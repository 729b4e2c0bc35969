"""Granite MoE: constant factors on the embedding, attention, the residual branches and the logits."""

from typing import Any

from headrace.model.families.family import NAMES, Family, make_spec
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    return make_spec(
        config,
        experts=config.num_local_experts,
        expert_width=config.intermediate_size,
        normalize_gates=True,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        attention_scale=config.attention_multiplier,
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=float(config.residual_multiplier),
        logit_scale=1 / config.logits_scaling,
    )


FAMILY = Family(
    "granitemoe",
    _describe,
    {
        **NAMES,
        "router": [("block_sparse_moe.router.layer.weight",), ("block_sparse_moe.router.weight",)],
        "fc1": [("block_sparse_moe.input_linear.weight",), ("block_sparse_moe.experts.gate_up_proj",)],
        "fc2": [("block_sparse_moe.output_linear.weight",), ("block_sparse_moe.experts.down_proj",)],
    },
)
