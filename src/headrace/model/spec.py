"""The shape and the switches of a model, in terms that all families share."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Attention whose queries, keys and values come through narrow projections. `Spec.head_dim` is that of q and k."""

    query_rank: int | None  # None projects the queries directly.
    key_value_rank: int
    value_dim: int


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
    rotary_dim: int | None = None  # where RoPE turns only a part of each head
    interleaved_rope: bool = False  # It pairs neighbours, not halves.
    sinks: bool = False  # Each head has a learnt logit that takes part in the softmax, and has no value.
    latent: Latent | None = None

    experts: int
    top_k: int
    expert_width: int
    normalize_gates: bool
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    gate_scale: float = 1.0
    expert_groups: int = 1
    top_groups: int = 1  # A token's experts come from so many groups.
    selection_bias: bool = False  # It is added to the scores for choosing, and not to the gates. No gradient moves it.
    hash_layers: frozenset[int] = frozenset()  # In these, a table gives each token id its experts.
    router_bias: bool = False  # that of the router's linear layer
    expert_bias: bool = False
    # Experts as gpt-oss has them: stored as [E, in, out] with gate and up interleaved, and with its own activation.
    gpt_oss_experts: bool = False
    swiglu_limit: float | None = None
    shared_expert_width: int | None = None
    shared_expert_gate: bool = True
    dense_layers: frozenset[int] = frozenset()  # These have a plain MLP in place of experts.
    dense_width: int = 0

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    streams: int = 1  # of the residual, which is [T, streams * H] between blocks
    architecture: Any = None  # a subclass of `build.Architecture`, where blocks are not put together as usual

    has_mtp: bool = False  # Whether the family defines a layer for multi-token prediction,
    mtp_loss_weight: float = 0.0  # and whether this run trains it. It has the number `layers`.

    @property
    def all_layers(self) -> int:
        return self.layers + bool(self.mtp_loss_weight)

    @property
    def moe_layers(self) -> int:
        return self.layers - len(self.dense_layers)


@dataclass(frozen=True)
class Lora:
    """Adapters add (alpha / rank) * B @ A to frozen weights."""

    rank: int
    alpha: float
