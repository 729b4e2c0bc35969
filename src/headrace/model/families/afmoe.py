"""AFMoE (Trinity): a norm on each side of each branch, gated attention, and RoPE only within sliding windows."""

from typing import Any

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.core.part import Block, Part
from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.parts.mlp import Mlp, SharedExpert
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.parts.sandwich import PostNorm
from headrace.model.spec import Spec

_AS_IN_TRANSFORMERS = {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1}


def _attention(config: Any, window: int | None) -> Part:
    return common.attention(
        config,
        config.rms_norm_eps,
        uses_rope=window is not None,
        window=window,
        qk_norm="each head",
        own_gate="sigmoid",
        post_norm=True,
    )


def _experts(config: Any) -> Block:
    eps = config.rms_norm_eps
    width = config.moe_intermediate_size
    routing = RoutingConfig(config.num_experts_per_tok, normalize=True, scale=config.route_scale, scoring="sigmoid")
    router = Router(experts=config.num_experts, config=routing, chooses_by="expert_bias")
    shared = SharedExpert(width=width * config.num_shared_experts, adds=False)
    return (*common.routed(Norm("mlp_norm", eps, residual="aside"), router, width, shared), PostNorm(eps))


def _describe(config: Any) -> Spec:
    common.refuse_other_values(config, {"attention_bias": False})
    common.refuse_contradictions(config, _AS_IN_TRANSFORMERS)
    dense = (Mlp(width=config.intermediate_size, eps=config.rms_norm_eps, post_norm=True),)
    experts = _experts(config)
    blocks = [
        (_attention(config, window), *(dense if layer < config.num_dense_layers else experts))
        for layer, window in enumerate(common.windows(config))
    ]
    embedding = common.embedding(config, scale=config.hidden_size**0.5 if config.mup_enabled else 1.0)
    return common.spec(config, blocks, embedding)


FAMILY = Family(
    "afmoe",
    _describe,
    {
        **NAMES,
        **common.shared_expert_names("mlp.shared_experts"),
        "qkvg": [tuple(f"self_attn.{part}_proj.weight" for part in ("q", "k", "v", "gate"))],
        "attention_post_norm": [("post_attention_layernorm.weight",)],
        "mlp_norm": [("pre_mlp_layernorm.weight",)],
        "mlp_post_norm": [("post_mlp_layernorm.weight",)],
        "router": [("mlp.router.gate.weight",)],
        "selection_bias": [("mlp.expert_bias",)],
    },
)
