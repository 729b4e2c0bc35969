"""Parts as most families configure them. Keywords override what differs in one."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, TypeVar

from headrace.kernels.moe.routing import RoutingConfig
from headrace.model.core.part import Block, Part
from headrace.model.core.rope import Rope
from headrace.model.families.family import Names
from headrace.model.parts.attention import Attention
from headrace.model.parts.embedding import Embedding
from headrace.model.parts.experts import Experts
from headrace.model.parts.head import Head
from headrace.model.parts.mlp import Mlp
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


def refuse_contradictions(config: Any, effective: Mapping[str, Any]) -> None:
    """Refuses settings that only servers or the model's own code read, unless they say what transformers does."""
    for name, value in effective.items():
        if getattr(config, name, value) != value:
            raise ValueError(f"`{name}` is {getattr(config, name)}, but transformers ignores it and uses {value}.")


def partial_rope(config: Any, layer_type: str | None = None, default_factor: float = 1.0) -> Rope:
    """RoPE on part of a head. With a `layer_type`, `rope_parameters` has an entry for each."""
    size = head_dim(config)
    parameters = config.rope_parameters.get(layer_type) if layer_type else config.rope_parameters
    if not parameters:
        raise ValueError(f"`rope_parameters` must have an entry for {layer_type}.")
    rotary_dim = int(size * parameters.get("partial_rotary_factor", default_factor))
    if rotary_dim % 2 or not 0 < rotary_dim <= size:
        raise ValueError(f"`partial_rotary_factor` must give an even part of a head, not {rotary_dim} of {size}.")
    return Rope(config, rotary_dim, layer_type)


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


def dense_layers(config: Any) -> list[int]:
    """The layers that have no experts by `mlp_layer_types`."""
    kinds = config.mlp_layer_types
    if len(kinds) != config.num_hidden_layers or set(kinds) - {"dense", "sparse"}:
        raise ValueError("`mlp_layer_types` must say dense or sparse for each of the `num_hidden_layers`.")
    dense = [layer for layer, kind in enumerate(kinds) if kind == "dense"]
    first = getattr(config, "first_k_dense_replace", None)  # Servers read this one, and transformers does not.
    if first is not None and dense != list(range(len(kinds))[:first]):
        raise ValueError(f"`first_k_dense_replace` is {first}, but by `mlp_layer_types` the dense layers are {dense}.")
    return dense


def routed(norm: Norm, router: Router, width: int, shared: Part | None = None, **expert_options: Any) -> Block:
    """An MoE feed-forward block: norm, router, perhaps a shared expert, and the routed experts."""
    experts = Experts(count=router.experts, top_k=router.config.top_k, width=width, **expert_options)
    return (norm, router, experts) if shared is None else (norm, router, shared, experts)


def softmax_routed(config: Any, experts: int, width: int, normalize: bool, shared: Part | None = None) -> Block:
    router = Router(experts=experts, config=RoutingConfig(config.num_experts_per_tok, normalize, 1.0))
    return routed(Norm("mlp_norm", config.rms_norm_eps), router, width, shared)


def blocks(config: Any, attentions: Iterable[Part], experts: Block, dense: Container[int]) -> list[Block]:
    """A layer for each attention, which an MLP follows in the `dense` layers, and the experts in all others."""
    mlp = (Mlp(width=config.intermediate_size, eps=config.rms_norm_eps),)
    return [(attention, *(mlp if layer in dense else experts)) for layer, attention in enumerate(attentions)]


def shared_expert_names(*modules: str) -> Names:
    """The names of a shared expert that is one of these modules."""
    return {
        "shared_fc1": [(f"{module}.gate_proj.weight", f"{module}.up_proj.weight") for module in modules],
        "shared_fc2": [(f"{module}.down_proj.weight",) for module in modules],
    }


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
