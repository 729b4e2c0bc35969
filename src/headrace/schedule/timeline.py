"""A simulated step in Chrome's trace-event format, which Perfetto opens. Each stream is a track."""

from typing import Any

from headrace.schedule.plan import Plan
from headrace.schedule.simulate import Simulation


def trace(plan: Plan, simulation: Simulation) -> dict[str, Any]:
    tracks = {stream: number for number, stream in enumerate(plan.streams, 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": f"Simulated step: {plan.mesh}"}},
        *({"ph": "M", "name": "thread_name", "pid": 1, "tid": tracks[name], "args": {"name": name}} for name in tracks),
    ]
    for op in plan.ops:
        # Perfetto counts whole nanoseconds, and drops a slice that rounding has made overlap its neighbour.
        start, end = (round(times[op.id] * 1e9) for times in (simulation.starts, simulation.ends))
        if end > start:
            transfer = simulation.transfers[op.id]
            moved = [*transfer.sent.items(), ("host", transfer.copied_in + transfer.copied_out)]
            sent = {f"{link} bytes": size for link, size in moved if size}
            awaited = {"waits for": [plan.describe(plan.ops[target]) for target in op.waits]} if op.waits else {}
            name = "optimizer update" if op.kind == "end" else plan.describe(op)
            place = {"pid": 1, "tid": tracks[op.stream], "ts": start / 1e3, "dur": (end - start) / 1e3}
            events.append({"ph": "X", "name": name, "cat": op.kind, **place, "args": sent | awaited})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
