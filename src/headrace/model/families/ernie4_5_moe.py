"""ERNIE 4.5: RoPE on neighbouring values, softmax routing with an expert bias, and shared experts."""

from typing import Any

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.parts.mlp import SharedExpert
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.spec import Spec


def _has_experts(config: Any, layer: int) -> bool:
    within = config.moe_layer_start_index <= layer <= config.moe_layer_end_index
    return bool(within and (layer + 1) % config.moe_layer_interval == 0)


def _describe(config: Any) -> Spec:
    common.refuse_other_values(config, {"use_bias": False, "moe_norm_min": 1e-12})
    common.refuse_contradictions(config, {"use_moe": True, "moe_use_aux_free": True, "moe_gate_act": "softmax"})
    if config.moe_layer_interval < 1:
        raise ValueError("`moe_layer_interval` must be positive.")
    eps = config.rms_norm_eps
    width = config.moe_intermediate_size
    routing = RoutingConfig(config.moe_k, normalize=True, scale=1.0)
    router = Router(experts=config.moe_num_experts, config=routing, chooses_by="expert_bias", bias_as_row=True)
    shared = SharedExpert(width=width * config.moe_num_shared_experts) if config.moe_num_shared_experts else None
    experts = common.routed(Norm("mlp_norm", eps), router, width, shared)
    attentions = [common.attention(config, eps, interleaved=True)] * config.num_hidden_layers
    dense = [layer for layer in range(config.num_hidden_layers) if not _has_experts(config, layer)]
    return common.spec(config, common.blocks(config, attentions, experts, dense))


FAMILY = Family(
    "ernie4_5_moe",
    _describe,
    {
        **NAMES,
        **common.shared_expert_names("mlp.shared_experts"),
        "selection_bias": [
            ("mlp.moe_statics.e_score_correction_bias",),
            ("mlp.gate.moe_statics.e_score_correction_bias",),
        ],
    },
)
