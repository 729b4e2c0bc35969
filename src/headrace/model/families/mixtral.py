"""Mixtral: top-k weights that always sum to one, and experts named w1 (gate), w3 (up) and w2 (down)."""

from typing import Any

from headrace.model.families import common
from headrace.model.families.family import NAMES, Family
from headrace.model.spec import Spec


def _describe(config: Any) -> Spec:
    attention = common.attention(config, config.rms_norm_eps, window=config.sliding_window)
    experts = common.softmax_routed(config, config.num_local_experts, config.intermediate_size, normalize=True)
    return common.spec(config, [(attention, *experts)] * config.num_hidden_layers)


FAMILY = Family(
    "mixtral",
    _describe,
    {
        **NAMES,
        "router": [("block_sparse_moe.gate.weight",), ("mlp.gate.weight",)],
        "fc1": [
            ("block_sparse_moe.experts.{e}.w1.weight", "block_sparse_moe.experts.{e}.w3.weight"),
            ("mlp.experts.{e}.w1.weight", "mlp.experts.{e}.w3.weight"),
            ("block_sparse_moe.experts.gate_up_proj",),
            ("mlp.experts.gate_up_proj",),
        ],
        "fc2": [
            ("block_sparse_moe.experts.{e}.w2.weight",),
            ("mlp.experts.{e}.w2.weight",),
            ("block_sparse_moe.experts.down_proj",),
            ("mlp.experts.down_proj",),
        ],
    },
)
