"""Gemma 4: a norm on each side of each branch, GELU experts beside a dense MLP, and global layers with wider heads."""

from typing import Any

from headrace.kernels.basic.swiglu import Activation
from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.core.part import Block, Part
from headrace.model.core.rope import Rope
from headrace.model.families import common
from headrace.model.families.family import NAMES, Family, wrapper
from headrace.model.families.vision import gemma_vision
from headrace.model.parts.attention import Attention
from headrace.model.parts.experts import Experts
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.parts.sandwich import ExpertScales, SandwichMlp
from headrace.model.spec import Spec

_GELU = Activation(kind="gelu")


def _attention(config: Any, layer: int, window: int | None) -> Part:
    layer_config = config.per_layer_config[layer]
    biased = config.attention_bias
    return Attention(
        heads=config.num_attention_heads,
        kv_heads=layer_config.num_key_value_heads,
        head_dim=layer_config.head_dim,
        scale=1.0,
        eps=config.rms_norm_eps,
        rope=Rope(layer_config, layer_config.head_dim, config.layer_types[layer]),
        window=window,
        qkv_bias=biased,
        out_bias=biased,
        qk_norm="each head",
        value_norm=True,
        keys_are_values=config.attention_k_eq_v and window is None,
        post_norm=True,
    )


def _experts(config: Any) -> Block:
    eps = config.rms_norm_eps
    count = config.num_experts
    top_k = config.top_k_experts
    return (
        Norm("router_norm", eps, within="router"),
        Router(experts=count, config=RoutingConfig(top_k, True, 1.0), logit_scale=config.hidden_size**-0.5),
        ExpertScales(count),
        Norm("experts_norm", eps, residual="aside"),
        Experts(count=count, top_k=top_k, width=config.moe_intermediate_size, activation=_GELU),
    )


def _describe(config: Any) -> Spec:
    for name in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if getattr(config, name):
            raise ValueError(
                f"`{name}` is {getattr(config, name)}, as in the E2B and E4B models, and only 0 is supported."
            )
    if config.hidden_activation != "gelu_pytorch_tanh":
        raise ValueError(f"`hidden_activation` is {config.hidden_activation}, and only gelu_pytorch_tanh is supported.")
    if config.use_bidirectional_attention == "all":
        raise ValueError("`use_bidirectional_attention` is `all`, so every token would see its own target.")
    eps = config.rms_norm_eps
    routed = config.enable_moe_block
    mlp = SandwichMlp(width=config.intermediate_size, eps=eps, activation=_GELU, beside_experts=routed)
    rest = (*_experts(config), mlp) if routed else (mlp,)
    return common.spec(
        config,
        [(_attention(config, layer, window), *rest) for layer, window in enumerate(common.windows(config))],
        input_embedding=common.embedding(config, scale=config.hidden_size**0.5, rounds_scale=True),
        output_head=common.head(config, eps, cap=config.final_logit_softcapping),
    )


FAMILY = Family(
    "gemma4_text",
    _describe,
    {
        **NAMES,
        "qk": [("self_attn.q_proj.weight", "self_attn.k_proj.weight")],
        "qk_bias": [("self_attn.q_proj.bias", "self_attn.k_proj.bias")],
        "attention_post_norm": [("post_attention_layernorm.weight",)],
        "mlp_norm": [("pre_feedforward_layernorm.weight",)],
        "mlp_post_norm": [("post_feedforward_layernorm.weight",)],
        "dense_post_norm": [("post_feedforward_layernorm_1.weight",)],
        "experts_norm": [("pre_feedforward_layernorm_2.weight",)],
        "experts_post_norm": [("post_feedforward_layernorm_2.weight",)],
        "layer_scale": [("layer_scalar",)],
        "router_norm": [("router.scale",)],
        "router": [("router.proj.weight",)],
        "expert_scales": [("router.per_expert_scale",)],
        "fc1": [("experts.gate_up_proj",)],
        "fc2": [("experts.down_proj",)],
    },
)
WRAPPER = wrapper("gemma4", FAMILY, vision=gemma_vision)
