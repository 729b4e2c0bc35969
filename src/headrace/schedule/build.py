"""The plan builder: puts gathers, reductions and updates around a step's uses, each on its stream."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.schedule.chains import Arrival, find_visits, place_gradients, place_values
from headrace.schedule.host import STORE, ActivationOffload, StreamedUpdates
from headrace.schedule.mesh import Mesh, groups_of
from headrace.schedule.model_graph import ModelGraph, WeightNode
from headrace.schedule.placement import Placement
from headrace.schedule.plan import BEGIN, COMPUTE, Buffer, Op, OpList, Plan, Region
from headrace.schedule.uses import Use

_REDUCE_DENSE = "reduce dense"
_REDUCE_EXPERTS = "reduce experts"


@dataclass(frozen=True)
class Variant:
    """Switches for slower plans with the same results.

    They are for benchmarks and tests, and no option selects them.
    """

    merged: bool = False  # One chain for all weights, so FC1 prefetches its own block's FC2.
    late_events: bool = False  # A gather's completion is recorded when it is consumed, behind later gathers.
    blocking: bool = False  # Nothing is prefetched: each gather is issued when its use is due.


def _overlap(a: Region, b: Region) -> bool:
    return a.start < b.start + b.size and b.start < a.start + a.size


def _by_buffer(arrivals: Sequence[Arrival]) -> list[Arrival]:
    """Groups arrivals by buffer, to become one collective each. A token exchange waits only for that one to start."""
    buffers = [arrival.region.buffer for arrival in arrivals]
    return sorted(arrivals, key=lambda arrival: buffers.index(arrival.region.buffer))


class _Builder:
    def __init__(
        self, model_graph: ModelGraph, uses: Sequence[Use], mesh: Mesh, placement: Placement, variant: Variant
    ) -> None:
        issued = OpList()
        self.add = issued.add
        self.ops = issued.ops
        self.tails = issued.tails
        self.model_graph = model_graph
        self.uses = uses
        self.mesh = mesh
        self.placement = placement
        self.variant = variant
        self.activation_offload = ActivationOffload(issued, model_graph, placement)
        self.updates = StreamedUpdates(issued, mesh, placement)
        self.sharded = {name for name, weight in model_graph.weights.items() if mesh.share(weight, 0).shards > 1}
        self.use_ids: list[int] = []
        self.in_flight: dict[str, Op] = {}  # gathers that no use has waited for yet
        self.landed: dict[str, int] = {}  # by chain, the last gather to read its landing buffer
        self.leaving: dict[Buffer, dict[Region, int]] = defaultdict(dict)  # gradients' regions, and their last readers
        self.started: set[str] = set()
        self.open: set[str] = set()  # gradients that wait in their regions for more
        self.decided = BEGIN
        backward = [(position, use) for position, use in enumerate(uses) if use.differentiates]
        self.first_backward = backward[0][0] if backward else None
        self.last_gradient = {
            x.name: position for position, use in backward for x in model_graph.stages[use.stage].trained
        }

        self.reads: dict[tuple[int, str], Region] = {}
        arrivals: list[Arrival] = []
        chains = find_visits(
            model_graph, enumerate(uses), lambda weight: placement.arrives(weight, mesh), variant.merged
        )
        for chain, visits in chains.items():
            chain_arrivals, reads = place_values(chain, visits, mesh, prefetch=not variant.blocking)
            arrivals += chain_arrivals
            self.reads |= reads
        self.due: dict[int, list[Arrival]] = defaultdict(list)
        for arrival in sorted(arrivals, key=lambda arrival: arrival.need):
            self.due[arrival.issue].append(arrival)

        self.writes: dict[tuple[int, str], Region] = {}
        self.held_open: set[tuple[int, str]] = set()
        for chain, visits in find_visits(model_graph, backward, self._leaves, variant.merged).items():
            writes, held_open = place_gradients(chain, visits, mesh, placement)
            self.writes |= writes
            self.held_open |= held_open

    def _leaves(self, weight: WeightNode) -> bool:
        return not weight.frozen and (weight.name in self.sharded or self.placement.sums_in_buffer(weight))

    def gather(self, arrival: Arrival) -> None:
        # Into a fresh buffer, it waits for `begin` alone: the shard must have had the last step's update.
        after = BEGIN if arrival.after is None else self.use_ids[arrival.after]
        name = arrival.weight.name
        region = arrival.region
        chain = region.buffer.chain
        group = groups_of(arrival.weight)[0] if name in self.sharded else None
        waits = [after]
        lands = self.placement.lands(arrival.weight, self.mesh)
        if lands and not group:  # The copy needs no slot, so it can run beside all the resident layers before it.
            waits.append(self.add("land", f"land {chain}", [self.landed.get(chain, BEGIN)], weight=name).id)
        self.in_flight[name] = self.add("gather", f"gather {chain}", waits, group=group, weight=name, region=region)
        if lands:
            self.landed[chain] = self.in_flight[name].id

    def use(self, position: int, use: Use, after: Sequence[int]) -> None:
        stage = self.model_graph.stages[use.stage]
        keys = [(position, weight.name) for weight in stage.weights]
        reads = {key[1]: self.reads[key] for key in keys if key in self.reads}
        writes = {key[1]: self.writes[key] for key in keys if key in self.writes}

        waits, fields = self.activation_offload.operands(use)
        for gather in [self.in_flight.pop(name) for name in reads if name in self.in_flight]:
            waits.append(self.add("record", gather.stream).id if self.variant.late_events else gather.id)
        for region in writes.values():
            busy = self.leaving[region.buffer]
            waits += [busy.pop(other) for other in list(busy) if _overlap(other, region)]

        direct = [weight.name for weight in stage.trained if use.differentiates and weight.name not in writes]
        fields |= {"starts": self._start(direct), "continues": frozenset(self.open.intersection(writes))}
        self.open = self.open.difference(writes).union(name for name in writes if (position, name) in self.held_open)
        op = self.add(
            "use", COMPUTE, [*waits, *after], group=stage.exchanges, use=use, reads=reads, writes=writes, **fields
        )
        self.use_ids.append(op.id)
        self.activation_offload.follow(op)

    def reduce(self, position: int) -> None:
        use = self.uses[position]
        op = self.ops[self.use_ids[position]]
        if use.differentiates:
            # Those in buffers first: theirs is the work that later uses wait for.
            for weight in sorted(self.model_graph.stages[use.stage].trained, key=lambda x: x.name not in op.writes):
                if (position, weight.name) not in self.held_open:
                    self._reduce(weight, op, whole=self.last_gradient[weight.name] == position)

    def _start(self, names: list[str]) -> frozenset[str]:
        fresh = frozenset() if self.placement.accumulates else frozenset(names) - self.started
        self.started |= fresh
        return fresh

    def _reduce(self, weight: WeightNode, use: Op, whole: bool) -> None:
        stream = _REDUCE_EXPERTS if weight.is_expert else _REDUCE_DENSE
        name = weight.name
        sharded, replicas = groups_of(weight)
        region = use.writes.get(name)
        sums = region if self.placement.sums_in_buffer(weight) else None
        last = use
        if name in self.sharded:
            starts = frozenset() if sums else self._start([name])
            last = self.add(
                "reduce_scatter", stream, [use.id], group=sharded, weight=name, region=region, sums=sums, starts=starts
            )
        reader = last
        if whole and self.mesh.size(replicas) > 1:
            last = self.add("all_reduce", stream, [last.id], group=replicas, weight=name, sums=sums)
        if whole:
            last = self.add("ready", stream, [last.id], weight=name, sums=sums)
        if sums and self.placement.early:
            reader = self.updates.add(weight, [last.id, self.decided], sums)
        elif sums:
            reader = self.add("evict", STORE, [last.id], weight=name, sums=sums)
        if region:
            self.leaving[region.buffer][region] = reader.id

    def agree(self) -> list[int]:
        """Adds the ranks' agreement on whether the token dispatcher has overflowed. Every forward has run by now."""
        return [self.add("agree", _REDUCE_DENSE, [self.tails[COMPUTE]], group="all").id] if self.mesh.ep > 1 else []

    def update_late(self) -> None:
        """Adds the updates that follow backward, except those of AdamW on resident shards, which `end` does."""
        early = self.placement.early
        if not early:
            self.add("decide", COMPUTE, self.tails.values())
        for weight in self.model_graph.trained.values():
            if (weight.muon or self.placement.loads(weight)) and not (early and weight.chain):
                self.updates.add(weight, [self.tails[COMPUTE]])

    def build(self) -> Plan:
        self.add("begin", COMPUTE)
        for position, use in enumerate(self.uses):
            if position == self.first_backward and self.placement.early:
                self.decided = self.add("decide", COMPUTE, self.agree()).id
            agreed = self.agree() if position == self.first_backward and self.placement.accumulates else []
            # Collectives start in the order of issue. A token exchange goes ahead of the reductions of the use before
            # it, or it could not start until all but the last of them had finished.
            overtakes = self.model_graph.stages[use.stage].exchanges
            if position and not overtakes:
                self.reduce(position - 1)
            for arrival in _by_buffer(self.due[position]):
                self.gather(arrival)
            self.use(position, use, agreed)
            if position and overtakes:
                self.reduce(position - 1)
        self.reduce(len(self.uses) - 1)
        if self.first_backward is not None:
            self.add("sum", COMPUTE, self.tails.values())
        if self.mesh.ranks > 1:
            self.add("reduce_sums", _REDUCE_DENSE, [self.tails[COMPUTE]], group="all")
        if self.first_backward is not None:
            self.update_late()
        self.add("end", COMPUTE, self.tails.values())  # The one rule for joining: it waits for every stream.
        return Plan(self.model_graph, self.mesh, tuple(self.ops), self.placement)


def build_plan(
    model_graph: ModelGraph,
    uses: Sequence[Use],
    mesh: Mesh,
    variant: Variant | None = None,
    placement: Placement | None = None,
) -> Plan:
    """The plan for a list of uses.

    With gradients on the host, the early update or sums that outlast a pass, micro-batches must go block by block.
    """
    return _Builder(model_graph, uses, mesh, placement or Placement(), variant or Variant()).build()
