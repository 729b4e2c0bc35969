"""DeepSeek-V3.2: DeepSeek-V3's layers, in which an indexer chooses each query's keys."""

from typing import Any

from headrace.model.families import common, deepseek_v3
from headrace.model.families.family import Family
from headrace.model.parts.indexer import Indexer
from headrace.model.parts.sparse_mla import SparseLatentAttention
from headrace.model.spec import Spec

_LAYER_TYPES = ("indexed_attention", "deepseek_sparse_attention")  # The second is transformers 5.17's name.


def sparse_mla(config: Any, indexer_interleaved: bool) -> SparseLatentAttention:
    common.by_layer_type(config, dict.fromkeys(_LAYER_TYPES))
    common.refuse_other_values(config, {"mlp_bias": False})
    common.refuse_contradictions(config, {"rope_interleave": True, "indexer_rope_interleave": indexer_interleaved})
    for name in ("q_lora_rank", "index_n_heads", "index_topk"):
        if (getattr(config, name) or 0) < 1:
            raise ValueError(f"`{name}` must be positive.")
    if config.index_head_dim % 2 or config.index_head_dim < config.qk_rope_head_dim:
        raise ValueError("`index_head_dim` must be even, and at least `qk_rope_head_dim`.")
    indexer = Indexer(config.index_n_heads, config.index_head_dim, config.index_topk)
    return SparseLatentAttention(
        **vars(deepseek_v3.mla(config)), indexer=indexer, indexer_interleaved=indexer_interleaved
    )


def _describe(config: Any) -> Spec:
    common.refuse_contradictions(config, {"index_topk_freq": 1, "index_topk_pattern": None})
    attention = sparse_mla(config, indexer_interleaved=False)
    return deepseek_v3.deepseek_spec(config, attention, common.dense_layers(config))


FAMILY = Family(
    "deepseek_v32",
    _describe,
    {
        **deepseek_v3.FAMILY.names,
        "index_query": [("self_attn.indexer.wq_b.weight",)],
        "index_key": [("self_attn.indexer.wk.weight",)],
        "index_key_norm": [("self_attn.indexer.k_norm.weight",)],
        "index_key_norm_bias": [("self_attn.indexer.k_norm.bias",)],
        "index_heads": [("self_attn.indexer.weights_proj.weight",)],
    },
)
