"""The simulator: plays a plan on one rank of given hardware, for when each operation runs and what it sends.

An operation starts as `plan.py` defines. A collective then spends its latency, and sends its bytes. Transfers that are
on one link at once share it equally, and the host link's two directions also share a common limit. Only the compute
stream runs kernels, and transfers do not slow them. All ranks are taken to keep the same pace.
"""

import functools
import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.base.cost import Work
from headrace.planner.costs import Costs, seconds
from headrace.planner.hardware import Hardware, Link
from headrace.runtime.streams import gc_paused
from headrace.schedule.mesh import Group, Mesh
from headrace.schedule.plan import COMPUTE, Op, Plan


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
    starts: Sequence[float]
    ends: Sequence[float]
    transfers: Sequence[Transfer]


_NO_TRANSFER = Transfer()


@gc_paused()
def simulate(plan: Plan, hardware: Hardware, costs: Costs) -> Simulation:
    transfers = _transfers(plan, hardware, costs)
    works = [costs.work(op) for op in plan.ops]
    kernels = [seconds(work, hardware) for work in works]
    for op in plan.ops:
        # Dequantisation runs beside compute but takes its bandwidth, so it is charged to the next use.
        if op.kind == "gather" and op.region and plan.weight_of(op).dequantizes:
            weight = plan.weight_of(op)
            user = next(later for later in range(op.id, len(plan.ops)) if plan.ops[later].use)
            kernels[user] += seconds(Work(traffic=op.region.size * (costs.values(weight) + costs.value_size)), hardware)
        if op.use and op.region:  # It copies a block input into its slot, or out of it.
            kernels[op.id] += seconds(Work(traffic=2 * costs.block_input), hardware)
    phases = [
        _phases(op.stream, work, busy, transfer, hardware)
        for op, work, busy, transfer in zip(plan.ops, works, kernels, transfers, strict=True)
    ]
    starts, ends = _play(plan, phases)
    # Both sums round, and a step without transfers should show exactly none.
    exposed = round(max(0.0, ends[-1] - math.fsum(kernels)), 9)
    return Simulation(ends[-1], exposed, starts, ends, transfers)


def exchange_seconds(work: Work, mesh: Mesh, group: Group, hardware: Hardware) -> float:
    """The time that a use adds to its kernels' by exchanging tokens, with the links all to itself."""
    busy = seconds(work, hardware)
    transfer = _route(mesh, group, hardware).all_to_all(work.messages)
    return sum(max(phase.values()) for phase in _phases(COMPUTE, work, busy, transfer, hardware)) - busy


def _transfers(plan: Plan, hardware: Hardware, costs: Costs) -> list[Transfer]:
    """Each operation's transfer. The first of coalesced gathers has that of them all."""
    routes = {name.group: _route(plan.mesh, name.group, hardware) for name in plan.communicators}
    transfers = [_transfer(plan, op, costs, routes[op.group]) if op.group else _NO_TRANSFER for op in plan.ops]
    transfers = [_with_copies(transfer, plan, op, costs) for op, transfer in zip(plan.ops, transfers, strict=True)]
    for first, *others in plan.gathers.values():
        for other in others:
            transfers[first.id] = _together(transfers[first.id], transfers[other.id])
            transfers[other.id] = _NO_TRANSFER
    return transfers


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


_route = functools.lru_cache(maxsize=64)(_Route)


def _transfer(plan: Plan, op: Op, costs: Costs, route: _Route) -> Transfer:
    if op.use is not None:
        return route.all_to_all(costs.work(op).messages)
    if op.weight is None:
        return route.all_reduce(costs.step_sums)
    if op.kind == "update":
        return route.ring(len(op.part or ()) * costs.value_size)
    if op.region is None:
        return route.all_reduce(plan.mesh.share(plan.weight_of(op), 0).size * costs.gradient_size)
    weight = plan.weight_of(op)
    elements = plan.mesh.share(weight, 0).size if weight.quantized else op.region.size // route.size
    return route.ring(round(elements * (costs.values(weight) if op.kind == "gather" else costs.gradient_size)))


def _copies_shard(plan: Plan, op: Op) -> bool:
    if op.kind == "gather" and op.weight in plan.placement.values:
        return bool(op.group) or not plan.lands(op)
    return op.kind == "land"


