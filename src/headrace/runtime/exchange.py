"""Expert parallelism's token exchange: the interface, and its implementation on all-to-all.

P ranks each hold L experts. A token goes once to each rank that holds any of its experts, in messages of C rows, so a
rank receives R = P * C rows. All shapes are static.
"""

import math
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.kernels.routing import combine

Handle = dict[str, Tensor]
"""Whatever an implementation needs to repeat one micro-batch's exchange, or to reverse it."""


class Budget(NamedTuple):
    """A step that needs more is not committed, and is done again with a larger budget."""

    message: int  # tokens from one rank to one other
    slots: int  # assignments to one rank's experts


def _worst_case(tokens: int, ranks: int, local_experts: int, top_k: int) -> Budget:
    return Budget(tokens, ranks * tokens * min(top_k, local_experts))


def first_budget(tokens: int, ranks: int, experts: int, top_k: int) -> Budget:
    """Twice what balanced routing needs, for micro-batches of `tokens`. On two ranks that is the worst case."""
    local = -(-experts // ranks)
    visits = 1 - math.comb(experts - local, top_k) / math.comb(experts, top_k)
    balanced = (tokens * visits, ranks * tokens * top_k * local / experts)
    worst = _worst_case(tokens, ranks, local, top_k)
    return Budget(*(min(math.ceil(2 * need), most) for need, most in zip(balanced, worst, strict=True)))


def grown_budget(budget: Budget, demand: Budget, tokens: int) -> Budget:
    """A quarter above the demand, since every growth costs a new capture."""
    message, slots = (
        size if need <= size else math.ceil(1.25 * need) for size, need in zip(budget, demand, strict=True)
    )
    return Budget(min(message, tokens), slots)


class TokenExchange(Protocol):
    def route(self, experts: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor, Handle]:
        """Takes each token's experts (-1 for padding) and gates, both [T, K].

        Returns those of the received rows, [R, K], with experts counted from this rank's first and -1 for any that
        is not here; the length of the longest message that was wanted; and the handle.
        """

    def spread(self, x: Tensor, handle: Handle) -> Tensor:
        """[T, H] to [R, H]: copies each token's row to the ranks that have its experts."""

    def collect(self, y: Tensor, handle: Handle, base: Tensor | None = None) -> Tensor:
        """[R, H] to [T, H], the transpose of `spread`: sums each token's rows onto `base`."""


def sort_by_key(keys: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    """Stably sorts keys [N, K] from 0 to `groups`, where `groups` itself means none.

    Returns the flat entries in order, each entry's place in that order, and each group's first place [groups + 1].
    """
    ordered, order = keys.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=keys.device))
    offsets = torch.searchsorted(ordered, torch.arange(groups + 1, dtype=keys.dtype, device=keys.device))
    return order, places.view_as(keys), offsets


class AllToAll:
    """Messages of one fixed length through torch.distributed. Rows that a message does not use have no expert."""

    def __init__(self, group: dist.ProcessGroup, local_experts: int, message: int) -> None:
        self.group, self.local_experts, self.message = group, local_experts, message

    def _swap(self, rows: Tensor) -> Tensor:
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=self.group)
        return received

    def route(self, experts: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor, Handle]:
        ranks, top_k = self.group.size(), experts.shape[1]
        peers = experts // self.local_experts
        repeated = (peers[:, :, None] == peers[:, None, :]).tril(-1).any(2)
        peers = peers.masked_fill(repeated | (experts < 0), ranks).long()
        order, places, offsets = sort_by_key(peers.int(), ranks)

        rows = places - offsets[peers]
        sent = (peers < ranks) & (rows < self.message)
        wanted = offsets[:-1, None] + torch.arange(self.message, device=experts.device)  # [P, C]
        used = (wanted < offsets[1:, None]).flatten()
        handle = {
            "senders": order[wanted.flatten().clamp(max=len(order) - 1)] // top_k,
            "returns": (peers * self.message + rows).masked_fill(~sent, -1).int(),
        }

        # Expert numbers are exact in fp32, so they travel with the gates.
        choices = torch.cat([experts.float(), gates], dim=1)[handle["senders"]]
        received, gates = self._swap(choices.masked_fill(~used[:, None], -1)).chunk(2, dim=1)
        local = received.int() - self.group.rank() * self.local_experts
        return local.masked_fill((local < 0) | (local >= self.local_experts), -1), gates, offsets.diff().max(), handle

    def spread(self, x: Tensor, handle: Handle) -> Tensor:
        return self._swap(x.index_select(0, handle["senders"]))

    def collect(self, y: Tensor, handle: Handle, base: Tensor | None = None) -> Tensor:
        return combine(self._swap(y), handle["returns"], base)
