"""The token dispatchers that lay their messages out themselves: over all-to-all, or into the other ranks' memory."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.kernels.moe.combine import combine
from headrace.runtime.distributed.symmetric_memory import SymmetricBuffer
from headrace.runtime.moe.token_dispatcher import Dispatched, TokenDispatcher, sort_by_key


class _Layout(NamedTuple):
    """The handle: where one micro-batch's tokens lie in the messages."""

    senders: Tensor  # [R], the token in each row that is sent
    returns: Tensor  # [T, K] int32, each token's rows; -1 for none
    counts_out: Tensor  # [P], the rows that each message uses
    counts_in: Tensor


class _MessageDispatcher(TokenDispatcher):
    """A dispatcher that swaps a message of `message` rows with each rank. A subclass says how messages travel."""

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

    def _lay_out(self, experts: Tensor) -> tuple[_Layout, Tensor]:
        """The tokens' places in the messages, and the length of the longest message that was wanted."""
        ranks = self.group.size()
        peers = experts // self.local_experts
        repeated = (peers[:, :, None] == peers[:, None, :]).tril(-1).any(2)
        peers = peers.masked_fill(repeated | (experts < 0), ranks).long()
        order, places, offsets = sort_by_key(peers.int(), ranks)

        rows = places - offsets[peers]
        counts = offsets.diff().clamp(max=self.message)
        sent = (peers < ranks) & (rows < self.message)
        wanted = offsets[:-1, None] + torch.arange(self.message, device=experts.device)  # [P, C]
        layout = _Layout(
            senders=order[wanted.flatten().clamp(max=len(order) - 1)] // experts.shape[1],
            returns=(peers * self.message + rows).masked_fill(~sent, -1).int(),
            counts_out=counts,
            counts_in=self._counts_in(counts),
        )
        return layout, offsets.diff().max()

    def _send_routing(self, experts: Tensor, topk_weights: Tensor, layout: _Layout) -> tuple[Tensor, Tensor]:
        """The experts and the weights of the rows that will arrive. Expert numbers are exact in fp32."""
        routing = torch.cat([experts.float(), topk_weights], dim=1)[layout.senders]
        wait = self._exchange(routing.where(self._used(layout.counts_out), -1), None, layout.counts_out, lasting=False)
        received, topk_weights = wait().where(self._used(layout.counts_in), -1).chunk(2, dim=1)
        local = received.int() - self.group.rank() * self.local_experts
        return local.masked_fill((local < 0) | (local >= self.local_experts), -1), topk_weights

    def _send_back(self, y: Tensor, layout: _Layout) -> Callable[[Tensor | None], Tensor]:
        wait = self._exchange(y, None, layout.counts_in, lasting=False)
        return lambda base: combine(wait(), layout.returns, base)

    def dispatch(self, x: Tensor, experts: Tensor, topk_weights: Tensor, overlap: bool) -> Callable[[], Dispatched]:
        layout, longest = self._lay_out(experts)
        routing = self._send_routing(experts, topk_weights, layout)
        wait = self.redispatch(x, layout, overlap)
        return lambda: Dispatched(wait(), *routing, longest, layout)

    def redispatch(self, x: Tensor, handle: _Layout, overlap: bool) -> Callable[[], Tensor]:
        return self._exchange(x, handle.senders, handle.counts_out, lasting=True)

    def dispatch_backward(
        self, drows: Tensor, dtopk_weights: Tensor, handle: _Layout
    ) -> Callable[[Tensor | None], tuple[Tensor, Tensor]]:
        by_token = self.combine(dtopk_weights, handle, None)
        wait = self._send_back(drows, handle)
        return lambda base: (wait(base), by_token)

    def combine(self, y: Tensor, handle: _Layout, base: Tensor | None) -> Tensor:
        return self._send_back(y, handle)(base)


class AllToAllDispatcher(_MessageDispatcher):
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


class PeerDispatcher(_MessageDispatcher):
    """The dispatcher that writes into the other ranks' symmetric memory. Only the rows that are used cross a link."""

    def __init__(self, group: dist.ProcessGroup, local_experts: int, message: int, buffer: SymmetricBuffer) -> None:
        super().__init__(group, local_experts, message)
        self.buffer = buffer

    def _counts_in(self, counts_out: Tensor) -> Tensor:
        return self.buffer.swap(counts_out[:, None], None, torch.ones_like(counts_out), 1)().flatten().clone()

    def _exchange(self, x: Tensor, picks: Tensor | None, counts: Tensor, lasting: bool) -> Callable[[], Tensor]:
        wait = self.buffer.swap(x, picks, counts, self.message)
        return (lambda: wait().clone()) if lasting else wait
