"""What defines a family, and the config fields and tensor names that most families share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.model.spec import Spec

Spelling = tuple[str, ...]
"""The tensors on disk that make up one weight: one for all of it, or one for each of its parts.

A layer's names leave out `model.layers.N.`. Names with `{e}` are repeated for each expert.
"""

Names = Mapping[str, Sequence[Spelling]]
"""The spellings of each role that transformers loads. The family's models are published in the first.

"layer" and "mtp_layer", where a family has them, list the prefixes of layers, with `{n}` for the number.
"""


@dataclass(frozen=True)
class Family:
    model_type: str
    describe: Callable[[Any], Spec]  # from the transformers config
    names: Names


NAMES: Names = {
    "embedding": [("model.embed_tokens.weight",)],
    "final_norm": [("model.norm.weight",)],
    "head": [("lm_head.weight",)],
    "attention_norm": [("input_layernorm.weight",)],
    "qkv": [tuple(f"self_attn.{part}_proj.weight" for part in "qkv")],
    "qkv_bias": [tuple(f"self_attn.{part}_proj.bias" for part in "qkv")],
    "q_norm": [("self_attn.q_norm.weight",)],
    "k_norm": [("self_attn.k_norm.weight",)],
    "sinks": [("self_attn.sinks",)],
    "out": [("self_attn.o_proj.weight",)],
    "out_bias": [("self_attn.o_proj.bias",)],
    "mlp_norm": [("post_attention_layernorm.weight",)],
    "dense_fc1": [("mlp.gate_proj.weight", "mlp.up_proj.weight")],
    "dense_fc2": [("mlp.down_proj.weight",)],
    "router": [("mlp.gate.weight",)],
    "fc1": [("mlp.experts.{e}.gate_proj.weight", "mlp.experts.{e}.up_proj.weight"), ("mlp.experts.gate_up_proj",)],
    "fc2": [("mlp.experts.{e}.down_proj.weight",), ("mlp.experts.down_proj",)],
}


def make_spec(config: Any, **particular: Any) -> Spec:
    """The spec of a config, given the fields that are particular to its family. None leaves a field at its default."""
    # Set on the config too, because the RoPE variants of transformers fail on a `head_dim` of None.
    config.head_dim = head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    pad = config.pad_token_id
    common = {
        "config": config,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "layers": config.num_hidden_layers,
        "norm_eps": config.rms_norm_eps,
        "tied_head": config.tie_word_embeddings,
        "pad_token": pad + config.vocab_size if pad is not None and pad < 0 else pad,
        "init_std": config.initializer_range,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads or config.num_attention_heads,
        "head_dim": head_dim,
        "attention_scale": head_dim**-0.5,
        "windows": (None,) * config.num_hidden_layers,
        "top_k": config.num_experts_per_tok,
    }
    return Spec(**common | {name: value for name, value in particular.items() if value is not None})
