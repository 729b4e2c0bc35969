"""GLM-5: DeepSeek-V3.2's layers. From GLM-5.2 on, most of them reuse an earlier layer's choice of keys."""

from dataclasses import replace
from typing import Any

from headrace.model.families import common, deepseek_v3, deepseek_v32
from headrace.model.families.family import Family
from headrace.model.spec import Spec


def _shared_layers(config: Any) -> list[int]:
    """The layers that have no indexer by `indexer_types`."""
    kinds = config.indexer_types
    if len(kinds) != config.num_hidden_layers or set(kinds) - {"full", "shared"} or "shared" in kinds[:1]:
        raise ValueError("`indexer_types` must say full or shared for each of the `num_hidden_layers`, and full first.")
    shared = [layer for layer, kind in enumerate(kinds) if kind == "shared"]
    # Servers read these, and transformers only where `indexer_types` is left out.
    if pattern := getattr(config, "index_topk_pattern", None):
        name = "index_topk_pattern"
        served = [layer for layer, kind in enumerate(pattern[: len(kinds)]) if kind in ("S", "shared")]
    elif period := getattr(config, "index_topk_freq", None):
        name = "index_topk_freq"
        offset = getattr(config, "index_skip_topk_offset", 2)
        served = [layer for layer in range(len(kinds)) if max(layer - offset + 1, 0) % period]
    else:
        return shared
    if served != shared:
        raise ValueError(f"By `{name}` the layers without an indexer are {served}, but by `indexer_types` {shared}.")
    return shared


def _describe(config: Any) -> Spec:
    attention = deepseek_v32.sparse_mla(config, indexer_interleaved=True)
    spec = deepseek_v3.deepseek_spec(config, attention, common.dense_layers(config))
    blocks = list(spec.blocks)
    for layer in _shared_layers(config):  # The MTP layer always has an indexer.
        blocks[layer] = (replace(attention, reuses_choice=True), *blocks[layer][1:])
    return replace(spec, blocks=tuple(blocks))


# Some checkpoints have an indexer in every layer, and servers skip those that are not used.
FAMILY = Family("glm_moe_dsa", _describe, {**deepseek_v32.FAMILY.names, "spare": [(".self_attn.indexer.",)]})
