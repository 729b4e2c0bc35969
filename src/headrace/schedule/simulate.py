"""Plays a plan on one rank of given hardware: when each operation runs, what it sends, and the memory that it needs.

An operation starts as `plan.py` defines. A collective then spends its latency, and sends its bytes. Transfers that are
on one link at once share it equally. Only the compute stream runs kernels, and transfers do not slow them. All ranks
are taken to keep the same pace.
"""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from headrace.schedule.hardware import Hardware, Link
from headrace.schedule.mesh import Group, Mesh
from headrace.schedule.plan import Buffer, Op, Plan
from headrace.schedule.uses import Use


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a use, or the optimizer, asks of the GPU."""

    dense: float = 0  # FLOPs
    grouped: float = 0
    attention: float = 0
    traffic: float = 0  # bytes to and from the GPU's memory
    kernels: int = 0
    transient: int = 0  # the most bytes that it holds at once, beyond what stages have saved
    messages: tuple[int, ...] = ()  # for each of its all-to-alls, the bytes to each other rank

    def seconds(self, hardware: Hardware) -> float:
        flops = (
            self.dense / hardware.dense_efficiency
            + self.grouped / hardware.grouped_efficiency
            + self.attention / hardware.attention_efficiency
        )
        return (
            flops / (hardware.bf16_tflops * 1e12)
            + self.traffic / (hardware.memory_gb_per_s * 1e9 * hardware.memory_efficiency)
            + self.kernels * hardware.kernel_latency_us * 1e-6
        )


@dataclass(frozen=True)
class StageCost:
    """For one micro-batch. The head's `backward` is its whole "loss" use."""

    forward: Work
    backward: Work
    saved: int = 0  # bytes, from forward until backward
    recompute: Work | None = None  # where it differs from `forward`

    def work(self, use: Use) -> Work:
        if use.differentiates:
            return self.backward
        return self.recompute if use.phase == "recompute" and self.recompute else self.forward


@dataclass(frozen=True, kw_only=True)
class Costs:
    stages: Sequence[StageCost]  # in the order of the outline
    value_size: int  # bytes for each element of a weight
    gradient_size: int
    state_size: int
    block_input: int = 0  # bytes that recompute keeps of each block
    totals: int = 0  # bytes of the step's sums
    # The norm's kernels run beside compute but take its bandwidth, so they are charged to the `sum` operation.
    norm: Work = Work()
    update: Work = Work()

    def work(self, op: Op) -> Work:
        if op.use is not None:
            return self.stages[op.use.stage].work(op.use)
        return self.norm if op.kind == "sum" else self.update if op.kind == "end" else Work()

    def element_size(self, buffer: Buffer) -> int:
        return self.value_size if buffer.holds == "values" else self.gradient_size


@dataclass(frozen=True)
class Memory:
    """In bytes, with padding. The peak is below the sum where gradients take the place of activations."""

    weights: int
    gradients: int
    optimizer: int
    buffers: int
    activations: int
    peak: int


@dataclass(frozen=True)
class Transfer:
    latency: float = 0  # seconds
    sent: Mapping[Link, int] = field(default_factory=dict)  # bytes. As many are received.


@dataclass(frozen=True)
class Simulation:
    """Times are in seconds, and sequences are indexed by an operation's id."""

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
    kernels = [costs.work(op).seconds(hardware) for op in plan.ops]
    phases = []
    for op, transfer, busy in zip(plan.ops, transfers, kernels, strict=True):
        sending: _Phase = {link: size / hardware.link_rate(link) for link, size in transfer.sent.items()}
        own = f"stream {op.stream}"
        phases.append(deque(x for x in ({own: transfer.latency}, sending, {own: busy}) if any(x.values())))
    starts, ends = _play(plan, phases)
    # Both sums round, and a step without transfers should show exactly none.
    exposed = round(max(0.0, ends[-1] - math.fsum(kernels)), 9)
    return Simulation(ends[-1], exposed, _memory(plan, costs), starts, ends, transfers)


