"""Dropless top-k routing: each real token gets K slots, and slots are sorted by expert, then by token."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.dispatch import kernel, vjp


class Routing(NamedTuple):
    """Entries of `tokens` and `gates` past the last offset are undefined: padding takes no slot."""

    experts: Tensor  # [T, K] int32, best first; -1 for padding
    permuted_index: Tensor  # [T, K] int32; -1 for padding
    tokens: Tensor  # [A] int32, the token in each slot
    topk_weights: Tensor  # [A] fp32, the weight of each slot
    offsets: Tensor  # [E + 1] int32, each expert's first slot
    counts: Tensor  # [R, E] int32, assignments
    prob_sums: Tensor  # [R, E] fp32, summed scores, of which each token's are normalised over all experts


class RoutingConfig(NamedTuple):
    """How logits become experts and gates."""

    top_k: int
    normalize: bool
    scale: float
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    groups: int = 1
    top_groups: int = 1  # Experts come from the groups whose two best have the largest sum.
    eps: float = 1e-20  # It is added to the sum that normalises gates which are no softmax.


def _scores(logits: Tensor, rule: RoutingConfig) -> Tensor:
    if rule.scoring == "sqrtsoftplus":
        return torch.nn.functional.softplus(logits.clamp(min=-80)).sqrt()  # The root of 0 would have no gradient.
    return logits.sigmoid() if rule.scoring == "sigmoid" else logits.softmax(-1)


def _shares(logits: Tensor, rule: RoutingConfig, eps: float = 1e-20) -> Tensor:
    scores = _scores(logits, rule)
    return scores if rule.scoring == "softmax" else scores / (scores.sum(-1, keepdim=True) + eps)


def _gates(logits: Tensor, experts: Tensor, rule: RoutingConfig) -> Tensor:
    if rule.normalize:
        return _shares(logits.gather(1, experts), rule, rule.eps) * rule.scale
    return _scores(logits, rule).gather(1, experts) * rule.scale


def _best(rank: Tensor, count: int) -> Tensor:
    return rank.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _choose(logits: Tensor, rule: RoutingConfig, bias: Tensor | None) -> Tensor:
    limited = rule.top_groups < rule.groups
    if bias is None and not limited:
        return _best(logits, rule.top_k)
    rank = _scores(logits, rule) + (0 if bias is None else bias)
    if limited:
        groups = rank.unflatten(1, (rule.groups, -1))
        merit = groups.topk(2).values.sum(-1)
        closed = torch.ones_like(merit, dtype=torch.bool).scatter(1, _best(merit, rule.top_groups), False)
        rank = groups.masked_fill(closed[:, :, None], -torch.inf).flatten(1)
    return _best(rank, rule.top_k)


@kernel
def route(
    logits: Tensor, lengths: Tensor, rule: RoutingConfig, bias: Tensor | None = None, given: Tensor | None = None
) -> Routing:
    """logits [T, E] in fp32; lengths [R, T / R], zero for padding. A tie goes to the lower expert, or group.

    `bias` [E] is added to the scores for choosing only. `given` [T, K] replaces the choice: an expert that it repeats
    gets several slots, and it is clamped to the experts that exist, because it is used as an address.
    """
    (rows, _), (size, n_experts), top_k = lengths.shape, logits.shape, rule.top_k
    real = lengths.reshape(size, 1) > 0
    experts = _choose(logits, rule, bias) if given is None else given.clamp(0, n_experts - 1)
    order = experts.where(real, n_experts).flatten().argsort(stable=True)
    chosen = experts.new_zeros(logits.shape).scatter_add(1, experts, real.long().expand_as(experts))
    counts = chosen.view(rows, -1, n_experts).sum(1)
    return Routing(
        experts=experts.where(real, -1).int(),
        permuted_index=order.argsort().view(size, top_k).where(real, -1).int(),
        tokens=(order // top_k).int(),
        topk_weights=_gates(logits, experts, rule).flatten()[order],
        offsets=torch.nn.functional.pad(counts.sum(0).cumsum(0), (1, 0)).int(),
        counts=counts.int(),
        prob_sums=_shares(logits, rule).where(real, 0).view(rows, -1, n_experts).sum(1),
    )


@kernel
def route_backward(
    logits: Tensor, routing: Routing, dgates: Tensor, dmass: Tensor, rule: RoutingConfig, dtype: torch.dtype
) -> Tensor:
    """The gradient of the logits, from those of the weights and the sums. It is zero for padding."""
    experts = routing.experts.clamp(min=0).long()
    _, pullback = vjp(lambda x: (_gates(x, experts, rule), _shares(x, rule)), logits)
    (dlogits,) = pullback((dgates[routing.permuted_index], dmass.repeat_interleave(len(logits) // len(dmass), dim=0)))
    return dlogits.where(routing.permuted_index[:, :1] >= 0, 0).to(dtype)


@kernel
def combine(x: Tensor, slots: Tensor, base: Tensor | None = None) -> Tensor:
    """Sums each token's slots of x [A, H] onto base [T, H]. It gathers, so the order of the sum is fixed."""
    total = x.new_zeros(len(slots), x.shape[1], dtype=torch.float32) if base is None else base.float()
    for column in slots.unbind(1):
        total = total + x[column].where(column[:, None] >= 0, 0)
    return total.to(x.dtype)
