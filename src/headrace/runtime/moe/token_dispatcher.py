"""Expert parallelism's token exchange: on all-to-all, or straight into the memory of the other ranks.

P ranks each hold L experts. A token goes once to each rank that holds any of its experts, in messages of C rows, so a
rank receives R = P * C rows. All shapes are static.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.kernels.moe.routing import combine
from headrace.runtime.dist.symmetric_memory import SymmetricBuffer

Handle = dict[str, Tensor]
"""Whatever is needed to repeat one micro-batch's exchange, or to reverse it."""


class Capacity(NamedTuple):
    """A step that needs more is not committed, and is done again with a larger budget."""

    message: int  # tokens from one rank to one other
    slots: int  # assignments to one rank's experts


def _worst_case(tokens: int, ranks: int, local_experts: int, top_k: int) -> Capacity:
    return Capacity(tokens, ranks * tokens * min(top_k, local_experts))


def balanced_message(tokens: int, ranks: int, experts: int, top_k: int) -> float:
    """The tokens that have any of their experts on one rank."""
    return tokens * (1 - math.comb(experts + experts // -ranks, top_k) / math.comb(experts, top_k))


def initial_capacity(tokens: int, ranks: int, experts: int, top_k: int) -> Capacity:
    """Twice what balanced routing needs, for micro-batches of `tokens`. On two ranks that is the worst case."""
    local = -(-experts // ranks)
    balanced = (balanced_message(tokens, ranks, experts, top_k), ranks * tokens * top_k * local / experts)
    worst = _worst_case(tokens, ranks, local, top_k)
    return Capacity(*(min(math.ceil(2 * need), most) for need, most in zip(balanced, worst, strict=True)))


def grown_capacity(budget: Capacity, demand: Capacity, tokens: int) -> Capacity:
    """A quarter above the demand, since every growth costs a new capture."""
    message, slots = (
        size if need <= size else math.ceil(1.25 * need) for size, need in zip(budget, demand, strict=True)
    )
    return Capacity(min(message, tokens), slots)


def sort_by_key(keys: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    """Stably sorts keys [N, K] from 0 to `groups`, where `groups` itself means none.

    Returns the flat entries in order, each entry's place in that order, and each group's first place [groups + 1].
    """
    ordered, order = keys.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=keys.device))
    offsets = torch.searchsorted(ordered, torch.arange(groups + 1, dtype=keys.dtype, device=keys.device))
    return order, places.view_as(keys), offsets


class TokenDispatcher(ABC):
    """`spread` and `collect` only start, and return what finishes them. No other exchange may come between."""

    def __init__(self, group: dist.ProcessGroup, local_experts: int, message: int) -> None:
        self.group, self.local_experts, self.message = group, local_experts, message

    @abstractmethod
    def _counts_in(self, counts_out: Tensor) -> Tensor:
        """[P]: how many rows of each rank's message will arrive."""

    @abstractmethod
    def _swap(self, x: Tensor, picks: Tensor | None, counts: Tensor, lasting: bool) -> Callable[[], Tensor]:
        """Sends the rows of x at `picks` [R], or x. The result may be `lasting`, or hold only until the next swap."""

    def _used(self, counts: Tensor) -> Tensor:
        """[R, 1]"""
        return (torch.arange(self.message, device=counts.device) < counts[:, None]).view(-1, 1)

    def route(self, experts: Tensor, gates: Tensor) -> tuple[Tensor, Tensor, Tensor, Handle]:
        """Takes each token's experts (-1 for padding) and gates, both [T, K].

        Returns those of the received rows, [R, K], with experts counted from this rank's first and -1 for any that
        is not here; the length of the longest message that was wanted; and the handle.
        """
        ranks, top_k = self.group.size(), experts.shape[1]
        peers = experts // self.local_experts
        repeated = (peers[:, :, None] == peers[:, None, :]).tril(-1).any(2)
        peers = peers.masked_fill(repeated | (experts < 0), ranks).long()
        order, places, offsets = sort_by_key(peers.int(), ranks)

        rows, counts = places - offsets[peers], offsets.diff().clamp(max=self.message)
        sent = (peers < ranks) & (rows < self.message)
        wanted = offsets[:-1, None] + torch.arange(self.message, device=experts.device)  # [P, C]
        handle = {
            "senders": order[wanted.flatten().clamp(max=len(order) - 1)] // top_k,
            "returns": (peers * self.message + rows).masked_fill(~sent, -1).int(),
            "out": counts,
            "in": self._counts_in(counts),
        }

        # Expert numbers are exact in fp32, so they travel with the gates.
        choices = torch.cat([experts.float(), gates], dim=1)[handle["senders"]].where(self._used(counts), -1)
        received, gates = self._swap(choices, None, counts, False)().where(self._used(handle["in"]), -1).chunk(2, dim=1)
        local = received.int() - self.group.rank() * self.local_experts
        return local.masked_fill((local < 0) | (local >= self.local_experts), -1), gates, offsets.diff().max(), handle

    def spread(self, x: Tensor, handle: Handle) -> Callable[[], Tensor]:
        """[T, H] to [R, H]: copies each token's row to the ranks that have its experts. Unused rows are undefined."""
        return self._swap(x, handle["senders"], handle["out"], lasting=True)

    def collect(self, y: Tensor, handle: Handle) -> Callable[[Tensor | None], Tensor]:
        """[R, H] to [T, H], the transpose of `spread`: sums each token's rows, in a fixed order, onto a base."""
        wait = self._swap(y, None, handle["in"], lasting=False)
        return lambda base: combine(wait(), handle["returns"], base)


class AllToAllDispatcher(TokenDispatcher):
    """Whole messages, through torch.distributed. Rows that a message does not use have no expert."""

    def _counts_in(self, counts_out: Tensor) -> Tensor:
        return torch.full_like(counts_out, self.message)

    def _swap(self, x: Tensor, picks: Tensor | None, counts: Tensor, lasting: bool) -> Callable[[], Tensor]:
        received = torch.empty_like(rows := x if picks is None else x.index_select(0, picks))
        work = dist.all_to_all_single(received, rows, group=self.group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return received

        return wait


def symmetric_buffer_bytes(ranks: int, message: int, row: int, top_k: int) -> int:
    """`row` is the bytes of a token's vector. Its experts and gates take a turn of their own."""
    return ranks * message * max(row, 2 * top_k * 4)


class PeerDispatcher(TokenDispatcher):
    """Only the rows that are used cross a link."""

    def __init__(self, group: dist.ProcessGroup, local_experts: int, message: int, window: SymmetricBuffer) -> None:
        super().__init__(group, local_experts, message)
        self.window = window

    def _counts_in(self, counts_out: Tensor) -> Tensor:
        return self.window.swap(counts_out[:, None], None, torch.ones_like(counts_out), 1)().flatten().clone()

    def _swap(self, x: Tensor, picks: Tensor | None, counts: Tensor, lasting: bool) -> Callable[[], Tensor]:
        wait = self.window.swap(x, picks, counts, self.message)
        return (lambda: wait().clone()) if lasting else wait
