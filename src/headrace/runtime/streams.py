"""CUDA streams and events: issues a plan's operations, each on its stream, behind its waits and before its event."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle

import torch

from headrace.schedule.plan import COMPUTE, Op, Plan


class Streams:
    """A plan's CUDA streams.

    The compute stream is the caller's current one. On the CPU, operations simply run in the order of issue.
    """

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan = plan
        self.on_gpu = device.type == "cuda"
        # A lower number goes first. A transfer must not wait for a long kernel to give up the GPU, and deferred
        # gradients only fill what the uses leave.
        deferred = {name for op in plan.ops for name in op.defers}
        filling = {op.stream for op in plan.ops if op.kind == "ready" and op.weight in deferred}
        self.compute_priority = -1 if filling else 0
        priorities = {name: 0 if name in filling else self.compute_priority - 1 for name in plan.streams}
        self.side = {
            name: torch.cuda.Stream(device, x) for name, x in priorities.items() if self.on_gpu and name != COMPUTE
        }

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


class Lanes:
    """Streams for many independent launches within one operation. Each kernel then starts as another drains.

    Only a capture uses them. Eager launches are bound by the host, which changing streams would slow further.
    """

    def __init__(self, device: torch.device, count: int = 4) -> None:
        self._streams = [torch.cuda.Stream(device) for _ in range(count if device.type == "cuda" else 0)]

    def run(self, launch: Callable[[str], None], names: Sequence[str]) -> None:
        """Launches each name's work behind that of the current stream, which then waits for it all."""
        if not (self._streams and torch.cuda.is_current_stream_capturing()):
            for name in names:
                launch(name)
            return
        current = torch.cuda.current_stream()
        for stream in self._streams:
            stream.wait_stream(current)
        for name, stream in zip(names, cycle(self._streams)):
            with torch.cuda.stream(stream):
                launch(name)
        for stream in self._streams:
            current.wait_stream(stream)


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
