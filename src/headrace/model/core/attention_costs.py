"""The costs that every kind of attention shares: its keys, its FLOPs, and context parallelism."""

from dataclasses import replace

from headrace.base.cost import StageCost, Work
from headrace.model.core.costs import Sizes


def mean_keys_per_query(context: float, window: int | None) -> float:
    """The keys that a causal query sees, on average over a document of `context` tokens."""
    visible = min(window or context, context)
    return visible - visible * (visible - 1) / (2 * context)


def causal_flops(width: int, context: float, window: int | None) -> float:
    """The attention FLOPs of training one token. `width` is that of all heads' keys and values together."""
    visible = min(window or context, context)
    return 3 * width * visible * (2 - visible / context)


def with_context_parallel(
    cost: StageCost, sizes: Sizes, heads: int, kv_heads: int, key_dim: int, value_dim: int
) -> StageCost:
    """Adds the cost of context parallelism: q, k, v and their gradients are held twice, and the output saved twice."""
    if sizes.cp_size == 1:
        return cost
    local = sizes.local_heads(heads)
    local_kv = sizes.local_kv_heads(heads, kv_heads)
    operands = (local * key_dim, local_kv * key_dim, local_kv * value_dim)
    result = local * value_dim
    held = sizes.of(sum(operands))
    forward = cost.forward + sizes.all_to_all_cost(*operands, result) + Work(transient=held)
    backward = cost.backward + sizes.all_to_all_cost(result, *operands, *operands) + Work(transient=held)
    second_copy = sizes.of(result)
    return replace(
        cost,
        forward=forward,
        backward=backward,
        saved=cost.saved + second_copy,
        attention_output=cost.attention_output + second_copy,
    )
