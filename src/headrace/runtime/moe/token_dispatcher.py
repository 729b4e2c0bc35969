"""The MoE token dispatcher of expert parallelism: over all-to-all, or straight into the memory of the other ranks.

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
from headrace.runtime.distributed.symmetric_memory import SymmetricBuffer

Handle = dict[str, Tensor]
"""The state with which one micro-batch's dispatch is repeated or reversed."""


class Capacity(NamedTuple):
    """The static sizes of the dispatcher's tensors.

    No token is dropped: a step that needs more is not committed, and is done again with a larger capacity.
    """

    tokens_per_peer: int  # from one rank to one other: the rows of a message
    assignments: int  # of tokens to one rank's experts


def _worst_case(tokens: int, ranks: int, local_experts: int, top_k: int) -> Capacity:
    return Capacity(tokens, ranks * tokens * min(top_k, local_experts))


def balanced_tokens_per_peer(tokens: int, ranks: int, experts: int, top_k: int) -> float:
    """The expected number of tokens that have any of their experts on a given rank, under balanced routing."""
    return tokens * (1 - math.comb(experts + experts // -ranks, top_k) / math.comb(experts, top_k))


def initial_capacity(tokens: int, ranks: int, experts: int, top_k: int) -> Capacity:
    """The capacity that a run starts with: twice what balanced routing needs, for micro-batches of `tokens`.

    On two ranks that is the worst case.
    """
    local = -(-experts // ranks)
    balanced = (balanced_tokens_per_peer(tokens, ranks, experts, top_k), ranks * tokens * top_k * local / experts)
    worst = _worst_case(tokens, ranks, local, top_k)
    return Capacity(*(min(math.ceil(2 * need), most) for need, most in zip(balanced, worst, strict=True)))


def grown_capacity(capacity: Capacity, demand: Capacity, tokens: int) -> Capacity:
    """The capacity after an overflow: a quarter above the demand, since every growth costs a new graph capture."""
    tokens_per_peer, assignments = (
        size if need <= size else math.ceil(1.25 * need) for size, need in zip(capacity, demand, strict=True)
    )
    return Capacity(min(tokens_per_peer, tokens), assignments)


def sort_by_key(keys: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    """Stably sorts keys [N, K] from 0 to `groups`, where `groups` itself means none.

    Returns the flat entries in order, each entry's place in that order, and each group's first place [groups + 1].
    """
    ordered, order = keys.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=keys.device))
    offsets = torch.searchsorted(ordered, torch.arange(groups + 1, dtype=keys.dtype, device=keys.device))
    return order, places.view_as(keys), offsets


class TokenDispatcher(ABC):
    """The token dispatcher: sends each token to the ranks of its experts (dispatch), and sums the results (combine).

    `dispatch` and `combine` only start a transfer, and return what finishes it. No other exchange may come between.
    """

    def __init__(self, group: dist.ProcessGroup, local_experts: int, message: int) -> None:
        self.group = group
        self.local_experts = local_experts
        self.message = message

    @abstractmethod
    def _counts_in(self, counts_out: Tensor) -> Tensor:
        """The number of rows that will arrive from each rank, [P]."""

    @abstractmethod
    def _exchange(self, x: Tensor, picks: Tensor | None, counts: Tensor, lasting: bool) -> Callable[[], Tensor]:
        """Sends the rows of x at `picks` [R], or x. The result may be `lasting`, or hold only until the next swap."""

    def _used(self, counts: Tensor) -> Tensor:
        """The mask of the rows that the messages use, [R, 1]."""
        return (torch.arange(self.message, device=counts.device) < counts[:, None]).view(-1, 1)

    def route(self, experts: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor, Tensor, Handle]:
        """Exchanges the routing: each token's experts (-1 for padding) and their weights, both [T, K].

        Returns those of the received rows, [R, K], with experts counted from this rank's first and -1 for any that is
        not here; the length of the longest message that was wanted; and the handle.
        """
        ranks = self.group.size()
        top_k = experts.shape[1]
        peers = experts // self.local_experts
        repeated = (peers[:, :, None] == peers[:, None, :]).tril(-1).any(2)
        peers = peers.masked_fill(repeated | (experts < 0), ranks).long()
        order, places, offsets = sort_by_key(peers.int(), ranks)

        rows = places - offsets[peers]
        counts = offsets.diff().clamp(max=self.message)
        sent = (peers < ranks) & (rows < self.message)
        wanted = offsets[:-1, None] + torch.arange(self.message, device=experts.device)  # [P, C]
        handle = {
            "senders": order[wanted.flatten().clamp(max=len(order) - 1)] // top_k,
            "returns": (peers * self.message + rows).masked_fill(~sent, -1).int(),
            "out": counts,
            "in": self._counts_in(counts),
        }

        # Expert numbers are exact in fp32, so they travel with their weights.
        routing = torch.cat([experts.float(), topk_weights], dim=1)[handle["senders"]].where(self._used(counts), -1)
        received, topk_weights = (
            self._exchange(routing, None, counts, False)().where(self._used(handle["in"]), -1).chunk(2, dim=1)
        )
        local = received.int() - self.group.rank() * self.local_experts
        return (
            local.masked_fill((local < 0) | (local >= self.local_experts), -1),
            topk_weights,
            offsets.diff().max(),
            handle,
        )

    def dispatch(self, x: Tensor, handle: Handle) -> Callable[[], Tensor]:
        """Copies each token's row to the ranks that have its experts, [T, H] to [R, H]. Unused rows are undefined."""
        return self._exchange(x, handle["senders"], handle["out"], lasting=True)

    def combine(self, y: Tensor, handle: Handle) -> Callable[[Tensor | None], Tensor]:
        """Sums each token's rows, in a fixed order, onto a base: [R, H] to [T, H], the transpose of `dispatch`."""
        wait = self._exchange(y, None, handle["in"], lasting=False)
        return lambda base: combine(wait(), handle["returns"], base)


class AllToAllDispatcher(TokenDispatcher):
    """The dispatcher that sends whole messages by all-to-all. Rows that a message does not use have no expert."""

    def _counts_in(self, counts_out: Tensor) -> Tensor:
        return torch.full_like(counts_out, self.message)

    def _exchange(self, x: Tensor, picks: Tensor | None, counts: Tensor, lasting: bool) -> Callable[[], Tensor]:
        rows = x if picks is None else x.index_select(0, picks)
        received = torch.empty_like(rows)
        work = dist.all_to_all_single(received, rows, group=self.group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return received

        return wait


def symmetric_buffer_bytes(ranks: int, message: int, row: int, top_k: int) -> int:
    """The size of a `PeerDispatcher`'s buffer.

    `row` is the bytes of a token's vector. Its experts and their weights travel in a transfer of their own.
    """
    return ranks * message * max(row, 2 * top_k * 4)


class PeerDispatcher(TokenDispatcher):
    """The dispatcher that writes into the other ranks' symmetric memory. Only the rows that are used cross a link."""

    def __init__(self, group: dist.ProcessGroup, local_experts: int, message: int, buffer: SymmetricBuffer) -> None:
        super().__init__(group, local_experts, message)
        self.buffer = buffer

    def _counts_in(self, counts_out: Tensor) -> Tensor:
        return self.buffer.swap(counts_out[:, None], None, torch.ones_like(counts_out), 1)().flatten().clone()

    def _exchange(self, x: Tensor, picks: Tensor | None, counts: Tensor, lasting: bool) -> Callable[[], Tensor]:
        wait = self.buffer.swap(x, picks, counts, self.message)
        return (lambda: wait().clone()) if lasting else wait
