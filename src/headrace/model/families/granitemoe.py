"""Granite MoE: constant factors on the embedding, attention, the residual branches and the logits."""

from typing import Any

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.core.part import Block, Part
from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.spec import Spec


def attention(config: Any, uses_rope: bool = True) -> Part:
    biased = config.attention_bias
    residual_scale = float(config.residual_multiplier)
    overrides = {"scale": config.attention_multiplier, "qkv_bias": biased, "out_bias": biased}
    return common.attention(config, config.rms_norm_eps, uses_rope, residual_scale=residual_scale, **overrides)


def experts(config: Any, shared: Part | None = None) -> Block:
    routing = RoutingConfig(config.num_experts_per_tok, True, scale=float(config.residual_multiplier))
    router = Router(experts=config.num_local_experts, config=routing)
    return common.routed(Norm("mlp_norm", config.rms_norm_eps), router, config.intermediate_size, shared)


def spec(config: Any, blocks: list[Block]) -> Spec:
    return common.spec(
        config,
        blocks,
        input_embedding=common.embedding(config, scale=float(config.embedding_multiplier)),
        output_head=common.head(config, config.rms_norm_eps, scale=1 / config.logits_scaling),
    )


def _describe(config: Any) -> Spec:
    return spec(config, [(attention(config), *experts(config))] * config.num_hidden_layers)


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
