"""Parts as most families configure them. Keywords set what is particular to one."""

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


def attention(config: Any, eps: float, turns: bool = True, **particular: Any) -> Attention:
    """None leaves a field as usual. Without `turns` it has no RoPE."""
    size = head_dim(config)
    common = {
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads or config.num_attention_heads,
        "head_dim": size,
        "scale": size**-0.5,
        "rope": Rope(config, size) if turns else None,
    }
    return Attention(eps=eps, **common | {name: value for name, value in particular.items() if value is not None})


def by_layer_type(config: Any, known: Mapping[str, T]) -> list[T]:
    """For each layer, the entry that its `layer_types` names."""
    if len(config.layer_types or ()) != config.num_hidden_layers:
        raise ValueError("`layer_types` must name each of the `num_hidden_layers`.")
    if unknown := set(config.layer_types) - known.keys():
        raise ValueError(f"`layer_types` holds {min(unknown)}, which this family lacks.")
    return [known[kind] for kind in config.layer_types]


def windows(config: Any) -> list[int | None]:
    return by_layer_type(config, {"full_attention": None, "sliding_attention": config.sliding_window or 0})


def routed(norm: Norm, router: Router, width: int, shared: Part | None = None, **of_experts: Any) -> Block:
    experts = Experts(count=router.experts, top_k=router.rule.top_k, width=width, **of_experts)
    return (norm, router, experts) if shared is None else (norm, router, shared, experts)


def softmax_routed(config: Any, experts: int, width: int, normalize: bool, shared: Part | None = None) -> Block:
    router = Router(experts=experts, rule=RoutingConfig(config.num_experts_per_tok, normalize, 1.0))
    return routed(Norm("mlp_norm", config.rms_norm_eps), router, width, shared)


def embedding(config: Any, **particular: Any) -> Embedding:
    pad = config.pad_token_id
    pad = pad + config.vocab_size if pad is not None and pad < 0 else pad
    return Embedding(vocab_size=config.vocab_size, pad_token=pad, **particular)


def head(config: Any, eps: float, **particular: Any) -> Head:
    return Head(eps=eps, tied=config.tie_word_embeddings, **particular)


def spec(
    config: Any,
    blocks: Iterable[Block],
    first: Embedding | None = None,
    last: Head | None = None,
    mtp: Mtp | None = None,
) -> Spec:
    return Spec(
        config=config,
        hidden_size=config.hidden_size,
        init_std=config.initializer_range,
        embedding=first or embedding(config),
        blocks=tuple(blocks),
        head=last or head(config, config.rms_norm_eps),
        mtp=mtp,
    )
