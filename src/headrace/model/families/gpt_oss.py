"""gpt-oss: attention sinks, a window in every other layer, biases throughout, and experts of its own form."""

from typing import Any

from headrace.model.families.family import NAMES, Family, make_spec
from headrace.model.spec import Spec

_LIMIT = 7.0


def _describe(config: Any) -> Spec:
    if unknown := set(config.layer_types) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"`layer_types` holds {min(unknown)}, which this family lacks.")
    # Not every reader of an export looks at these, so another value would give each its own model.
    for name, value in (("swiglu_limit", _LIMIT), ("swiglu_alpha", 1.702)):
        if getattr(config, name, value) != value:
            raise ValueError(f"`{name}` is {getattr(config, name)}, but this family's activation needs {value}.")
    return make_spec(
        config,
        windows=tuple((config.sliding_window or 0) if x == "sliding_attention" else None for x in config.layer_types),
        sinks=True,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        experts=config.num_local_experts,
        expert_width=config.intermediate_size,
        normalize_gates=True,
        router_bias=True,
        expert_bias=True,
        gpt_oss_experts=True,
        swiglu_limit=_LIMIT,
    )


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
