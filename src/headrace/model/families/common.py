"""Parts as most families configure them. Keywords override what differs in one."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.core.part import Block, Part
from headrace.model.core.rope import Rope
from headrace.model.parts.attention import Attention
from headrace.model.parts.embedding import Embedding
from headrace.model.parts.experts import Experts
from headrace.model.parts.head import Head
from headrace.model.parts.norm import Norm
from headrace.model.parts.router import Router
from headrace.model.spec import Mtp, Spec

T = TypeVar("T")


def head_dim(config: Any) -> int:
    # Set on the config too, because the RoPE variants of transformers fail on a `head_dim` of None.
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(config.head_dim)


def refuse_other_values(config: Any, fixed: Mapping[str, Any]) -> None:
    for name, value in fixed.items():
        if getattr(config, name, value) != value:
            raise ValueError(f"`{name}` is {getattr(config, name)}, and only {value} is supported.")


def partial_rope(config: Any) -> Rope:
    size = head_dim(config)
    rotary_dim = int(size * config.rope_parameters.get("partial_rotary_factor", 1.0))
    if rotary_dim % 2 or not 0 < rotary_dim <= size:
        raise ValueError(f"`partial_rotary_factor` must give an even part of a head, not {rotary_dim} of {size}.")
    return Rope(config, rotary_dim)


def attention(config: Any, eps: float, uses_rope: bool = True, **overrides: Any) -> Attention:
    """The config's attention. An override of None leaves its field at the default."""
    size = head_dim(config)
    defaults = {
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads or config.num_attention_heads,
        "head_dim": size,
        "scale": size**-0.5,
        "rope": Rope(config, size) if uses_rope else None,
    }
    return Attention(eps=eps, **defaults | {name: value for name, value in overrides.items() if value is not None})


def by_layer_type(config: Any, known: Mapping[str, T]) -> list[T]:
    """The entry of `known` that `layer_types` names, for each layer."""
    if len(config.layer_types or ()) != config.num_hidden_layers:
        raise ValueError("`layer_types` must name each of the `num_hidden_layers`.")
    if unknown := set(config.layer_types) - known.keys():
        raise ValueError(f"`layer_types` holds {min(unknown)}, which this family lacks.")
    return [known[kind] for kind in config.layer_types]


def windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, or None for full attention."""
    return by_layer_type(config, {"full_attention": None, "sliding_attention": config.sliding_window or 0})


def routed(norm: Norm, router: Router, width: int, shared: Part | None = None, **expert_options: Any) -> Block:
    """An MoE feed-forward block: norm, router, perhaps a shared expert, and the routed experts."""
    experts = Experts(count=router.experts, top_k=router.config.top_k, width=width, **expert_options)
    return (norm, router, experts) if shared is None else (norm, router, shared, experts)


def softmax_routed(config: Any, experts: int, width: int, normalize: bool, shared: Part | None = None) -> Block:
    router = Router(experts=experts, config=RoutingConfig(config.num_experts_per_tok, normalize, 1.0))
    return routed(Norm("mlp_norm", config.rms_norm_eps), router, width, shared)


def embedding(config: Any, **overrides: Any) -> Embedding:
    pad = config.pad_token_id
    pad = pad + config.vocab_size if pad is not None and pad < 0 else pad
    return Embedding(vocab_size=config.vocab_size, pad_token=pad, **overrides)


def head(config: Any, eps: float, **overrides: Any) -> Head:
    return Head(eps=eps, tied=config.tie_word_embeddings, **overrides)


def spec(
    config: Any,
    blocks: Iterable[Block],
    input_embedding: Embedding | None = None,
    output_head: Head | None = None,
    mtp: Mtp | None = None,
) -> Spec:
    return Spec(
        config=config,
        hidden_size=config.hidden_size,
        init_std=config.initializer_range,
        embedding=input_embedding or embedding(config),
        blocks=tuple(blocks),
        head=output_head or head(config, config.rms_norm_eps),
        mtp=mtp,
    )
