"""Qwen4: Qwen3.5's layers between gated residual streams, with an indexer over groups of keys and n-gram embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.core.part import Block, require
from headrace.model.families import common
from headrace.model.families.family import TEXT_MODULE, Family, Names, under, wrapper
from headrace.model.families.qwen3_5_moe import HYBRID_NAMES, hybrid_mixers
from headrace.model.families.vision import qwen_vision
from headrace.model.parts.experts import Experts
from headrace.model.parts.gated_residual import ReadStreams, WriteStreams
from headrace.model.parts.group_indexer import GroupIndexer
from headrace.model.parts.indexed_attention import IndexedAttention
from headrace.model.parts.indexer import Indexer
from headrace.model.parts.mlp import SharedExpert
from headrace.model.parts.ngram_embedding import NgramEmbedding
from headrace.model.parts.ngram_gate import NgramGate
from headrace.model.parts.router import Router
from headrace.model.spec import Spec

SINCE = "5.26"


def read_streams(config: Any, name: str, **settings: Any) -> ReadStreams:
    return ReadStreams(name=name, count=config.hc_count, rank=config.hc_lowrank, eps=config.rms_norm_eps, **settings)


def _mixers(config: Any) -> list[Block]:
    require({"`indexer_budget` and the indexer's sizes must be set": config.indexer_budget is not None})
    require({"`indexer_head_dim` must be even": config.indexer_head_dim % 2 == 0})
    delta, attention = hybrid_mixers(config)
    assert attention.rope is not None
    group = config.indexer_compress_ratio
    sizes = Indexer(config.indexer_n_heads, config.indexer_head_dim, config.indexer_budget // group)
    indexer = GroupIndexer(indexer=sizes, group=group, eps=config.rms_norm_eps, rope=attention.rope)
    indexed = (indexer, IndexedAttention(**vars(replace(attention, bare=True)), indexer=indexer))
    known: dict[str, Block] = {
        "linear_attention": (replace(delta, bare=True, sigmoid_gate=config.output_gate_type == "sigmoid"),),
        "indexed_attention": indexed,
        "qwen_sparse_attention": indexed,  # as transformers 5.17 calls it
    }
    return common.by_layer_type(config, known)


def _ngrams(config: Any, layer: int) -> Block:
    layers = getattr(config, "ple_layer_ids", ())  # They count from 1.
    if layer + 1 not in layers:
        return ()
    require({"`vocab_size` must be below 2 ** 24": config.vocab_size < 1 << 24})
    embedding = NgramEmbedding(
        longest=config.ngram_size,
        heads_per_length=config.heads_per_ngram,
        width=config.ple_embed_dim,
        end_token=config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id,
        number=layers.index(layer + 1),
        seed=config.seed,
        least_size=config.ngram_vocab_size_base,
        row_multiple=config.make_ngram_vocab_size_divisible_by,
        stored_parts=config.split_ngram_parts,
    )
    gate = NgramGate(
        width=config.ple_embed_dim,
        streams=config.hc_count,
        kernel_size=config.ple_conv_kernel_size,
        dilation=config.ngram_size,
        eps=config.rms_norm_eps,
    )
    return embedding, gate


def gated_residual_spec(config: Any, feed_forward: Block) -> Spec:
    """The spec of a Qwen4. `feed_forward` begins by reading the streams."""
    count = config.hc_count
    blocks = [
        (
            *_ngrams(config, layer),
            read_streams(config, "attention"),
            *mixer,
            WriteStreams(name="attention", count=count),
            *feed_forward,
            WriteStreams(name="mlp", count=count),
        )
        for layer, mixer in enumerate(_mixers(config))
    ]
    head = common.head(config, config.rms_norm_eps, norm=None, before=read_streams(config, "head", final=True))
    return replace(common.spec(config, blocks, common.embedding(config, hc_mult=count), head), centred_norms=True)


def _describe(config: Any) -> Spec:
    top_k = config.num_experts_per_tok
    experts = (
        read_streams(config, "mlp", result="normed"),
        Router(experts=config.num_experts, config=RoutingConfig(top_k, config.norm_topk_prob, 1.0)),
        SharedExpert(width=config.shared_expert_intermediate_size, gated=True, adds=False),
        Experts(count=config.num_experts, top_k=top_k, width=config.moe_intermediate_size),
    )
    return gated_residual_spec(config, experts)


def _stream_names(name: str, modules: Sequence[str], *more_down: str) -> Names:
    tensors = {"norm": ["hc_norm"], "down": ["input_mix_weight_down", *more_down], "up": ["input_mix_weight_up"]}
    return {
        f"{name}_streams_{role}": [tuple(f"{module}.{x}.weight" for x in own) for module in modules]
        for role, own in tensors.items()
    }


_TABLE = "ple.ple_embedding."
_LAYER_NAMES: Names = {
    **{role: known for role, known in HYBRID_NAMES.items() if not role.startswith("mtp_")},
    **_stream_names("attention", ["attn_hyper_connection"], "block_inject_weight"),
    **_stream_names("mlp", ["mlp_hyper_connection"], "block_inject_weight"),
    "index_qk": [("self_attn.indexer.index_qk_proj.weight",)],
    "index_q_norm": [("self_attn.indexer.q_layernorm.weight",)],
    "index_k_norm": [("self_attn.indexer.k_layernorm.weight",)],
    "ngram_table": [(_TABLE + "ngram_embedding.shard_{e}.weight",), (_TABLE + "ngram_embedding.weight",)],
    "ngram_multipliers": [(_TABLE + "layer_multipliers",)],
    "ngram_sizes": [(_TABLE + "ngram_heads_vocab_sizes",)],
    "ngram_offsets": [(_TABLE + "ngram_heads_offsets",)],
    "ngram_key_value": [("ple.key_proj.weight", "ple.value_proj.weight")],
    **{f"ngram_{x}_norm": [(f"ple.norm_{x}.weight",)] for x in ("key", "query", "conv")},
    "ngram_taps": [("ple.conv1d.weight",)],
}


def _names(bodies: Sequence[str]) -> Names:
    return {**under(_LAYER_NAMES, bodies), **_stream_names("head", [x + "hyper_connection_mixer" for x in bodies])}


def family_and_wrapper(
    model_type: str, describe: Callable[[Any], Spec] = _describe, since: str | None = SINCE
) -> tuple[Family, Family]:
    # A text model that transformers took out of its wrapper is saved under the wrapper's names.
    text = Family(f"{model_type}_text", describe, _names(["model.", TEXT_MODULE, "model."]), since=since)
    return text, wrapper(model_type, text, names=_names([TEXT_MODULE]), since=since, vision=qwen_vision)


FAMILY, WRAPPER = family_and_wrapper("qwen4_moe")
