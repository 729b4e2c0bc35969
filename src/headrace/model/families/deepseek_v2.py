"""DeepSeek-V2 and V2-Lite: MLA, shared experts, and softmax routing, perhaps within the groups of the best experts."""

from typing import Any

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.core.part import Part
from headrace.model.families import common, deepseek_v3
from headrace.model.families.family import Family
from headrace.model.parts.mlp import SharedExpert
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.spec import Spec

_AS_IN_TRANSFORMERS = {"scoring_func": "softmax", "norm_topk_prob": False, "moe_layer_freq": 1, "rope_interleave": True}


def softmax_spec(config: Any, attention: Part, routing: RoutingConfig) -> Spec:
    """The spec around that attention, with DeepSeek's layers of experts, but neither an expert bias nor MTP."""
    width = config.moe_intermediate_size
    router = Router(experts=config.n_routed_experts, config=routing)
    shared = SharedExpert(width=width * config.n_shared_experts)
    experts = common.routed(Norm("mlp_norm", config.rms_norm_eps), router, width, shared)
    attentions = [attention] * config.num_hidden_layers
    return common.spec(config, common.blocks(config, attentions, experts, range(config.first_k_dense_replace)))


def _describe(config: Any) -> Spec:
    common.refuse_other_values(config, {"mlp_bias": False})
    common.refuse_contradictions(config, _AS_IN_TRANSFORMERS)
    routing = RoutingConfig(config.num_experts_per_tok or 0, normalize=False, scale=config.routed_scaling_factor)
    if config.topk_method == "group_limited_greedy":
        routing = routing._replace(groups=config.n_group or 0, top_groups=config.topk_group or 0, group_best=1)
    elif config.topk_method == "greedy":  # Servers limit the groups all the same.
        common.refuse_contradictions(config, {"topk_group": config.n_group})
    else:
        raise ValueError(f"`topk_method` is {config.topk_method}, and must be greedy or group_limited_greedy.")
    return softmax_spec(config, deepseek_v3.mla(config), routing)


FAMILY = Family(
    "deepseek_v2",
    _describe,
    {role: known for role, known in deepseek_v3.FAMILY.names.items() if not role.startswith("mtp_")},
)
