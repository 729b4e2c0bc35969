"""From uses to a plan."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.schedule.chains import Arrival, find_visits, place_gradients, place_values
from headrace.schedule.mesh import Group, Mesh, groups_of
from headrace.schedule.outline import Outline, WeightOutline
from headrace.schedule.plan import COMPUTE, Kind, Op, Plan, Region
from headrace.schedule.uses import Use

_REDUCE_DENSE, _REDUCE_EXPERTS = "reduce dense", "reduce experts"


@dataclass(frozen=True)
class Variant:
    """Slower plans with the same results. They are for benchmarks and tests, and no option selects them."""

    merged: bool = False  # One chain for all weights, so FC1 prefetches its own block's FC2.
    late_events: bool = False  # A gather's completion is recorded when it is consumed, behind later gathers.
    blocking: bool = False  # Nothing is prefetched: each gather is issued when its use is due.


def _overlap(a: Region, b: Region) -> bool:
    return a.start < b.start + b.size and b.start < a.start + a.size


class _Builder:
    def __init__(self, outline: Outline, uses: Sequence[Use], mesh: Mesh, variant: Variant) -> None:
        self.outline, self.uses, self.mesh, self.variant = outline, uses, mesh, variant
        self.ops: list[Op] = []
        self.tails: dict[str, int] = {}  # each stream's latest operation
        self.use_ids: list[int] = []
        self.in_flight: dict[str, Op] = {}  # gathers that no use has waited for yet
        self.reducing: dict[Any, list[Op]] = defaultdict(list)  # by buffer: reduce-scatters that still read it
        self.started: set[str] = set()
        self.last_gradient = {
            weight.name: position
            for position, use in enumerate(uses)
            if use.differentiates
            for weight in outline.stages[use.stage].weights
        }

        self.reads: dict[tuple[int, str], Region] = {}
        self.writes: dict[tuple[int, str], Region] = {}
        arrivals: list[Arrival] = []
        for chain, visits in find_visits(outline, uses, mesh, variant.merged).items():
            found, reads = place_values(chain, visits, mesh, prefetch=not variant.blocking)
            arrivals += found
            self.reads |= reads
            self.writes |= place_gradients(chain, visits, uses, mesh)
        self.due: dict[int, list[Arrival]] = defaultdict(list)
        for arrival in sorted(arrivals, key=lambda arrival: arrival.need):
            self.due[arrival.issue].append(arrival)

    def add(self, kind: Kind, stream: str, waits: Iterable[int] = (), **fields: Any) -> Op:
        # A stream runs in order, so only the latest operation of each other stream needs waiting for.
        latest = {self.ops[target].stream: target for target in sorted(waits)}
        latest.pop(stream, None)
        self.ops.append(Op(len(self.ops), kind, stream, tuple(latest.values()), **fields))
        self.tails[stream] = self.ops[-1].id
        return self.ops[-1]

    def gather(self, arrival: Arrival) -> None:
        # Into a fresh buffer, it waits for `begin` alone: the shard must have had the last step's update.
        after = 0 if arrival.after is None else self.use_ids[arrival.after]
        weight = arrival.weight
        stream, group = f"gather {arrival.region.buffer.chain}", groups_of(weight)[0]
        op = self.add("gather", stream, [after], group=group, weight=weight.name, region=arrival.region)
        self.in_flight[weight.name] = op

    def use(self, position: int, use: Use) -> None:
        stage = self.outline.stages[use.stage]
        keys = [(position, weight.name) for weight in stage.weights]
        reads = {key[1]: self.reads[key] for key in keys if key in self.reads}
        writes = {key[1]: self.writes[key] for key in keys if key in self.writes}

        waits = []
        for gather in [self.in_flight.pop(name) for name in reads if name in self.in_flight]:
            waits.append(self.add("record", gather.stream).id if self.variant.late_events else gather.id)
        for region in writes.values():
            busy = self.reducing[region.buffer]
            waits += [op.id for op in busy if op.region and _overlap(op.region, region)]
            busy[:] = [op for op in busy if op.id not in waits]

        direct = [weight.name for weight in stage.weights if use.differentiates and weight.name not in writes]
        group: Group | None = "ep" if stage.exchanges else None
        op = self.add(
            "use", COMPUTE, waits, group=group, use=use, reads=reads, writes=writes, starts=self._start(direct)
        )
        self.use_ids.append(op.id)

    def reduce(self, position: int) -> None:
        use, op = self.uses[position], self.ops[self.use_ids[position]]
        if use.differentiates:
            # Sharded weights first: theirs is the work that later uses wait for.
            for weight in sorted(self.outline.stages[use.stage].weights, key=lambda x: x.name not in op.writes):
                self._reduce(weight, op, whole=self.last_gradient[weight.name] == position)

    def _start(self, names: list[str]) -> frozenset[str]:
        fresh = frozenset(names) - self.started
        self.started |= fresh
        return fresh

    def _reduce(self, weight: WeightOutline, use: Op, whole: bool) -> None:
        stream, name = _REDUCE_EXPERTS if weight.is_expert else _REDUCE_DENSE, weight.name
        sharded, replicas = groups_of(weight)
        waits = [use.id]
        if (region := use.writes.get(name)) is not None:
            starts = self._start([name])
            op = self.add("reduce_scatter", stream, waits, group=sharded, weight=name, region=region, starts=starts)
            self.reducing[region.buffer].append(op)
            waits = []
        if whole and self.mesh.size(replicas) > 1:
            self.add("all_reduce", stream, waits, group=replicas, weight=name)
            waits = []
        if whole:
            self.add("ready", stream, waits, weight=name)

    def build(self) -> Plan:
        self.add("begin", COMPUTE)
        for position, use in enumerate(self.uses):
            # Collectives start in the order of issue. A token exchange goes ahead of the reductions of the use before
            # it, or it could not start until all but the last of them had finished.
            overtakes = self.outline.stages[use.stage].exchanges
            if position and not overtakes:
                self.reduce(position - 1)
            for arrival in self.due[position]:
                self.gather(arrival)
            self.use(position, use)
            if position and overtakes:
                self.reduce(position - 1)
        self.reduce(len(self.uses) - 1)
        if self.last_gradient:
            self.add("sum", COMPUTE, self.tails.values())
        if self.mesh.ranks > 1:
            self.add("totals", _REDUCE_DENSE, [self.tails[COMPUTE]], group="all")
        self.add("end", COMPUTE, self.tails.values())  # The one rule for joining: it waits for every stream.
        return Plan(self.outline, self.mesh, tuple(self.ops))


def build_plan(outline: Outline, uses: Sequence[Use], mesh: Mesh, variant: Variant | None = None) -> Plan:
    return _Builder(outline, uses, mesh, variant or Variant()).build()
