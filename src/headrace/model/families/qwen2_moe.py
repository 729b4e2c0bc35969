"""Qwen1.5-MoE and Qwen2-MoE: a gated shared expert, biases on q, k and v, and a window that is set for each layer."""

from typing import Any

from headrace.model.families.family import NAMES, Family, make_spec
from headrace.model.spec import Spec


def qwen_mlps(config: Any) -> dict[str, Any]:
    """The feed-forward fields, which Qwen3 shares."""
    dense = [
        layer
        for layer in range(config.num_hidden_layers)
        if layer in config.mlp_only_layers or config.num_experts == 0 or (layer + 1) % config.decoder_sparse_step
    ]
    return {
        "experts": config.num_experts,
        "expert_width": config.moe_intermediate_size,
        "normalize_gates": config.norm_topk_prob,
        "dense_layers": frozenset(dense),
        "dense_width": config.intermediate_size,
    }


def _describe(config: Any) -> Spec:
    if unknown := set(config.layer_types) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"`layer_types` holds {min(unknown)}, which this family lacks.")
    return make_spec(
        config,
        **qwen_mlps(config),
        shared_expert_width=config.shared_expert_intermediate_size,
        qkv_bias=config.qkv_bias,
        windows=tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types),
    )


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