class _Route:
    """The links of a group's collectives. Where groups of one kind lie differently, the slowest sets the pace."""

    def __init__(self, mesh: Mesh, group: Group, hardware: Hardware) -> None:
        self.hardware, self.size = hardware, mesh.size(group)
        domain = hardware.ranks_per_domain(mesh.ranks)
        groups = {mesh.members(group, rank) for rank in range(mesh.ranks)}
        self.near = min(min(Counter(rank // domain for rank in members).values()) for members in groups)
        self.domains = -(-self.size // self.near)

    def _latency(self, nvlink_hops: int, network_hops: int) -> float:
        gpu = self.hardware
        hops = nvlink_hops * gpu.nvlink_latency_us + network_hops * gpu.network_latency_us
        return (gpu.collective_latency_us + hops) * 1e-6

    def _around(self, size: int) -> dict[Link, int]:
        """Parallel rings leave a domain through different ranks, so its members split the network's part."""
        network = size // self.near if self.domains > 1 else 0
        return {"nvlink": size - network, "network": network}

    def ring(self, shard: int) -> Transfer:
        """An all-gather or a reduce-scatter."""
        latency = self._latency(self.size - self.domains, self.domains - 1)
        return Transfer(latency, self._around((self.size - 1) * shard))

    def all_reduce(self, size: int) -> Transfer:
        """Latency matters for small ones, which NCCL sends up and down a tree of domains."""
        latency = self._latency(2 * (self.near - 1), 2 * math.ceil(math.log2(self.domains)))
        return Transfer(latency, self._around(2 * (self.size - 1) * size // self.size))

    def all_to_all(self, messages: Sequence[int]) -> Transfer:
        latency, each = self._latency(self.domains == 1, self.domains > 1), sum(messages)
        sent: dict[Link, int] = {"nvlink": (self.near - 1) * each, "network": (self.size - self.near) * each}
        return Transfer(len(messages) * latency, sent)


def _transfer(plan: Plan, op: Op, costs: Costs, route: _Route) -> Transfer:
    if op.use is not None:
        return route.all_to_all(costs.work(op).messages)
    if op.weight is None:
        return route.all_reduce(costs.totals)
    if op.region is None:
        return route.all_reduce(plan.mesh.share(plan.outline.weights[op.weight], 0).size * costs.gradient_size)
    return route.ring(op.region.size // route.size * costs.element_size(op.region.buffer))


_Phase = dict[str, float]
"""The seconds that an operation still needs of each link, or of its own stream, if it had them to itself."""


def _play(plan: Plan, phases: Sequence[deque[_Phase]]) -> tuple[list[float], list[float]]:
    """Each operation's start and end. It uses up `phases`."""
    queues = {stream: deque(op for op in plan.ops if op.stream == stream) for stream in plan.streams}
    collectives = deque(op.id for op in plan.ops if op.group)
    starts, ends, now = [math.inf] * len(plan.ops), [math.inf] * len(plan.ops), 0.0
    running: dict[str, int] = {}  # by stream
    while running or any(queues.values()):
        changed = False
        for stream, queue in queues.items():
            if stream in running and not phases[running[stream]]:
                ends[running.pop(stream)], changed = now, True
            if stream in running or not queue:
                continue
            op = queue[0]
            if all(ends[target] <= now for target in op.waits) and (not op.group or collectives[0] == op.id):
                if op.group:
                    collectives.popleft()
                running[stream], starts[op.id], changed = queue.popleft().id, now, True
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


def _memory(plan: Plan, costs: Costs) -> Memory:
    """Only uses allocate and free, and they run in order, so timing plays no part."""
    shards = {name: plan.mesh.share(weight, 0).size for name, weight in plan.outline.weights.items()}
    uses = [op.use for op in plan.ops if op.use]
    gradients = sum(shards.values()) * costs.gradient_size
    # With one micro-batch the trainer allocates each gradient when backward first needs it.
    absent = {} if any(use.micro_batch for use in uses) else dict(shards)
    allocated = gradients - sum(absent.values()) * costs.gradient_size
    kept: dict[tuple[int, int], int] = {}
    held = activations = both = 0
    for use in uses:
        stage, key = costs.stages[use.stage], (use.stage, use.micro_batch)
        if use.differentiates:
            weights = plan.outline.stages[use.stage].weights
            allocated += sum(absent.pop(weight.name, 0) for weight in weights) * costs.gradient_size
        held -= kept.pop(key, 0)
        # A rerun block has the gradient of its output waiting beside it.
        waiting = costs.block_input if use.phase == "recompute" else 0
        during = held + stage.saved + stage.work(use).transient + waiting
        activations, both = max(activations, during), max(both, during + allocated)
        kept[key] = {"nothing": 0, "inputs": costs.block_input, "activations": stage.saved}[use.keeps]
        held += kept[key]
    values, state = (sum(shards.values()) * size for size in (costs.value_size, costs.state_size))
    buffers = sum(size * costs.element_size(buffer) for buffer, size in plan.buffers.items())
    return Memory(values, gradients, state, buffers, activations, peak=values + state + buffers + both)
