"""LFM2-MoE: gated short convolutions between a few attention layers, and sigmoid routing with an expert bias."""

from typing import Any

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.core.part import Part
from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.parts.convolution import GatedConvolution
from headrace.model.parts.mlp import Mlp
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    eps = config.norm_eps
    mixers: dict[str, Part] = {
        "conv": GatedConvolution(kernel_size=config.conv_L_cache, eps=eps, biases=config.conv_bias),
        "full_attention": common.attention(config, eps, qk_norm="each head"),
    }
    routing = RoutingConfig(
        config.num_experts_per_tok, config.norm_topk_prob, config.routed_scaling_factor, "sigmoid", eps=1e-6
    )
    biased = config.use_expert_bias
    router = Router(experts=config.num_experts, config=routing, chooses_by="expert_bias" if biased else "scores")
    sparse = common.routed(Norm("mlp_norm", eps), router, config.moe_intermediate_size)
    dense = (Mlp(width=config.intermediate_size, eps=eps),)
    blocks = [
        (mixer, *(dense if layer < config.num_dense_layers else sparse))
        for layer, mixer in enumerate(common.by_layer_type(config, mixers))
    ]
    return common.spec(config, blocks, output_head=common.head(config, eps))


FAMILY = Family(
    "lfm2_moe",
    _describe,
    {
        **NAMES,
        "final_norm": [("model.embedding_norm.weight",)],
        "attention_norm": [("operator_norm.weight",)],
        "q_norm": [("self_attn.q_layernorm.weight",)],
        "k_norm": [("self_attn.k_layernorm.weight",)],
        "out": [("self_attn.out_proj.weight",)],
        "mixer_in": [("conv.in_proj.weight",)],
        "mixer_in_bias": [("conv.in_proj.bias",)],
        "taps": [("conv.conv.weight",)],
        "taps_bias": [("conv.conv.bias",)],
        "mixer_out": [("conv.out_proj.weight",)],
        "mixer_out_bias": [("conv.out_proj.bias",)],
        "mlp_norm": [("ffn_norm.weight",)],
        "dense_fc1": [("feed_forward.w1.weight", "feed_forward.w3.weight")],
        "dense_fc2": [("feed_forward.w2.weight",)],
        "router": [("feed_forward.gate.weight",)],
        "selection_bias": [("feed_forward.expert_bias",)],
        "fc1": [
            ("feed_forward.experts.{e}.w1.weight", "feed_forward.experts.{e}.w3.weight"),
            ("feed_forward.experts.gate_up_proj",),
        ],
        "fc2": [("feed_forward.experts.{e}.w2.weight",), ("feed_forward.experts.down_proj",)],
    },
)
