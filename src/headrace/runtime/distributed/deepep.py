"""DeepEP's two buffers behind one interface, with static shapes and no wait on the host. It is an optional package.

P ranks each send T tokens, and each has room for all R = P * T of them.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.errors import UserError, one_line
from headrace.schedule.exchange import OR_COLLECTIVE, TokenShape

_Result = TypeVar("_Result")
_Received = tuple[Tensor, Tensor, Tensor, Any]  # rows [R, H], experts [R, K], their weights, and a handle
_ELASTIC_SMS = 24  # Left to itself, each rank would derive a number from what `nvidia-smi` and `ibstat` print.


def check_library(device: torch.device, spans_nodes: bool) -> None:
    """Refuses a DeepEP that is missing, too old for the group, or not built for this rank's GPU."""
    try:
        deep_ep = importlib.import_module("deep_ep")
    except (ImportError, OSError, AssertionError, RuntimeError) as error:  # It checks CUDA and NCCL as it loads.
        raise UserError(
            f"--exchange deepep cannot import deep_ep ({one_line(error)}). Install DeepEP 1.2.1 or later as "
            f"https://github.com/deepseek-ai/DeepEP describes, or {OR_COLLECTIVE}"
        ) from error
    if spans_nodes and not hasattr(deep_ep, "ElasticBuffer"):
        raise UserError(
            "--exchange deepep needs DeepEP 2 for a group that spans nodes, since this release would make the host "
            f"wait for each dispatch. Upgrade it, keep each --ep group within a node, or {OR_COLLECTIVE}"
        )
    _check_gpu(deep_ep, device)


def _check_gpu(deep_ep: Any, device: torch.device) -> None:
    if device.type != "cuda":
        raise UserError("--exchange deepep needs GPUs, and this run has none. Use --exchange collective.")
    if deep_ep.Buffer.is_sm90_compiled() and torch.cuda.get_device_capability(device) < (9, 0):
        raise UserError(
            "--exchange deepep has a DeepEP that is built for Hopper or later, and the "
            f"{torch.cuda.get_device_name(device)} is older. Build it for this GPU, or {OR_COLLECTIVE}"
        )


