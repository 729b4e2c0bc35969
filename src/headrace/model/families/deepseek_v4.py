"""DeepSeek-V4: hyper-connections (mHC), compressed attention, and hash routing."""

from dataclasses import replace
from typing import Any

from headrace.kernels.basic.swiglu import Activation
from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.core.part import Block, require
from headrace.model.core.rope import Rope
from headrace.model.families import common
from headrace.model.families.family import Family, Names, Spelling
from headrace.model.parts.compressed_attention import CompressedAttention
from headrace.model.parts.head import Head
from headrace.model.parts.hyper_connections import HcPost, HcPre
from headrace.model.parts.indexer import Indexer
from headrace.model.parts.mlp import SharedExpert
from headrace.model.parts.mtp import MtpInput
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.spec import Mtp, Spec

_ROPE_VARIANTS = ("default", "linear", "yarn", "llama3")
# transformers reads most of these and then ignores them.
_FIXED = {
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "attention_bias": False,
    "mlp_bias": False,
}
_POSITIVE = (
    "num_attention_heads",
    "sliding_window",
    "q_lora_rank",
    "qk_rope_head_dim",
    "o_groups",
    "o_lora_rank",
    "index_n_heads",
    "index_head_dim",
    "index_topk",
    "hc_sinkhorn_iters",
    "swiglu_limit",
)


def _check(config: Any) -> None:
    for name, value in _FIXED.items():
        if getattr(config, name) != value:
            raise ValueError(f"`{name}` must be {str(value).lower()} in this family.")
    for name in _POSITIVE:
        if getattr(config, name) <= 0:
            raise ValueError(f"`{name}` must be positive.")
    rotary = config.qk_rope_head_dim
    rotary_fits = rotary % 2 == 0 and rotary <= min(config.head_dim, config.index_head_dim)
    width = config.num_attention_heads * config.head_dim
    rules = {
        "`scoring_func` must be sqrtsoftplus or sigmoid": config.scoring_func in ("sqrtsoftplus", "sigmoid"),
        "`hc_mult` must be at least 2": config.hc_mult >= 2,
        "`compress_rates` must be positive": min(config.compress_rates.values()) > 0,
        "`o_groups` must divide the width of all heads": width % config.o_groups == 0,
        "`qk_rope_head_dim` must be even, and fit `head_dim` and `index_head_dim`": rotary_fits,
    }
    require(rules)


def _rope(config: Any, label: str) -> Rope:
    rope = Rope(config, config.qk_rope_head_dim, label)
    variant = rope.parameters["rope_type"]
    if variant not in _ROPE_VARIANTS:
        raise ValueError(f"this family lacks RoPE of type `{variant}`. Use one of {', '.join(_ROPE_VARIANTS)}.")
    if int(config.head_dim * rope.parameters.get("partial_rotary_factor", 1.0)) != rope.rotary_dim:
        raise ValueError(f"`partial_rotary_factor` in the `{label}` RoPE settings must be that of the model.")
    return rope


def _attentions(config: Any) -> dict[str, CompressedAttention]:
    """The attention of each of the `layer_types`. Those that compress have their own RoPE frequencies."""
    sliding = CompressedAttention(
        heads=config.num_attention_heads,
        head_dim=config.head_dim,
        q_lora_rank=config.q_lora_rank,
        out_groups=config.o_groups,
        out_rank=config.o_lora_rank,
        window=config.sliding_window,
        eps=config.rms_norm_eps,
        rope=_rope(config, "main"),
        hc_mult=config.hc_mult,
    )
    indexer = Indexer(config.index_n_heads, config.index_head_dim, config.index_topk)
    compressed = {
        kind: replace(
            sliding, rope=_rope(config, "compress"), compress_ratio=config.compress_rates[kind], indexer=ranked_by
        )
        for kind, ranked_by in (("compressed_sparse_attention", indexer), ("heavily_compressed_attention", None))
    }
    return {"sliding_attention": sliding, **compressed}


def _hc_pre(config: Any, name: str, final: bool = False) -> HcPre:
    return HcPre(
        name=name,
        hc_mult=config.hc_mult,
        norm_eps=config.rms_norm_eps,
        eps=config.hc_eps,
        sinkhorn_iters=config.hc_sinkhorn_iters,
        final=final,
    )


def _block(config: Any, attention: CompressedAttention, hashes: bool) -> Block:
    width = config.moe_intermediate_size
    activation = Activation(limit=float(config.swiglu_limit))
    routing = RoutingConfig(config.num_experts_per_tok, True, config.routed_scaling_factor, config.scoring_func)
    router = Router(experts=config.n_routed_experts, config=routing, chooses_by="table" if hashes else "expert_bias")
    norm = Norm("mlp_norm", config.rms_norm_eps, residual="ends")
    shared = SharedExpert(width=width, activation=activation, adds=False)
    return (
        _hc_pre(config, "attention"),
        attention,
        HcPost(name="attention", hc_mult=config.hc_mult),
        _hc_pre(config, "mlp"),
        *common.routed(norm, router, width, shared, activation=activation),
        HcPost(name="mlp", hc_mult=config.hc_mult),
    )


def _head(config: Any, name: str, norm: str) -> Head:
    return common.head(config, config.rms_norm_eps, norm=norm, before=_hc_pre(config, name, final=True))


