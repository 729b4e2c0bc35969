"""CUDA streams and events: issues a plan's operations, each on its stream, behind its waits and before its event."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from headrace.schedule.plan import COMPUTE, Op, Plan


class Streams:
    """A plan's CUDA streams.

    The compute stream is the caller's current one. On the CPU, operations simply run in the order of issue.
    """

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan = plan
        self.on_gpu = device.type == "cuda"
        # At a higher priority, so that a transfer need not wait for a long kernel to give up the GPU.
        self.side = {name: torch.cuda.Stream(device, -1) for name in plan.streams if self.on_gpu and name != COMPUTE}

    def issue(self, perform: Callable[[Op], None]) -> None:
        if not self.on_gpu:
            for op in self.plan.ops:
                perform(op)
            return
        streams = {COMPUTE: torch.cuda.current_stream(), **self.side}
        events: dict[int, torch.cuda.Event] = {}
        for op in self.plan.ops:
            stream = streams[op.stream]
            for target in op.waits:
                stream.wait_event(events[target])
            with torch.cuda.stream(stream):
                perform(op)
            if op.id in self.plan.awaited:  # The one place where events are recorded, whatever the operation did.
                events[op.id] = stream.record_event()


@contextmanager
def gc_paused() -> Iterator[None]:
    """Keeps Python's cycle collector out of work that it would stall or break, such as a graph capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
