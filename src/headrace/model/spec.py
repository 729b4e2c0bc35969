"""The shape and the switches of a model, in terms that all families share."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Spec:
    config: Any  # the transformers config, which defines the RoPE variant
    vocab_size: int
    hidden_size: int
    layers: int
    norm_eps: float
    tied_head: bool
    pad_token: int | None  # Its embedding starts at zero and gets no gradient from the lookup.
    init_std: float

    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    windows: tuple[int | None, ...]  # for each layer
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    clip_qkv: float | None = None

    experts: int
    top_k: int
    expert_width: int
    normalize_gates: bool
    shared_expert_width: int | None = None
    dense_layers: frozenset[int] = frozenset()  # These have a plain MLP in place of experts.
    dense_width: int = 0

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def moe_layers(self) -> int:
        return self.layers - len(self.dense_layers)


@dataclass(frozen=True)
class Lora:
    """Adapters add (alpha / rank) * B @ A to frozen weights."""

    rank: int
    alpha: float
