"""Captures a plan as CUDA graphs. Each function returns the one that replays the step."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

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


def _full(streams: Streams, perform: Perform, compute: torch.cuda.Stream) -> Callable[[], None]:
    """One graph for the whole step."""
    graph = torch.cuda.CUDAGraph()
    with _capture(graph, compute, None):
        streams.issue(perform)
    return graph.replay


def _local(streams: Streams, perform: Perform, compute: torch.cuda.Stream) -> Callable[[], None]:
    """A graph for each operation that computes. Transfers, waits and events stay between the replays, as in eager."""
    # Graphs may share memory only if they replay in the order of their capture, which holds within a stream.
    places = {
        name: (stream, torch.cuda.graph_pool_handle()) for name, stream in {COMPUTE: compute, **streams.side}.items()
    }
    graphs = {op.id: torch.cuda.CUDAGraph() for op in streams.plan.ops if not op.is_transfer}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # Such as a replica's share of the norm.
        for op in streams.plan.ops:
            if op.id in graphs:
                with _capture(graphs[op.id], *places[op.stream]):
                    perform(op)
    return lambda: streams.issue(lambda op: graphs[op.id].replay() if op.id in graphs else perform(op))


def capture(mode: str, streams: Streams, perform: Perform, compute: torch.cuda.Stream) -> Callable[[], None]:
    """Captures the plan in `mode`, "full" or "local". `compute` is the stream on which the step was warmed up."""
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()  # Graphs get their own pool, and cannot use what the warm-up left cached.
    with gc_paused():  # Destroying some other graph would invalidate the capture.
        return (_full if mode == "full" else _local)(streams, perform, compute)