class DeepEpBuffer(ABC):
    """One of DeepEP's buffers. Collective: all ranks of its group make, call and destroy it at the same points.

    Each call forks DeepEP's own stream from the current one, and joins it. Operands must be contiguous.
    """

    _buffer: Any

    def __init__(self, ranks: int, shape: TokenShape, device: torch.device) -> None:
        self._deep_ep = importlib.import_module("deep_ep")
        self._index_dtype = getattr(self._deep_ep, "topk_idx_t", torch.int64)  # Later releases can be built for int32.
        self._ranks = ranks
        self._experts = -(-shape.experts // ranks) * ranks  # with the padding on the last ranks
        self._stream = torch.cuda.Stream(device, -1) if device.type == "cuda" else None

    @abstractmethod
    def dispatch(self, x: Tensor, experts: Tensor, topk_weights: Tensor) -> _Received:
        """Sends tokens to their experts. Unused rows get -1 for each expert, and are otherwise undefined."""

    @abstractmethod
    def redispatch(self, x: Tensor, handle: Any) -> Tensor:
        """Sends rows the way that an earlier dispatch went."""

    @abstractmethod
    def combine(self, y: Tensor, handle: Any, base: Tensor | None) -> Tensor:
        """Sums each token's rows onto a base."""

    @abstractmethod
    def combine_with_weights(self, y: Tensor, topk_weights: Tensor, handle: Any) -> tuple[Tensor, Tensor]:
        """Sums each token's rows, and returns to it a value for each of its experts, [R, K] to [T, K]."""

    def start(self, call: Callable[[], _Result]) -> Callable[[], _Result]:
        """Runs one of the calls above on a side stream, and returns a wait for it. The results are in its memory.

        DeepEP's own asynchronous mode marks its operands and results with `record_stream`. A graph's capture cannot
        use such memory again, and so would keep every layer's tokens of every micro-batch.
        """
        stream = self._stream
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = call()

        def wait() -> _Result:
            nonlocal call
            if stream:
                torch.cuda.current_stream().wait_stream(stream)
            del call  # It held the operands, so that their memory was not used again before the join.
            return result

        return wait

    def destroy(self) -> None:
        self._buffer.destroy()


class NodeBuffer(DeepEpBuffer):
    """DeepEP's `Buffer`, for the ranks of one node. Tokens pass through queues, so it serves any number of them."""

    def __init__(self, host_group: dist.ProcessGroup, shape: TokenShape, device: torch.device) -> None:
        ranks = host_group.size()
        super().__init__(ranks, shape, device)
        buffer = self._deep_ep.Buffer
        configs = (buffer.get_dispatch_config(ranks), buffer.get_combine_config(ranks))
        size = max(config.get_nvl_buffer_size_hint(shape.width * torch.bfloat16.itemsize, ranks) for config in configs)
        # Its destructor would wait for the other ranks, also after a failure.
        self._buffer = buffer(host_group, num_nvl_bytes=size, explicitly_destroy=True)

    def dispatch(self, x: Tensor, experts: Tensor, topk_weights: Tensor) -> _Received:
        experts = experts.to(self._index_dtype)
        per_rank, _, per_expert, is_token_in_rank, _ = self._buffer.get_dispatch_layout(experts, self._experts)
        rows, experts, topk_weights, _, handle, _ = self._buffer.dispatch(
            x,
            num_tokens_per_rank=per_rank,
            is_token_in_rank=is_token_in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=experts,
            topk_weights=topk_weights,
            num_worst_tokens=self._ranks * len(x),
        )
        return rows, experts, topk_weights, handle

    def redispatch(self, x: Tensor, handle: Any) -> Tensor:
        # The handle gives the size. With `num_worst_tokens`, the kernel would mark experts that this call has none of.
        return self._buffer.dispatch(x, handle=handle)[0]

    def combine(self, y: Tensor, handle: Any, base: Tensor | None) -> Tensor:
        return self._buffer.combine(y, handle, bias=base)[0]

    def combine_with_weights(self, y: Tensor, topk_weights: Tensor, handle: Any) -> tuple[Tensor, Tensor]:
        return self._buffer.combine(y, handle, topk_weights=topk_weights)[:2]


class ElasticBuffer(DeepEpBuffer):
    """DeepEP 2's `ElasticBuffer`, for `tokens` from each rank of several nodes. It uses the group's NCCL communicator.

    Its kernel traps on a token that names an expert twice, as a hash router's or a replayed one may. So such weights
    travel as their sum. The expert's result is linear in its weight, so each has the sum's gradient.
    """

    def __init__(self, group: dist.ProcessGroup, shape: TokenShape, device: torch.device, tokens: int) -> None:
        super().__init__(group.size(), shape, device)
        self._buffer = self._deep_ep.ElasticBuffer(
            group, num_max_tokens_per_rank=tokens, hidden=shape.width, num_topk=shape.top_k, explicitly_destroy=True
        )

    def dispatch(self, x: Tensor, experts: Tensor, topk_weights: Tensor) -> _Received:
        firsts = (experts[:, :, None] == experts[:, None, :]).int().argmax(2)  # [T, K]: where each is first named
        repeated = firsts != torch.arange(experts.shape[1], device=x.device)
        rows, experts, topk_weights, handle, _ = self._buffer.dispatch(
            x,
            topk_idx=experts.masked_fill(repeated, -1).to(self._index_dtype),
            topk_weights=torch.zeros_like(topk_weights).scatter_add_(1, firsts, topk_weights),
            num_experts=self._experts,
            num_sms=_ELASTIC_SMS,
            do_cpu_sync=False,
        )
        unused = torch.arange(len(rows), device=x.device) >= handle.psum_num_recv_tokens_per_scaleup_rank[-1]
        return rows, experts.masked_fill(unused[:, None], -1), topk_weights, (handle, firsts)

    def redispatch(self, x: Tensor, handle: Any) -> Tensor:
        return self._buffer.dispatch(x, handle=handle[0], num_sms=_ELASTIC_SMS)[0]

    def combine(self, y: Tensor, handle: Any, base: Tensor | None) -> Tensor:
        return self._buffer.combine(y, handle[0], bias=base)[0]

    def combine_with_weights(self, y: Tensor, topk_weights: Tensor, handle: Any) -> tuple[Tensor, Tensor]:
        own, firsts = handle
        total, by_token, _ = self._buffer.combine(y, own, topk_weights=topk_weights)
        return total, by_token.gather(1, firsts)
