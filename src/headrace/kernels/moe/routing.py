"""Dropless top-k routing.

Each token that is no padding gets K permuted rows. They are sorted by expert, then by token.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.selection import kernel, vjp


class Routing(NamedTuple):
    """The router's decision. Padding takes no row: `tokens` and `topk_weights` are undefined past the last offset."""

    experts: Tensor  # [T, K] int32, best first; -1 for padding
    permuted_index: Tensor  # [T, K] int32, each token's permuted rows; -1 for padding
    tokens: Tensor  # [A] int32, the token in each permuted row
    topk_weights: Tensor  # [A] fp32, the weight of each permuted row
    offsets: Tensor  # [E + 1] int32, each expert's first permuted row
    counts: Tensor  # [R, E] int32, assignments
    prob_sums: Tensor  # [R, E] fp32, summed scores, of which each token's are normalised over all experts


class RoutingConfig(NamedTuple):
    """The settings by which logits become experts and top-k weights."""

    top_k: int
    normalize: bool
    scale: float
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    groups: int = 1
    top_groups: int = 1  # Experts come from the groups whose best experts have the largest sum.
    eps: float = 1e-20  # It is added to the sum that normalises weights which are no softmax.
    group_best: Literal[1, 2] = 2  # the experts in that sum of a group


def _scores(logits: Tensor, config: RoutingConfig) -> Tensor:
    if config.scoring == "sqrtsoftplus":
        return torch.nn.functional.softplus(logits.clamp(min=-80)).sqrt()  # The root of 0 would have no gradient.
    return logits.sigmoid() if config.scoring == "sigmoid" else logits.softmax(-1)


def _probs(logits: Tensor, config: RoutingConfig, eps: float = 1e-20) -> Tensor:
    scores = _scores(logits, config)
    return scores if config.scoring == "softmax" else scores / (scores.sum(-1, keepdim=True) + eps)


def _topk_weights(logits: Tensor, experts: Tensor, config: RoutingConfig) -> Tensor:
    if config.normalize:
        return _probs(logits.gather(1, experts), config, config.eps) * config.scale
    return _scores(logits, config).gather(1, experts) * config.scale


def _top_indices(sort_key: Tensor, count: int) -> Tensor:
    return sort_key.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _select_experts(logits: Tensor, config: RoutingConfig, expert_bias: Tensor | None) -> Tensor:
    limited = config.top_groups < config.groups
    if expert_bias is None and not limited:
        return _top_indices(logits, config.top_k)
    sort_key = _scores(logits, config) + (0 if expert_bias is None else expert_bias)
    if limited:
        groups = sort_key.unflatten(1, (config.groups, -1))
        group_score = groups.topk(config.group_best).values.sum(-1)
        best_groups = _top_indices(group_score, config.top_groups)
        excluded = torch.ones_like(group_score, dtype=torch.bool).scatter(1, best_groups, False)
        sort_key = groups.masked_fill(excluded[:, :, None], -torch.inf).flatten(1)
    return _top_indices(sort_key, config.top_k)


@kernel
def route(
    logits: Tensor,
    lengths: Tensor,
    config: RoutingConfig,
    expert_bias: Tensor | None = None,
    forced: Tensor | None = None,
) -> Routing:
    """Selects each token's experts, and sorts the tokens by expert. A tie goes to the lower expert, or group.

    logits [T, E] are fp32, and lengths [R, T / R] are zero for padding. `expert_bias` [E] is added to the scores for
    the selection only. `forced` [T, K] replaces the selection: an expert that it repeats gets several rows, and it is
    clamped to the experts that exist, because it is used as an address.
    """
    sequences = len(lengths)
    size, n_experts = logits.shape
    top_k = config.top_k
    real = lengths.reshape(size, 1) > 0
    experts = _select_experts(logits, config, expert_bias) if forced is None else forced.clamp(0, n_experts - 1)
    order = experts.where(real, n_experts).flatten().argsort(stable=True)
    chosen = experts.new_zeros(logits.shape).scatter_add(1, experts, real.long().expand_as(experts))
    counts = chosen.view(sequences, -1, n_experts).sum(1)
    return Routing(
        experts=experts.where(real, -1).int(),
        permuted_index=order.argsort().view(size, top_k).where(real, -1).int(),
        tokens=(order // top_k).int(),
        topk_weights=_topk_weights(logits, experts, config).flatten()[order],
        offsets=torch.nn.functional.pad(counts.sum(0).cumsum(0), (1, 0)).int(),
        counts=counts.int(),
        prob_sums=_probs(logits, config).where(real, 0).view(sequences, -1, n_experts).sum(1),
    )


@kernel
def route_few(
    logits: Tensor,
    lengths: Tensor,
    config: RoutingConfig,
    expert_bias: Tensor | None = None,
    forced: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The results of `route` up to `offsets`, for a decode step. On a GPU, its work is quadratic in the tokens."""
    return route(logits, lengths, config, expert_bias, forced)[:5]


@kernel
def add_balance(routing: Routing, sequence_weight: Tensor, scale: float, aux_loss: Tensor, load: Tensor) -> None:
    """Adds scale * sum(counts * sequence_weight * prob_sums) to `aux_loss`, and each expert's rows to `load` [E]."""
    aux_loss.add_((routing.counts * sequence_weight * routing.prob_sums).sum(), alpha=scale)
    load.add_(routing.offsets.diff())


@kernel
def route_backward(
    logits: Tensor,
    routing: Routing,
    dtopk_weights: Tensor,
    sequence_weight: Tensor,
    aux_scale: float,
    config: RoutingConfig,
    dtype: torch.dtype,
) -> Tensor:
    """The gradient of the logits, through `topk_weights` and the aux loss of `add_balance`. It is zero for padding."""
    dprob_sums = routing.counts * (sequence_weight * aux_scale)
    experts = routing.experts.clamp(min=0).long()
    _, pullback = vjp(lambda x: (_topk_weights(x, experts, config), _probs(x, config)), logits)
    (dlogits,) = pullback(
        (dtopk_weights[routing.permuted_index], dprob_sums.repeat_interleave(len(logits) // len(dprob_sums), dim=0))
    )
    return dlogits.where(routing.permuted_index[:, :1] >= 0, 0).to(dtype)
