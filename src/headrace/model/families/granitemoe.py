"""Granite MoE: constant factors on the embedding, attention, the residual branches and the logits."""

from typing import Any

from headrace.kernels.routing import Rule
from headrace.model.families import usual
from headrace.model.families.family import NAMES, Family
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    eps, biased, branch = config.rms_norm_eps, config.attention_bias, float(config.residual_multiplier)
    attention = usual.attention(
        config, eps, scale=config.attention_multiplier, qkv_bias=biased, out_bias=biased, residual_scale=branch
    )
    router = Router(experts=config.num_local_experts, rule=Rule(config.num_experts_per_tok, True, scale=branch))
    experts = usual.routed(Norm("mlp_norm", eps), router, config.intermediate_size)
    return usual.spec(
        config,
        [(attention, *experts)] * config.num_hidden_layers,
        first=usual.embedding(config, scale=float(config.embedding_multiplier)),
        last=usual.head(config, eps, scale=1 / config.logits_scaling),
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
