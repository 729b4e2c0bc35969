"""gpt-oss: attention sinks, a window in every other layer, biases throughout, and experts of its own form."""

from typing import Any

from headrace.kernels.basic.swiglu import Activation
from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.spec import Spec

_ACTIVATION = Activation(limit=7.0, slope=1.702, shift=1.0, interleaved=True)


def _describe(config: Any) -> Spec:
    # Not every reader of an export looks at these, so another value would give each its own model.
    for name, value in (("swiglu_limit", _ACTIVATION.limit), ("swiglu_alpha", _ACTIVATION.slope)):
        if getattr(config, name, value) != value:
            raise ValueError(f"`{name}` is {getattr(config, name)}, but this family's activation needs {value}.")
    eps = config.rms_norm_eps
    biased = config.attention_bias
    router = Router(
        experts=config.num_local_experts, config=RoutingConfig(config.num_experts_per_tok, True, 1.0), bias=True
    )
    experts = common.routed(
        Norm("mlp_norm", eps), router, config.intermediate_size, activation=_ACTIVATION, biases=True, transposed=True
    )
    blocks = [
        (common.attention(config, eps, window=window, sinks=True, qkv_bias=biased, out_bias=biased), *experts)
        for window in common.windows(config)
    ]
    return common.spec(config, blocks)


FAMILY = Family(
    "gpt_oss",
    _describe,
    {
        **NAMES,
        "sinks": [("self_attn.sinks",)],
        "router": [("mlp.router.weight",)],
        "router_bias": [("mlp.router.bias",)],
        "fc1": [("mlp.experts.gate_up_proj",)],
        "fc1_bias": [("mlp.experts.gate_up_proj_bias",)],
        "fc2": [("mlp.experts.down_proj",)],
        "fc2_bias": [("mlp.experts.down_proj_bias",)],
    },
)
