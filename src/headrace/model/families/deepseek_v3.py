"""DeepSeek-V3 and Moonlight: MLA, sigmoid routing within the best groups of experts, and shared experts."""

import math
from collections.abc import Container
from typing import Any

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.core.part import Part
from headrace.model.core.rope import Rope
from headrace.model.families import common
from headrace.model.families.family import NAMES, Family, Names
from headrace.model.parts.mla import MultiLatentAttention
from headrace.model.parts.mlp import Mlp, SharedExpert
from headrace.model.parts.mtp import MtpInput
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.spec import Mtp, Spec

# Settings of the models' own code. transformers, which reads the export, behaves as if they had these values.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}

DEEPSEEK_NAMES: Names = {
    **NAMES,
    "selection_bias": [("mlp.gate.e_score_correction_bias",)],
    "shared_fc1": [("mlp.shared_experts.gate_proj.weight", "mlp.shared_experts.up_proj.weight")],
    "shared_fc2": [("mlp.shared_experts.down_proj.weight",)],
    "mtp_embedding_norm": [("enorm.weight",)],
    "mtp_hidden_norm": [("hnorm.weight",)],
    "mtp_projection": [("eh_proj.weight",)],
    "mtp_norm": [("shared_head.norm.weight",)],
    # The MTP layer's copies of the weights that it shares.
    "mtp_embedding": [("embed_tokens.weight",)],
    "mtp_head": [("shared_head.head.weight",)],
}


def sigmoid_router(config: Any) -> Router:
    routing = RoutingConfig(
        config.num_experts_per_tok,
        normalize=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        scoring="sigmoid",
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
    )
    return Router(experts=config.n_routed_experts, config=routing, chooses_by="expert_bias")


def deepseek_spec(config: Any, attention: Part, dense_layers: Container[int]) -> Spec:
    """The spec around that attention, with the feed-forward parts and MTP that GLM shares."""
    common.refuse_other_values(config, _FIXED)
    eps = config.rms_norm_eps
    width = config.moe_intermediate_size
    router = sigmoid_router(config)
    shared = SharedExpert(width=width * config.n_shared_experts)
    sparse = (attention, *common.routed(Norm("mlp_norm", eps), router, width, shared))
    dense = (attention, Mlp(width=config.intermediate_size, eps=eps))
    blocks = [dense if layer in dense_layers else sparse for layer in range(config.num_hidden_layers)]
    return common.spec(config, blocks, mtp=Mtp((MtpInput(eps=eps), *sparse), common.head(config, eps, norm="mtp_norm")))


def _yarn_mscale(rope: dict[str, Any]) -> float:
    """YaRN's factor on the attention logits. It applies to the whole head, and so is not part of cos and sin."""
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2


def mla(config: Any) -> MultiLatentAttention:
    if config.num_key_value_heads != config.num_attention_heads:
        raise ValueError("`num_key_value_heads` must equal `num_attention_heads` in latent attention.")
    if config.head_dim != config.qk_rope_head_dim:
        raise ValueError("`head_dim` must equal `qk_rope_head_dim`, or be left out.")
    if config.q_lora_rank is not None and config.q_lora_rank < 1:
        raise ValueError("`q_lora_rank` must be positive, or null.")
    for name in ("kv_lora_rank", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"):
        if (getattr(config, name) or 0) < 1:
            raise ValueError(f"`{name}` must be positive.")
    head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    return MultiLatentAttention(
        heads=config.num_attention_heads,
        head_dim=head_dim,
        value_dim=config.v_head_dim,
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank,
        scale=head_dim**-0.5 * _yarn_mscale(config.rope_parameters),
        eps=config.rms_norm_eps,
        rope=Rope(config, config.qk_rope_head_dim),
        interleaved=bool(getattr(config, "rope_interleave", True)),
        biases=config.attention_bias,
    )


def _describe(config: Any) -> Spec:
    return deepseek_spec(config, mla(config), range(config.first_k_dense_replace))


FAMILY = Family(
    "deepseek_v3",
    _describe,
    {
        **DEEPSEEK_NAMES,
        "q": [("self_attn.q_proj.weight",)],
        "q_down": [("self_attn.q_a_proj.weight",)],
        "q_down_bias": [("self_attn.q_a_proj.bias",)],
        "q_latent_norm": [("self_attn.q_a_layernorm.weight",)],
        "q_up": [("self_attn.q_b_proj.weight",)],
        "kv_down": [("self_attn.kv_a_proj_with_mqa.weight",)],
        "kv_down_bias": [("self_attn.kv_a_proj_with_mqa.bias",)],
        "kv_latent_norm": [("self_attn.kv_a_layernorm.weight",)],
        "kv_up": [("self_attn.kv_b_proj.weight",)],
    },
)
