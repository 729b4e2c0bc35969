"""The rates of the links between ranks and to the host, as the keys of a hardware file."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
import yaml

from headrace.planner.hardware import Hardware, Link
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.distributed.nccl import all_gather
from headrace.runtime.storage import host_zeros
from headrace.schedule.mesh import Group, Mesh
from headrace.schedule.plan import Communicator

_BYTES = 256 << 20  # of a transfer
_LIGHT_BYTES = 4 << 20  # where ranks have no GPU of their own
_REPEATS = 10
_GROUPS: dict[Link, Group] = {"nvlink": "gtp", "network": "gtp_replicas"}  # of a mesh whose `gtp` is a node


class LinkRate(NamedTuple):
    name: str
    measured: float
    simulated: float


def _seconds(run: Callable[[], object], world: DistContext, device: torch.device) -> float:
    """The seconds that `run` takes on the slowest rank, while all run it. The first round warms up."""
    for _ in range(2):
        world.all_gather_object(None)
        began = time.perf_counter()
        for _ in range(_REPEATS):
            run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return float(max(world.all_gather_object((time.perf_counter() - began) / _REPEATS)))


def _gather_rate(world: DistContext, mesh: Mesh, over: Group, device: torch.device, size: int) -> float:
    """The GB/s that each rank sends."""
    group = world.group(mesh, Communicator(over, "gather dense"), device)
    part = torch.zeros(size // group.size(), dtype=torch.uint8, device=device)
    whole = part.repeat(group.size())
    with world.heartbeat.step(device):
        return (len(whole) - len(part)) / _seconds(lambda: all_gather(whole, part, group=group), world, device) / 1e9


def _host_rates(world: DistContext, device: torch.device, size: int) -> dict[str, float]:
    host = host_zeros(2 * size, torch.uint8, device).view(2, -1)
    held = torch.empty(2, size, dtype=torch.uint8, device=device)
    side = torch.cuda.Stream(device)

    def copy_in() -> None:
        held[0].copy_(host[0], non_blocking=True)

    def copy_out() -> None:
        with torch.cuda.stream(side):
            host[1].copy_(held[1], non_blocking=True)

    def both() -> None:
        copy_in()
        copy_out()

    ways = {"in": (copy_in, 1), "out": (copy_out, 1), "both": (both, 2)}
    return {way: copies * size / _seconds(run, world, device) / 1e9 for way, (run, copies) in ways.items()}


def measure_links(
    world: DistContext, device: torch.device, host: float, table: Hardware
) -> tuple[Hardware, list[LinkRate]]:
    """The hardware `table`, with what could be measured. `host` is the memory that a rank may pin there."""
    size = _BYTES if device.type == "cuda" and not world.shares_gpus else _LIGHT_BYTES
    mesh = Mesh(world.size, gtp=table.ranks_per_node(world.size))
    rates = []
    measured: dict[str, Any] = {"host_gib": max(host / 2**30, 1)}
    for link, over in _GROUPS.items():
        if mesh.size(over) > 1:
            rate = _gather_rate(world, mesh, over, device, size)
            rates.append(
                LinkRate(
                    f"All-gather {'within a node' if link == 'nvlink' else 'between nodes'}, GB/s",
                    rate,
                    table.link_rate(link) / 1e9,
                )
            )
            measured[f"{link}_gb_per_s"] = rate / table.link_efficiency
    if device.type == "cuda":
        measured["memory_gib"] = torch.cuda.get_device_properties(device).total_memory / 2**30
        for way, rate in _host_rates(world, device, size).items():
            key = f"host_{way}_gb_per_s"
            rates.append(LinkRate(f"Host link, {way}, GB/s", rate, getattr(table, key)))
            measured[key] = rate
    measured = {key: float(f"{value:.4g}") for key, value in measured.items()}
    return replace(table, **measured), rates


def hardware_file(hardware: Hardware, real: bool) -> str:
    figures = asdict(hardware)
    heading = f"# `headrace bench` measured the links and the memory. The rest is that of {figures.pop('name')}.\n"
    warning = "" if real else "# Its ranks had no GPUs of their own, so these are not the rates of real links.\n"
    return heading + warning + yaml.safe_dump(figures, sort_keys=False)
