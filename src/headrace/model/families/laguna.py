"""Laguna: attention with softplus gates, whose heads and RoPE differ by layer, and sigmoid routing with a bias."""

from typing import Any

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.core.part import Part
from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.parts.mlp import SharedExpert
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.spec import Spec

_GATES = {True: "softplus per head", "per-head": "softplus per head", "per-element": "softplus"}
_AS_IN_TRANSFORMERS = {"norm_topk_prob": True, "decoder_sparse_step": 1, "swa_attention_sink_enabled": False}


def _attention(config: Any, layer: int, window: int | None) -> Part:
    return common.attention(
        config,
        config.rms_norm_eps,
        heads=config.num_attention_heads_per_layer[layer],
        rope=common.partial_rope(config, config.layer_types[layer]),
        window=window,
        qk_norm="each head",
        own_gate=_GATES[config.gating],
    )


def _describe(config: Any) -> Spec:
    dense = common.dense_layers(config)
    common.refuse_other_values(config, {"attention_bias": False, "moe_router_logit_softcapping": 0})
    common.refuse_contradictions(config, _AS_IN_TRANSFORMERS | {"mlp_only_layers": dense})
    if getattr(config, "swa_rope_parameters", None):
        common.refuse_contradictions(config, {"swa_rope_parameters": config.rope_parameters.get("sliding_attention")})
    if config.gating not in _GATES:
        raise ValueError(f"`gating` is {config.gating}, and must be true, per-head or per-element.")
    routing = RoutingConfig(config.num_experts_per_tok, True, config.moe_routed_scaling_factor, "sigmoid")
    router = Router(experts=config.num_experts, config=routing, chooses_by="expert_bias")
    shared = SharedExpert(width=config.shared_expert_intermediate_size)
    experts = common.routed(Norm("mlp_norm", config.rms_norm_eps), router, config.moe_intermediate_size, shared)
    attentions = [_attention(config, layer, window) for layer, window in enumerate(common.windows(config))]
    return common.spec(config, common.blocks(config, attentions, experts, dense))


FAMILY = Family(
    "laguna",
    _describe,
    {
        **NAMES,
        **common.shared_expert_names("mlp.shared_expert", "mlp.shared_experts"),
        "qkvg": [tuple(f"self_attn.{part}_proj.weight" for part in "qkvg")],
        "selection_bias": [("mlp.experts.e_score_correction_bias",), ("mlp.gate.e_score_correction_bias",)],
    },
)
