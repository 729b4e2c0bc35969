"""The summary of a run's plan that the report reads. Its size does not grow with the plan."""

import itertools
import math
from typing import Any

from headrace.planner.advice import describe_batch, describe_offload
from headrace.planner.hardware import Hardware
from headrace.planner.simulate import simulate
from headrace.planner.strategy import Strategy
from headrace.schedule.plan import Op

_TIME_BINS = 1000


def _activity(op: Op) -> str:
    if op.use is not None:
        return "token exchange" if op.group else op.use.phase
    if op.kind in ("land", "gather", "reload", "load"):
        return "arrival"
    if op.kind in ("offload", "evict", "store"):
        return "copy to host"
    return "reduction" if op.is_transfer else "update"


def summarise_plan(strategy: Strategy, hardware: Hardware, steps: int) -> dict[str, Any]:
    """Each stream is a list of [activity, bins]: what it does in the middle of each thousandth of a simulated step."""
    simulation = simulate(strategy.plan, hardware, strategy.costs)
    streams = {name: [""] * _TIME_BINS for name in strategy.plan.streams}
    for op in strategy.plan.ops:
        start, end = (
            min(math.ceil(times[op.id] / simulation.step * _TIME_BINS - 0.5), _TIME_BINS)
            for times in (simulation.starts, simulation.ends)
        )
        streams[op.stream][start:end] = [_activity(op)] * (end - start)
    return {
        "steps": steps,
        "summary": f"{describe_batch(strategy)}; {describe_offload(strategy)}",
        "hardware": hardware.name,
        "seconds": simulation.step,
        "streams": {
            name: [[activity, len(list(run))] for activity, run in itertools.groupby(bins)]
            for name, bins in streams.items()
            if any(bins)
        },
    }
