"""The simulator: plays a plan on one rank of given hardware, for when each operation runs and what it sends.

An operation starts as `plan.py` defines. A collective then spends its latency, and sends its bytes. Transfers that are
on one link at once share it equally, and the host link's two directions also share a common limit. Only the compute
stream runs kernels, and transfers do not slow them. All ranks are taken to keep the same pace.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.base.cost import Work
from headrace.planner.costs import Costs, seconds
from headrace.planner.hardware import Hardware, Link
from headrace.planner.memory import Memory, count_memory
from headrace.schedule.mesh import Group, Mesh
from headrace.schedule.plan import Op, Plan


@dataclass(frozen=True)
class Transfer:
    """The latency and the bytes of one operation's communication."""

    latency: float = 0  # seconds
    sent: Mapping[Link, int] = field(default_factory=dict)  # bytes. As many are received.
    copied_in: int = 0  # bytes from the host, before any are sent
    copied_out: int = 0


@dataclass(frozen=True)
class Simulation:
    """A simulated step. Times are in seconds, and sequences are indexed by an operation's id."""

    step: float
    exposed: float  # The compute stream runs no kernel: it waits for a transfer, or exchanges tokens.
    memory: Memory
    starts: Sequence[float]
    ends: Sequence[float]
    transfers: Sequence[Transfer]


def simulate(plan: Plan, hardware: Hardware, costs: Costs) -> Simulation:
    groups = {name.group for name in plan.communicators}
    routes = {group: _Route(plan.mesh, group, hardware) for group in groups}
    transfers = [_transfer(plan, op, costs, routes[op.group]) if op.group else Transfer() for op in plan.ops]
    transfers = [_with_copies(transfer, plan, op, costs) for op, transfer in zip(plan.ops, transfers, strict=True)]
    for first, *others in plan.gathers.values():
        for other in others:
            transfers[first.id] = _together(transfers[first.id], transfers[other.id])
            transfers[other.id] = Transfer()
    kernels = [seconds(costs.work(op), hardware) for op in plan.ops]
    for op in plan.ops:
        # Dequantisation runs beside compute but takes its bandwidth, so it is charged to the next use.
        if op.kind == "gather" and op.region and plan.weight_of(op).dequantizes:
            weight = plan.weight_of(op)
            user = next(later for later in range(op.id, len(plan.ops)) if plan.ops[later].use)
            kernels[user] += seconds(Work(traffic=op.region.size * (costs.values(weight) + costs.value_size)), hardware)
    phases = []
    for op, transfer, busy in zip(plan.ops, transfers, kernels, strict=True):
        sending: _Phase = {link: size / hardware.link_rate(link) for link, size in transfer.sent.items()}
        own = f"stream {op.stream}"
        overlapped = min(sum(seconds(x, hardware) for x in costs.work(op).overlapped), busy)
        steps = (
            _copying(transfer, hardware),
            {own: transfer.latency},
            sending | {own: overlapped},
            {own: busy - overlapped},
        )
        phases.append(deque(x for x in steps if any(x.values())))
    starts, ends = _play(plan, phases)
    # Both sums round, and a step without transfers should show exactly none.
    exposed = round(max(0.0, ends[-1] - math.fsum(kernels)), 9)
    return Simulation(ends[-1], exposed, count_memory(plan, costs), starts, ends, transfers)


def _together(first: Transfer, other: Transfer) -> Transfer:
    sent = {link: size + other.sent[link] for link, size in first.sent.items()}
    return replace(first, sent=sent, copied_in=first.copied_in + other.copied_in)


