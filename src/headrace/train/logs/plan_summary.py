"""What the report needs to know of a run's plan, at a size that does not grow with it."""

import itertools
import math
from typing import Any

from headrace.planner.advice import describe_batch, describe_offload
from headrace.planner.simulate import simulate
from headrace.schedule.plan import Op
from headrace.train.setup import Setup

_SLOTS = 1000


def _activity(op: Op) -> str:
    if op.use is not None:
        return "token exchange" if op.group else op.use.phase
    if op.kind in ("gather", "reload", "load"):
        return "arrival"
    if op.kind in ("offload", "evict", "store"):
        return "copy to host"
    return "reduction" if op.is_transfer else "update"


def summarise_plan(setup: Setup, steps: int) -> dict[str, Any]:
    """Each stream is a list of [activity, slots]: what it does in the middle of each thousandth of a simulated step."""
    strategy, hardware = setup.strategy, setup.machine.hardware
    simulation = simulate(strategy.plan, hardware, strategy.costs)
    streams = {name: [""] * _SLOTS for name in strategy.plan.streams}
    for op in strategy.plan.ops:
        start, end = (
            min(math.ceil(times[op.id] / simulation.step * _SLOTS - 0.5), _SLOTS)
            for times in (simulation.starts, simulation.ends)
        )
        streams[op.stream][start:end] = [_activity(op)] * (end - start)
    return {
        "steps": steps,
        "summary": f"{describe_batch(strategy)}; {describe_offload(strategy)}",
        "hardware": hardware.name,
        "seconds": simulation.step,
        "streams": {
            name: [[activity, len(list(run))] for activity, run in itertools.groupby(slots)]
            for name, slots in streams.items()
            if any(slots)
        },
    }
