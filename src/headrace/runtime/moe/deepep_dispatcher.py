"""The token dispatcher on DeepEP, which lays the tokens out itself."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from headrace.runtime.distributed.deepep import DeepEpBuffer
from headrace.runtime.moe.token_dispatcher import Dispatched, Handle, TokenDispatcher


class DeepEpDispatcher(TokenDispatcher):
    """The dispatcher that calls DeepEP. It has room for every token of the group, so no message overflows.

    Rows that arrive on the side stream are copied. FC1 saves them, and the allocator keeps each stream's memory apart,
    so what backward frees of them could otherwise not hold gradients.
    """

    def __init__(self, buffer: DeepEpBuffer) -> None:
        self.buffer = buffer

    def dispatch(self, x: Tensor, experts: Tensor, topk_weights: Tensor, overlap: bool) -> Callable[[], Dispatched]:
        send = partial(self.buffer.dispatch, x.contiguous(), experts.contiguous(), topk_weights.contiguous())
        arrive = self.buffer.start(send) if overlap else send

        def wait() -> Dispatched:
            rows, local, weights, handle = arrive()
            longest = torch.zeros((), dtype=torch.int64, device=rows.device)
            return Dispatched(rows.clone() if overlap else rows, local.int(), weights, longest, handle)

        return wait

    def redispatch(self, x: Tensor, handle: Handle, overlap: bool) -> Callable[[], Tensor]:
        send = partial(self.buffer.redispatch, x.contiguous(), handle)
        if not overlap:
            return send
        arrive = self.buffer.start(send)
        return lambda: arrive().clone()

    def dispatch_backward(
        self, drows: Tensor, dtopk_weights: Tensor, handle: Handle
    ) -> Callable[[Tensor | None], tuple[Tensor, Tensor]]:
        operands = (drows.contiguous(), dtopk_weights.contiguous(), handle)
        arrive = self.buffer.start(partial(self.buffer.combine_with_weights, *operands))

        def wait(base: Tensor | None) -> tuple[Tensor, Tensor]:
            dx, by_token = arrive()
            return dx if base is None else base + dx, by_token

        return wait

    def combine(self, y: Tensor, handle: Handle, base: Tensor | None) -> Tensor:
        return self.buffer.combine(y.contiguous(), handle, None if base is None else base.contiguous())
