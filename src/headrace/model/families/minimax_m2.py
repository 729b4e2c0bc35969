"""MiniMax-M2: one norm over all heads of q and one over those of k, RoPE on part of a head, and sigmoid routing."""

from typing import Any

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.families import common, mixtral
from headrace.model.families.family import Family
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.spec import Spec

# Settings of the model's own code. transformers, which reads the export, behaves as if they had these values.
_FIXED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
    "sliding_window": None,
}


def _follow_rotary_dim(config: Any) -> None:
    """Sets `partial_rotary_factor` from `rotary_dim`. Published configs have only that, which transformers 5.17
    ignores.
    """
    rotary_dim = getattr(config, "rotary_dim", None)
    if rotary_dim is None:
        return
    factor = config.rope_parameters.setdefault("partial_rotary_factor", rotary_dim / config.head_dim)
    if int(factor * config.head_dim) != rotary_dim:
        raise ValueError(f"`rotary_dim` is {rotary_dim}, but `partial_rotary_factor` is {factor} of {config.head_dim}.")


def _describe(config: Any) -> Spec:
    common.refuse_other_values(config, _FIXED)
    if any(kind != 1 for kind in getattr(config, "attn_type_list", None) or ()):
        raise ValueError("`attn_type_list` must hold only 1, which is full attention.")
    _follow_rotary_dim(config)
    eps = config.rms_norm_eps
    attention = common.attention(config, eps, rope=common.partial_rope(config), qk_norm="all heads")
    routing = RoutingConfig(config.num_experts_per_tok, normalize=True, scale=1.0, scoring="sigmoid")
    router = Router(experts=config.num_local_experts, config=routing, chooses_by="expert_bias")
    experts = common.routed(Norm("mlp_norm", eps), router, config.intermediate_size)
    return common.spec(config, [(attention, *experts)] * config.num_hidden_layers)


FAMILY = Family(
    "minimax_m2",
    _describe,
    {
        **mixtral.FAMILY.names,
        "selection_bias": [("block_sparse_moe.e_score_correction_bias",), ("mlp.e_score_correction_bias",)],
        # These tell an MTP layer, which is never trained, from an ordinary layer that the config leaves out.
        "mtp_embedding_norm": [("enorm.weight",)],
        "mtp_projection": [("eh_proj.weight",)],
    },
)
