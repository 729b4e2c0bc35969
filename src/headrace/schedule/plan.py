"""A plan: the operations of one step in the order that the host issues them. It is the same on every rank.

An operation starts once the one before it on its stream, and those that it `waits` for, have finished. Waiting for an
operation means waiting for an event that is recorded right behind it, so no plan can record a gather's event late
without a `record` operation that says so. Collectives also start in the order of issue, across communicators.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple

from headrace.schedule.mesh import Group, Mesh
from headrace.schedule.model_graph import ModelGraph, WeightNode
from headrace.schedule.placement import Placement
from headrace.schedule.uses import Use

COMPUTE = "compute"

Kind = Literal[
    "begin",  # First, on the compute stream, and so behind the last step's update. It clears the step's sums.
    "land",  # Copies the quantised form of `weight`, which is not sharded, from the host for its next gather.
    "gather",  # Brings `weight` into `region`: from the host, from other ranks, and out of its quantised form.
    "record",  # Does nothing. It only offers a point of its stream to wait for.
    "use",  # Runs a stage. With a communicator, the stage exchanges tokens.
    "offload",  # Copies the block input `input_key` from `region` to the host.
    "reload",  # Copies it back, into `region`.
    "reduce_scatter",  # Sums the gradient in `region`, which it may overwrite, into the ranks' shards.
    "all_reduce",  # Sums the gradient of `weight`'s shard over its replicas.
    "ready",  # The gradient of `weight` is whole: runs the hooks, and takes its part of the norm.
    "evict",  # Copies the whole gradient of `weight`'s shard from `sums` to the host.
    "sum",  # Adds up this rank's parts of the norm.
    "reduce_sums",  # All-reduces the step's sums: loss, routing counts, the norm and the dispatcher's demand.
    "agree",  # Before what cannot be undone, tells all ranks whether one's token dispatcher overflowed in forward.
    "decide",  # On the compute stream, works out what all updates share: whether to commit, and the clipping.
    "load",  # Copies all that the host holds of `part` of `weight`'s shard into `region`.
    # Updates that part, in `region` as far as it came from the host. Without a region, all is resident. With a
    # communicator, it all-gathers Muon's direction.
    "update",
    "store",  # Copies its value and state from `region` back to the host.
    "end",  # Last, on the compute stream. In training, it updates every trained shard that has no "update".
]
_TRANSFERS = (
    "land",
    "gather",
    "offload",
    "reload",
    "reduce_scatter",
    "all_reduce",
    "evict",
    "reduce_sums",
    "agree",
    "load",
    "store",
)

Collective = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all"]
_COLLECTIVES: dict[Kind, Collective] = {
    "gather": "all_gather",
    "use": "all_to_all",
    "reduce_scatter": "reduce_scatter",
    "all_reduce": "all_reduce",
    "reduce_sums": "all_reduce",
    "agree": "all_reduce",
    "update": "all_gather",
}


class Communicator(NamedTuple):
    """A group of ranks on one stream. Each communicator has one stream, so the stream is part of its name."""

    group: Group
    stream: str


class Buffer(NamedTuple):
    """One slot of a chain's double buffering."""

    chain: str  # its owner
    holds: Literal["values", "gradients", "state", "inputs"]
    slot: str


class Region(NamedTuple):
    """A range of a buffer.

    Values and gradients count elements, and have room for all of a weight's shards, padding included. A weight that
    stays quantised takes fewer. State counts the elements of a part, and starts at 0. Inputs count micro-batches.
    """

    buffer: Buffer
    start: int
    size: int


@dataclass(slots=True)  # Nothing changes one. It is not frozen, because that would take a third of a plan's building.
class Op:
    """One operation. Which fields it has depends on its kind and on the placement; `verify/operands.py` checks them."""

    id: int
    kind: Kind
    stream: str
    waits: tuple[int, ...] = ()
    group: Group | None = None  # The ranks that take part, if it is a collective.
    use: Use | None = None
    weight: str | None = None
    region: Region | None = None
    # For a use, by name: where it finds weights that arrive, and where it writes gradients that are sharded or summed
    # in a buffer. It finds other weights, and other gradient sums, in the storage.
    reads: Mapping[str, Region] = field(default_factory=dict)
    writes: Mapping[str, Region] = field(default_factory=dict)
    continues: frozenset[str] = frozenset()  # Of `writes`, those that it adds to. It overwrites the others.
    # Gradient sums in the storage that this use or reduce-scatter starts. Later ones add to them.
    starts: frozenset[str] = frozenset()
    defers: frozenset[str] = frozenset()  # Gradients whose only write this use may leave to their "ready".
    frees: frozenset[str] = frozenset()  # Deferred gradients whose "ready" it waits for, so their operands may go.
    # For a gradient that is summed in a buffer, from its reduce-scatter on: the region that its uses wrote. The shard's
    # sum is this rank's piece of it.
    sums: Region | None = None
    # A block input, by its first stage and micro-batch. A forward copies it to `region`; a recompute reads it there.
    input_key: tuple[int, int] | None = None
    part: range | None = None  # whole rows of the shard, in elements. Muon takes whole units, or all of it.

    @property
    def weight_name(self) -> str:
        """`weight`, for an operation of a kind that has one."""
        assert self.weight is not None
        return self.weight

    @property
    def communicator(self) -> Communicator | None:
        return None if self.group is None else Communicator(self.group, self.stream)

    @property
    def is_transfer(self) -> bool:
        """Whether the operation only moves data between fixed buffers. Local CUDA graphs leave it between replays."""
        return self.kind in _TRANSFERS


