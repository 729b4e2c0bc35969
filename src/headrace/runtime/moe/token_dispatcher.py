"""The interface of expert parallelism's token dispatchers, and their capacity.

P ranks each hold L experts. A token goes once to each rank that holds any of its experts, in messages of C rows, so a
rank receives R = P * C rows. All shapes are static.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Handle = Any
"""The state with which one micro-batch's dispatch is repeated or reversed. Only its dispatcher looks inside."""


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


class Dispatched(NamedTuple):
    """The tokens that a rank has received. A row without any expert here is undefined, and so are its weights."""

    rows: Tensor  # [R, H]
    experts: Tensor  # [R, K] int32, counted from this rank's first; -1 for one that is not here
    topk_weights: Tensor  # [R, K] fp32
    longest: Tensor  # the `tokens_per_peer` that this rank needed in order to send all of its tokens
    handle: Handle


class TokenDispatcher(ABC):
    """The token dispatcher: sends each token to the ranks of its experts (dispatch), and sums the results (combine).

    Its methods are collective. One that returns a function has only started its transfer, and that function waits for
    it. No other exchange may come between the two. `overlap` says that other work will.
    """

    @abstractmethod
    def dispatch(self, x: Tensor, experts: Tensor, topk_weights: Tensor, overlap: bool) -> Callable[[], Dispatched]:
        """Sends the tokens x [T, H], with their experts (-1 for padding) and those experts' weights, both [T, K]."""

    @abstractmethod
    def redispatch(self, x: Tensor, handle: Handle, overlap: bool) -> Callable[[], Tensor]:
        """Sends rows the way that an earlier dispatch went, [T, H] to [R, H]."""

    @abstractmethod
    def dispatch_backward(
        self, drows: Tensor, dtopk_weights: Tensor, handle: Handle
    ) -> Callable[[Tensor | None], tuple[Tensor, Tensor]]:
        """The transpose of `dispatch`: the gradients of x and of the weights. The wait adds the first to a base.

        `dtopk_weights` [R, K] must be zero for experts that are not here.
        """

    @abstractmethod
    def combine(self, y: Tensor, handle: Handle, base: Tensor | None) -> Tensor:
        """Sums each token's rows, in a fixed order, onto a base: [R, H] to [T, H]."""

    def combine_backward(self, dy: Tensor, handle: Handle) -> Tensor:
        """The transpose of `combine`, [T, H] to [R, H]."""
        return self.redispatch(dy, handle, overlap=False)()
