"""Dropless top-k routing: each real token gets K slots, and slots are sorted by expert, then by token."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.dispatch import kernel


class Routing(NamedTuple):
    """Entries of `tokens` and `gates` past the last offset are undefined: padding takes no slot."""

    experts: Tensor  # [T, K] int32, best first; -1 for padding
    slots: Tensor  # [T, K] int32; -1 for padding
    tokens: Tensor  # [A] int32, the token in each slot
    gates: Tensor  # [A] fp32, the weight of each slot
    offsets: Tensor  # [E + 1] int32, each expert's first slot
    counts: Tensor  # [R, E] int32, assignments
    mass: Tensor  # [R, E] fp32, summed probabilities


def _gates(logits: Tensor, experts: Tensor, normalize: bool, scale: float) -> Tensor:
    if normalize:
        return logits.gather(1, experts).softmax(-1) * scale
    return logits.softmax(-1).gather(1, experts) * scale


@kernel
def route(logits: Tensor, lengths: Tensor, top_k: int, normalize: bool, scale: float) -> Routing:
    """logits [T, E] in fp32; lengths [R, T / R], zero for padding. A tie goes to the lower expert."""
    (rows, _), (size, n_experts) = lengths.shape, logits.shape
    real = lengths.reshape(size, 1) > 0
    experts = logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    order = experts.where(real, n_experts).flatten().argsort(stable=True)
    chosen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, experts, True) & real
    counts = chosen.view(rows, -1, n_experts).sum(1)
    return Routing(
        experts=experts.where(real, -1).int(),
        slots=order.argsort().view(size, top_k).where(real, -1).int(),
        tokens=(order // top_k).int(),
        gates=_gates(logits, experts, normalize, scale).flatten()[order],
        offsets=torch.nn.functional.pad(counts.sum(0).cumsum(0), (1, 0)).int(),
        counts=counts.int(),
        mass=logits.softmax(-1).where(real, 0).view(rows, -1, n_experts).sum(1),
    )


@kernel
def route_backward(
    logits: Tensor, routing: Routing, dgates: Tensor, dmass: Tensor, normalize: bool, scale: float, dtype: torch.dtype
) -> Tensor:
    """The gradient of the logits, from those of `routing.gates` and `routing.mass`. It is zero for padding."""
    experts = routing.experts.clamp(min=0).long()
    _, pullback = torch.func.vjp(lambda x: (_gates(x, experts, normalize, scale), x.softmax(-1)), logits)[:2]
    (dlogits,) = pullback((dgates[routing.slots], dmass.repeat_interleave(len(logits) // len(dmass), dim=0)))
    return dlogits.where(routing.slots[:, :1] >= 0, 0).to(dtype)


@kernel
def combine(x: Tensor, slots: Tensor, base: Tensor | None = None) -> Tensor:
    """Sums each token's slots of x [A, H] onto base [T, H]. It gathers, so the order of the sum is fixed."""
    total = x.new_zeros(len(slots), x.shape[1], dtype=torch.float32) if base is None else base.float()
    for column in slots.unbind(1):
        total = total + x[column].where(column[:, None] >= 0, 0)
    return total.to(x.dtype)
