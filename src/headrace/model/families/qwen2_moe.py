"""Qwen1.5-MoE and Qwen2-MoE: a gated shared expert, biases on q, k and v, and a window that is set for each layer."""

from typing import Any

from headrace.model.core.part import Block
from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.parts.mlp import Mlp, SharedExpert
from headrace.model.spec import Spec


def qwen_feed_forward(config: Any, layer: int, shared: SharedExpert | None = None) -> Block:
    """A layer's MLP or experts, in Qwen2 and Qwen3 alike."""
    if layer in config.mlp_only_layers or config.num_experts == 0 or (layer + 1) % config.decoder_sparse_step:
        return (Mlp(width=config.intermediate_size, eps=config.rms_norm_eps),)
    return common.softmax_routed(
        config, config.num_experts, config.moe_intermediate_size, config.norm_topk_prob, shared
    )


def _describe(config: Any) -> Spec:
    shared = SharedExpert(width=config.shared_expert_intermediate_size, gated=True)
    blocks = [
        (
            common.attention(config, config.rms_norm_eps, window=window, qkv_bias=config.qkv_bias),
            *qwen_feed_forward(config, layer, shared),
        )
        for layer, window in enumerate(common.windows(config))
    ]
    return common.spec(config, blocks)


FAMILY = Family(
    "qwen2_moe",
    _describe,
    {
        **NAMES,
        "shared_fc1": [("mlp.shared_expert.gate_proj.weight", "mlp.shared_expert.up_proj.weight")],
        "shared_fc2": [("mlp.shared_expert.down_proj.weight",)],
        "shared_gate": [("mlp.shared_expert_gate.weight",)],
    },
)