def _looks_up_on_host(plan: Plan, op: Op) -> bool:
    if op.use is None or op.use.stage or op.use.differentiates:
        return False
    return any(plan.placement.reads_on_host(weight, plan.mesh) for weight in plan.model_graph.stages[0].weights)


def _with_copies(transfer: Transfer, plan: Plan, op: Op, costs: Costs) -> Transfer:
    """The transfer with the operation's copy from or to the host."""
    size: float
    if op.kind in ("offload", "reload"):
        size = costs.block_input
    elif op.kind in ("load", "store"):
        size = len(op.part or ()) * costs.on_host(plan.weight_of(op), plan.placement, op.kind)
    elif op.kind == "evict":
        size = plan.mesh.share(plan.weight_of(op), 0).size * costs.gradient_size
    elif _copies_shard(plan, op):
        size = plan.mesh.share(plan.weight_of(op), 0).size * costs.values(plan.weight_of(op))
    elif _looks_up_on_host(plan, op):
        size = costs.embedded
    else:
        return transfer
    if op.kind in ("land", "gather", "reload", "load", "use"):
        return Transfer(transfer.latency, transfer.sent, copied_in=round(size))
    return Transfer(copied_out=round(size))


_Phase = dict[str, float]
"""The seconds that an operation still needs of each link, or of its own stream, if it had them to itself."""


def _copying(transfer: Transfer, hardware: Hardware) -> _Phase:
    times = {
        "host in": transfer.copied_in / hardware.host_in_gb_per_s,
        "host out": transfer.copied_out / hardware.host_out_gb_per_s,
        "host": (transfer.copied_in + transfer.copied_out) / hardware.host_both_gb_per_s,
    }
    return {link: time / 1e9 for link, time in times.items() if time}


def _phases(stream: str, work: Work, busy: float, transfer: Transfer, hardware: Hardware) -> deque[_Phase]:
    """An operation's phases in order: its copy, its latency, its sending beside some kernels, and the other kernels."""
    own = f"stream {stream}"
    if transfer is _NO_TRANSFER:
        return deque([{own: busy}] if busy else [])
    sending: _Phase = {link: size / hardware.link_rate(link) for link, size in transfer.sent.items()}
    overlapped = min(sum(seconds(x, hardware) for x in work.overlapped), busy)
    steps = (
        _copying(transfer, hardware),
        {own: transfer.latency},
        sending | {own: overlapped},
        {own: busy - overlapped},
    )
    return deque(x for x in steps if any(x.values()))


def _play(plan: Plan, phases: Sequence[deque[_Phase]]) -> tuple[list[float], list[float]]:
    """Each operation's start and end. It uses up `phases`."""
    queues = {stream: deque[Op]() for stream in plan.streams}
    for op in plan.ops:
        queues[op.stream].append(op)
    collectives = deque(op.id for op in plan.ops if op.group and op.id not in plan.coalesced)
    starts = [math.inf] * len(plan.ops)
    ends = [math.inf] * len(plan.ops)
    ended: set[int] = set()
    now = 0.0
    running: dict[str, int] = {}  # by stream
    while len(ended) < len(plan.ops):
        changed = False
        for stream, queue in queues.items():
            if stream in running:
                if phases[running[stream]]:
                    continue
                ends[running[stream]] = now
                ended.add(running.pop(stream))
                changed = True
            if not queue or not ended.issuperset(queue[0].waits):
                continue
            op = queue[0]
            if op.group and op.id not in plan.coalesced:
                if collectives[0] != op.id:
                    continue
                collectives.popleft()
            running[stream] = queue.popleft().id
            starts[op.id] = now
            changed = True
        if not changed:
            now += _advance([phases[number] for number in running.values()])
    return starts, ends


def _advance(running: Sequence[deque[_Phase]]) -> float:
    """Lets time pass until an operation is done with a link or a phase, and returns how much."""
    if len(running) == 1:  # With nothing to share, a phase takes as long as its slowest link.
        return max(running[0].popleft().values())
    needs = [resource for phases in running for resource in phases[0]]
    users = needs.count
    passed = min([left * users(resource) for phases in running for resource, left in phases[0].items()])
    for phases in running:
        phases[0] = {
            resource: left - passed / users(resource)
            for resource, left in phases[0].items()
            if left * users(resource) > passed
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