@dataclass(frozen=True)
class Plan:
    """The operations of one step, in the order of issue."""

    model_graph: ModelGraph
    mesh: Mesh
    ops: tuple[Op, ...]
    placement: Placement = Placement()

    @cached_property
    def buffers(self) -> dict[Buffer, int]:
        """The size of each buffer, in the units of its regions."""
        sizes: dict[Buffer, int] = {}
        for op in self.ops:
            for buffer, start, size in filter(None, (op.region, op.sums)):
                sizes[buffer] = max(sizes.get(buffer, 0), start + size)
        return sizes

    @cached_property
    def streams(self) -> list[str]:
        return list(dict.fromkeys(op.stream for op in self.ops))

    @cached_property
    def communicators(self) -> list[Communicator]:
        return list(dict.fromkeys(op.communicator for op in self.ops if op.communicator))

    @cached_property
    def collectives(self) -> dict[Communicator, set[Collective]]:
        """The kinds of collective that run on each communicator."""
        kinds: dict[Communicator, set[Collective]] = {name: set() for name in self.communicators}
        for op in self.ops:
            if op.communicator and (op.group != "ep" or self.mesh.exchange.is_all_to_all):
                kinds[op.communicator].add(_COLLECTIVES[op.kind])
        return kinds

    @cached_property
    def gathers(self) -> dict[int, list[Op]]:
        """The gathers that are coalesced into one collective, by the id of the first.

        They are neighbours that wait for the same, and fill one buffer. So all are free to start when the first is.
        """
        runs = groupby(
            self.ops, lambda op: (op.kind, op.stream, op.waits, op.group or op.id, op.region and op.region.buffer)
        )
        gathers = [list(run) for (kind, *_), run in runs if kind == "gather"]
        return {ops[0].id: ops for ops in gathers}

    @cached_property
    def coalesced(self) -> frozenset[int]:
        """The ids of the gathers that are coalesced into an earlier one, which does their work."""
        return frozenset(op.id for gathers in self.gathers.values() for op in gathers[1:])

    @cached_property
    def awaited(self) -> frozenset[int]:
        """The operations that need an event."""
        return frozenset(target for op in self.ops for target in op.waits)

    @cached_property
    def digest(self) -> str:
        """A hash of all that other ranks depend on: the mesh, the weights' shapes, and each collective in its order."""
        collectives = [
            (op.kind, op.group, op.stream, op.weight, op.use, op.id in self.coalesced) for op in self.ops if op.group
        ]
        return hashlib.sha256(
            repr((self.mesh, self.model_graph, self.placement.early, collectives)).encode()
        ).hexdigest()

    def halves(self) -> tuple["Plan", "Plan"]:
        """The plan up to its decision, and from there on. Every stream is joined at that point, so the cut is safe."""
        begin, *_, end = self.ops
        cut = next(position for position, op in enumerate(self.ops) if op.kind == "decide")
        gradients = (*self.ops[:cut], replace(end, waits=self.ops[cut].waits))
        later = {op.id for op in (begin, *self.ops[cut:])}
        update = [replace(op, waits=tuple(x for x in op.waits if x in later)) for op in self.ops if op.id in later]
        return replace(self, ops=gradients), replace(self, ops=tuple(update))

    def weight_of(self, op: Op) -> WeightNode:
        return self.model_graph.weights[op.weight_name]

    def lands(self, gather: Op) -> bool:
        return self.placement.lands(self.weight_of(gather), self.mesh)

    def describe(self, op: Op) -> str:
        if op.use is not None:
            return f"{op.use.phase} of {self.model_graph.stages[op.use.stage].name} (micro-batch {op.use.micro_batch})"
        if op.input_key is not None:
            stage, micro_batch = op.input_key
            return f"{op.kind} of the input of {self.model_graph.stages[stage].name} (micro-batch {micro_batch})"
        if op.part is not None:
            return f"{op.kind} of {op.weight}[{op.part.start}:{op.part.stop}]"
        return op.kind if op.weight is None else f"{op.kind} of {op.weight}"


BEGIN = 0  # the id of every plan's first operation


class OpList:
    """A plan's operations while it is being built."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.tails: dict[str, int] = {}  # each stream's latest operation

    def add(self, kind: Kind, stream: str, waits: Iterable[int] = (), **fields: Any) -> Op:
        # A stream runs in order, so only the latest operation of each other stream needs waiting for.
        latest = {self.ops[target].stream: target for target in sorted(waits)}
        latest.pop(stream, None)
        op = Op(len(self.ops), kind, stream, tuple(latest.values()), **fields)
        self.ops.append(op)
        self.tails[stream] = op.id
        return op