class _Route:
    """The links of a group's collectives. Where groups of one kind lie differently, the slowest sets the pace."""

    def __init__(self, mesh: Mesh, group: Group, hardware: Hardware) -> None:
        self.hardware = hardware
        self.size = mesh.size(group)
        domain = hardware.ranks_per_domain(mesh.ranks)
        groups = {mesh.members(group, rank) for rank in range(mesh.ranks)}
        self.near = min(min(Counter(rank // domain for rank in members).values()) for members in groups)
        self.domains = -(-self.size // self.near)

    def _latency(self, nvlink_hops: int, network_hops: int) -> float:
        gpu = self.hardware
        hops = nvlink_hops * gpu.nvlink_latency_us + network_hops * gpu.network_latency_us
        return (gpu.collective_latency_us + hops) * 1e-6

    def _around(self, size: int) -> dict[Link, int]:
        """A ring's bytes by link.

        Parallel rings leave a domain through different ranks, which split the network's part.
        """
        network = size // self.near if self.domains > 1 else 0
        return {"nvlink": size - network, "network": network}

    def ring(self, shard: int) -> Transfer:
        """An all-gather or a reduce-scatter."""
        latency = self._latency(self.size - self.domains, self.domains - 1)
        return Transfer(latency, self._around((self.size - 1) * shard))

    def all_reduce(self, size: int) -> Transfer:
        """An all-reduce. Latency matters for small ones, which NCCL sends up and down a tree of domains."""
        latency = self._latency(2 * (self.near - 1), 2 * math.ceil(math.log2(self.domains)))
        return Transfer(latency, self._around(2 * (self.size - 1) * size // self.size))

    def all_to_all(self, messages: Sequence[int]) -> Transfer:
        latency = self._latency(self.domains == 1, self.domains > 1)
        each = sum(messages)
        sent: dict[Link, int] = {"nvlink": (self.near - 1) * each, "network": (self.size - self.near) * each}
        return Transfer(len(messages) * latency, sent)


def _transfer(plan: Plan, op: Op, costs: Costs, route: _Route) -> Transfer:
    if op.use is not None:
        return route.all_to_all(costs.work(op).messages)
    if op.weight is None:
        return route.all_reduce(costs.step_sums)
    if op.region is None:
        return route.all_reduce(plan.mesh.share(plan.weight_of(op), 0).size * costs.gradient_size)
    each = costs.values(plan.weight_of(op)) if op.kind == "gather" else costs.gradient_size
    return route.ring(round(op.region.size // route.size * each))


def _with_copies(transfer: Transfer, plan: Plan, op: Op, costs: Costs) -> Transfer:
    """The transfer with the operation's copy from or to the host."""
    size: float
    if op.kind in ("offload", "reload"):
        size = costs.block_input
    elif op.kind in ("load", "store"):
        size = len(op.part or ()) * costs.on_host(plan.weight_of(op), plan.placement, op.kind)
    elif op.kind == "evict":
        size = plan.mesh.share(plan.weight_of(op), 0).size * costs.gradient_size
    elif op.kind == "gather" and op.weight in plan.placement.values:
        size = plan.mesh.share(plan.weight_of(op), 0).size * costs.values(plan.weight_of(op))
    else:
        return transfer
    if op.kind in ("gather", "reload", "load"):
        return replace(transfer, copied_in=round(size))
    return replace(transfer, copied_out=round(size))


_Phase = dict[str, float]
"""The seconds that an operation still needs of each link, or of its own stream, if it had them to itself."""


def _copying(transfer: Transfer, hardware: Hardware) -> _Phase:
    times = {
        "host in": transfer.copied_in / hardware.host_in_gb_per_s,
        "host out": transfer.copied_out / hardware.host_out_gb_per_s,
        "host": (transfer.copied_in + transfer.copied_out) / hardware.host_both_gb_per_s,
    }
    return {link: time / 1e9 for link, time in times.items() if time}


def _play(plan: Plan, phases: Sequence[deque[_Phase]]) -> tuple[list[float], list[float]]:
    """Each operation's start and end. It uses up `phases`."""
    queues = {stream: deque(op for op in plan.ops if op.stream == stream) for stream in plan.streams}
    collectives = deque(op.id for op in plan.ops if op.group and op.id not in plan.coalesced)
    starts = [math.inf] * len(plan.ops)
    ends = [math.inf] * len(plan.ops)
    now = 0.0
    running: dict[str, int] = {}  # by stream
    while running or any(queues.values()):
        changed = False
        for stream, queue in queues.items():
            if stream in running and not phases[running[stream]]:
                ends[running.pop(stream)] = now
                changed = True
            if stream in running or not queue:
                continue
            op = queue[0]
            launches = op.group and op.id not in plan.coalesced
            if all(ends[target] <= now for target in op.waits) and (not launches or collectives[0] == op.id):
                if launches:
                    collectives.popleft()
                running[stream] = queue.popleft().id
                starts[op.id] = now
                changed = True
        if not changed:
            now += _advance([phases[number] for number in running.values()])
    return starts, ends


def _advance(running: Sequence[deque[_Phase]]) -> float:
    """Lets time pass until an operation is done with a link or a phase, and returns how much."""
    users = Counter(resource for phases in running for resource in phases[0])
    passed = min(left * users[resource] for phases in running for resource, left in phases[0].items())
    for phases in running:
        phases[0] = {
            resource: left - passed / users[resource]
            for resource, left in phases[0].items()
            if left * users[resource] > passed
        }
        if not phases[0]:
            phases.popleft()
    return passed


def trace(plan: Plan, simulation: Simulation) -> dict[str, Any]:
    """The timeline of a simulated step in Chrome's trace-event format, which Perfetto opens. Each stream is a track."""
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
