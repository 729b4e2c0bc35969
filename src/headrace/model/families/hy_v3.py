"""Hunyuan 3 (Hy3): Qwen3's attention, sigmoid routing with an expert bias, and shared experts."""

from typing import Any

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.parts.mlp import SharedExpert
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.spec import Spec

_ALWAYS_ON = ("qk_norm", "route_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias")


def _describe(config: Any) -> Spec:
    eps = config.rms_norm_eps
    width = config.moe_intermediate_size
    common.refuse_other_values(config, {"mlp_bias": False})
    common.refuse_contradictions(config, dict.fromkeys(_ALWAYS_ON, True) | {"expert_hidden_dim": width})
    if not config.num_shared_experts:  # transformers would build one as wide as a dense layer's MLP.
        raise ValueError("`num_shared_experts` must be positive.")
    routing = RoutingConfig(config.num_experts_per_tok, True, config.router_scaling_factor, "sigmoid")
    router = Router(experts=config.num_experts, config=routing, chooses_by="expert_bias")
    experts = common.routed(Norm("mlp_norm", eps), router, width, SharedExpert(width=width * config.num_shared_experts))
    biased = config.attention_bias
    attention = common.attention(config, eps, qk_norm="each head", qkv_bias=biased, out_bias=biased)
    blocks = common.blocks(config, [attention] * config.num_hidden_layers, experts, common.dense_layers(config))
    return common.spec(config, blocks)


FAMILY = Family(
    "hy_v3",
    _describe,
    {
        **NAMES,
        **common.shared_expert_names("mlp.shared_mlp", "mlp.shared_experts"),
        "router": [("mlp.router.gate.weight",), ("mlp.gate.weight",)],
        "selection_bias": [("mlp.expert_bias",), ("mlp.e_score_correction_bias",)],
        # These tell an MTP layer, which is never trained, from an ordinary layer that the config leaves out.
        "mtp_embedding_norm": [("enorm.weight",)],
        "mtp_projection": [("eh_proj.weight",)],
    },
)
