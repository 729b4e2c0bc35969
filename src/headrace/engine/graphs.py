"""Captures a plan as CUDA graphs. Each function returns the one that replays the step."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from headrace.errors import UserError
from headrace.runtime.streams import Streams, gc_paused
from headrace.schedule.plan import COMPUTE, Op

Perform = Callable[[Op], None]


@contextmanager
def _capture(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, pool: Any) -> Iterator[None]:
    with torch.cuda.stream(stream):
        # NCCL's watchdog thread queries events, which the default mode would count as a breach of the capture.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        except BaseException:
            # Ending it with streams still forked fails too, and must not hide the cause, such as a lack of memory.
            with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()


def _full(streams: Streams, perform: Perform, compute: torch.cuda.Stream, pool: Any) -> Callable[[], None]:
    """One graph for the whole step."""
    graph = torch.cuda.CUDAGraph()
    with _capture(graph, compute, pool):
        streams.issue(perform)
    return graph.replay


def _local(streams: Streams, perform: Perform, compute: torch.cuda.Stream, pool: Any) -> Callable[[], None]:
    """A graph for each operation that computes. Transfers, waits and events stay between the replays, as in eager."""
    # Graphs may share memory only if they replay in the order of their capture, which holds within a stream.
    places = {name: (stream, torch.cuda.graph_pool_handle()) for name, stream in streams.side.items()}
    places[COMPUTE] = (compute, pool or torch.cuda.graph_pool_handle())
    graphs = {op.id: torch.cuda.CUDAGraph() for op in streams.plan.ops if not op.is_transfer}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # Such as a replica's share of the norm.
        for op in streams.plan.ops:
            if op.id in graphs:
                with _capture(graphs[op.id], *places[op.stream]):
                    perform(op)
    return lambda: streams.issue(lambda op: graphs[op.id].replay() if op.id in graphs else perform(op))


def _collect() -> None:
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()  # Graphs get their own pool, and cannot use what the warm-up left cached.


def capture(
    mode: str, streams: Streams, perform: Perform, compute: torch.cuda.Stream, pool: Any = None
) -> Callable[[], None]:
    """Captures the plan in `mode`, "full" or "local". `compute` is the stream on which the step was warmed up."""
    _collect()
    with gc_paused():  # Destroying some other graph would invalidate the capture.
        return (_full if mode == "full" else _local)(streams, perform, compute, pool)


def capture_function(function: Callable[[], None], stream: torch.cuda.Stream) -> Callable[[], None]:
    """Captures work that needs no plan. It first runs once on `stream`, which compiles its kernels."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    _collect()
    graph = torch.cuda.CUDAGraph()
    with gc_paused(), _capture(graph, stream, None):
        function()
    return graph.replay


def release(tensor: Tensor) -> None:
    """Frees a tensor's memory now, whatever views of it are still held."""
    tensor.untyped_storage().resize_(0)


class LendingGraph:
    """A captured plan whose activations lie in one `block` of bytes, which others may use between its replays.

    The graph's private pool starts as one free block, from which the capture cuts its tensors. They are all dead by
    its end, so the block can be allocated again. A replay overwrites it, as with any graphs that share a pool.
    """

    def __init__(self, mode: str, streams: Streams, perform: Perform, compute: torch.cuda.Stream, size: int) -> None:
        self._stream = compute
        self._pool = torch.cuda.graph_pool_handle()
        # They stay, since destroying a graph frees its stream's cuBLAS workspace (pytorch/pytorch#193402).
        self._empty_graphs: list[torch.cuda.CUDAGraph] = []
        _collect()
        self._allocate(size)
        self._replay = capture(mode, streams, perform, compute, self._pool)
        _collect()
        reserved = torch.cuda.memory_reserved()
        self.block = self._allocate(size)
        if torch.cuda.memory_reserved() - reserved >= size:
            raise UserError(
                "Sampling needs the memory of the training step's CUDA graph, and torch's allocator does not reuse it. "
                "Unset PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, or use --cuda-graph off."
            )

    def _allocate(self, size: int) -> Tensor:
        """Allocates from the pool, by capturing a graph that does nothing else."""
        self._empty_graphs.append(torch.cuda.CUDAGraph())
        with gc_paused(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            with _capture(self._empty_graphs[-1], self._stream, self._pool):
                return torch.empty(size, dtype=torch.uint8, device=self._stream.device)

    def __call__(self) -> None:
        self._replay()
