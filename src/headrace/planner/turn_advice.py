"""The refusal of a sampler's turn that does not fit: its sizes, and the nearest settings that do."""

import math
from collections.abc import Iterator
from dataclasses import replace

from headrace.errors import UserError
from headrace.planner.advice import Change, format_size, spell, to_nvfp4
from headrace.planner.request import PlanRequest
from headrace.planner.search import search
from headrace.planner.strategy import Strategy
from headrace.planner.turns import Demand, estimate_turn, resident_bytes

_GROWTH = (1.0, 1.05, 1.1, 1.25, 1.5, 2.0, 4.0)  # the budgets that are tried, over the bytes that are surely needed


def _fits(request: PlanRequest, demand: Demand) -> bool:
    strategy = search(request)
    return strategy is not None and estimate_turn(request, strategy, demand) is not None


def _changes(request: PlanRequest) -> Iterator[Change]:
    """The changes that make the weights smaller, or let more state wait on the host."""
    options = request.options
    if options.host_memory:
        yield {"host_memory": None}
    if options.dtype == "float32":
        yield {"dtype": "bfloat16"}
    yield {"weight_format": "mxfp8"}
    yield from to_nvfp4(request)


def _settings_that_fit(request: PlanRequest, demand: Demand) -> Iterator[str]:
    options = request.options
    for wanted in _changes(request):
        change = {name: value for name, value in wanted.items() if getattr(options, name) != value}
        if change and _fits(request.with_options(**change), demand):
            yield spell(change, options)


def _memory_that_fits(request: PlanRequest, demand: Demand, needed: float) -> Iterator[str]:
    """The first budget that fits, if there is one. It may take a larger GPU."""
    unit, name = (2**30, "GiB") if needed >= 2**30 else (2**20, "MiB")
    for count in sorted({math.ceil(max(needed, request.room.gpu) * growth / unit) for growth in _GROWTH}):
        machine = replace(request.machine, gpu=max(request.machine.gpu, count * unit))
        if _fits(replace(request.with_options(gpu_memory=f"{count}{name}"), machine=machine), demand):
            yield f"--gpu-memory {count}{name}" if machine == request.machine else f"a device with {count} {name} free"
            return


def explain_no_turn(request: PlanRequest, strategy: Strategy, demand: Demand) -> str:
    """The message for a turn that does not fit."""
    room = request.room
    weights = resident_bytes(strategy)
    cache = demand.least_bytes
    rest = demand.workspace + room.reserved
    remedies = [*_settings_that_fit(request, demand), *_memory_that_fits(request, demand, weights + cache + rest)]
    limit = "--gpu-memory allows" if room.gpu == request.options.gpu_memory_bytes else "there are"
    return (
        f"Sampling does not fit. It needs the whole model resident{' on each rank' * (request.mesh.ranks > 1)}: "
        f"{format_size(weights)} of weights, at least {format_size(cache)} of cache and {format_size(rest)} to work in"
        f"{', beside what training cannot give up' * strategy.trains}, where {limit} {format_size(room.gpu)}. "
        + (f"Each of these fits: {'; '.join(remedies)}." if remedies else "No single change of options makes it fit.")
        + (" Shorter prompts or fewer new tokens need less cache." if cache > weights / 10 else "")
    )


def check_turn_fits(request: PlanRequest, strategy: Strategy, demand: Demand) -> None:
    """Refuses a turn that cannot fit, before any weight is loaded."""
    if estimate_turn(request, strategy, demand) is None:
        raise UserError(explain_no_turn(request, strategy, demand))