def _describe(config: Any) -> Spec:
    _check(config)
    attentions = _attentions(config)
    blocks = [
        _block(config, attentions[kind], hashes=feed_forward == "hash_moe")
        for kind, feed_forward in zip(config.layer_types, config.mlp_layer_types, strict=True)
    ]
    # transformers drops the MTP layer's entry of `compress_ratios`, which is 0 as published.
    mtp_block = _block(config, attentions["sliding_attention"], hashes=False)
    mtp_input = MtpInput(eps=config.rms_norm_eps, hc_mult=config.hc_mult)
    return common.spec(
        config,
        blocks,
        input_embedding=common.embedding(config, hc_mult=config.hc_mult),
        output_head=_head(config, "head", "final_norm"),
        mtp=Mtp((mtp_input, *mtp_block), _head(config, "mtp", "mtp_norm")),
    )


def _each(*names: str) -> list[Spelling]:
    return [(name,) for name in names]


def _hc_names(prefix: str, *stems: str) -> Names:
    roles = {f"{prefix}_mix": "fn", f"{prefix}_mix_base": "base", f"{prefix}_mix_scale": "scale"}
    return {role: _each(*(stem + name for stem in stems)) for role, name in roles.items()}


def _compressor_names(role: str, saved: str, module: str) -> Names:
    return {
        role: [
            (f"{saved}.wkv.weight", f"{saved}.wgate.weight"),
            (f"{module}.kv_proj.weight", f"{module}.gate_proj.weight"),
        ],
        f"{role}_positions": _each(f"{saved}.ape", f"{module}.position_bias"),
        f"{role}_norm": _each(f"{saved}.norm.weight", f"{module}.kv_norm.weight"),
    }


# First as DeepSeek publishes them, then as `save_pretrained` writes them, and last as transformers has them in memory.
_NAMES: Names = {
    "layer": _each("layers.{n}.", "model.layers.{n}."),
    "mtp_layer": _each("mtp.0."),
    "embedding": _each("embed.weight", "model.embed_tokens.weight"),
    "final_norm": _each("norm.weight", "model.norm.weight"),
    "head": _each("head.weight", "lm_head.weight"),
    **_hc_names("head", "hc_head_", "model.hc_head.hc_"),
    **_hc_names("attention", "hc_attn_", "attn_hc."),
    **_hc_names("mlp", "hc_ffn_", "ffn_hc."),
    "attention_norm": _each("attn_norm.weight", "input_layernorm.weight"),
    "query_down": _each("attn.wq_a.weight", "self_attn.q_a_proj.weight"),
    "query_norm": _each("attn.q_norm.weight", "self_attn.q_a_norm.weight"),
    "query_up": _each("attn.wq_b.weight", "self_attn.q_b_proj.weight"),
    "key_value": _each("attn.wkv.weight", "self_attn.kv_proj.weight"),
    "key_value_norm": _each("attn.kv_norm.weight", "attn.norm.weight", "self_attn.kv_norm.weight"),
    "sinks": _each("attn.attn_sink", "self_attn.sinks"),
    "out_groups": _each("attn.wo_a.weight", "self_attn.o_a_proj.weight"),
    "out": _each("attn.wo_b.weight", "self_attn.o_b_proj.weight"),
    **_compressor_names("pool", "attn.compressor", "self_attn.compressor"),
    **_compressor_names("index_pool", "attn.indexer.compressor", "self_attn.compressor.indexer"),
    "index_query": _each("attn.indexer.wq_b.weight", "self_attn.compressor.indexer.q_b_proj.weight"),
    "index_heads": _each("attn.indexer.weights_proj.weight", "self_attn.compressor.indexer.scorer.weights_proj.weight"),
    "mlp_norm": _each("ffn_norm.weight", "post_attention_layernorm.weight"),
    "router": _each("ffn.gate.weight", "mlp.gate.weight"),
    "selection_bias": _each("ffn.gate.bias", "mlp.gate.e_score_correction_bias"),
    "hash_table": _each("ffn.gate.tid2eid", "mlp.gate.tid2eid"),
    "shared_fc1": [
        ("ffn.shared_experts.w1.weight", "ffn.shared_experts.w3.weight"),
        ("mlp.shared_experts.gate_proj.weight", "mlp.shared_experts.up_proj.weight"),
    ],
    "shared_fc2": _each("ffn.shared_experts.w2.weight", "mlp.shared_experts.down_proj.weight"),
    "fc1": [("ffn.experts.{e}.w1.weight", "ffn.experts.{e}.w3.weight"), ("mlp.experts.gate_up_proj",)],
    "fc2": _each("ffn.experts.{e}.w2.weight", "mlp.experts.down_proj"),
    # transformers has no MTP layer, so these are DeepSeek's.
    "mtp_embedding_norm": _each("enorm.weight"),
    "mtp_hidden_norm": _each("hnorm.weight"),
    "mtp_embedding_projection": _each("e_proj.weight"),
    "mtp_hidden_projection": _each("h_proj.weight"),
    "mtp_norm": _each("norm.weight"),
    "mtp_embedding": _each("emb.tok_emb.weight"),
    "mtp_head": _each("head.weight"),
    **_hc_names("mtp", "hc_head_"),
}

FAMILY = Family("deepseek_v4", _describe, _NAMES)
