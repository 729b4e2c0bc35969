"""Happens-before among a plan's operations, and the error that the proofs built on it raise."""

from collections import defaultdict
from typing import Literal

from headrace.schedule.plan import Op, Plan

Fault = Literal[
    "malformed",  # The operations do not describe a step.
    "wrong placement",  # It puts on the host what cannot be there.
    "wrong group",  # A collective runs over other ranks than its data is spread over.
    "wrong region",  # It has the wrong size, or lies in a buffer that is for something else.
    "wrong weight",  # A region does not hold what its reader expects.
    "wrong input",  # A recompute or a backward does not get what its own forward left.
    "wrong version",  # A gather or a use may overlap or follow an update of the shard that it reads.
    "early read",  # An operation may start before what it reads is complete.
    "overwrite",  # A region may be written while it is still needed.
    "lost gradient",
    "doubled gradient",
    "wrong start",  # A gradient sum keeps the last step's value, or is cleared halfway.
    "unordered sum",  # Two additions to a gradient sum may overlap.
    "wrong ready",  # A weight's signal is missing or repeated.
    "wrong stream",  # What follows a gradient is not on the stream of its reduce-scatter.
    "wrong part",  # It is not whole rows of the shard, or a slot holds another than its reader expects.
    "lost update",  # Elements of a shard are not loaded, not updated or not stored.
    "doubled update",
    "undecided update",  # It may start before the step is known to commit.
    "unforked stream",
    "unjoined stream",
]


class UnsafePlan(Exception):
    """The error for a plan that could give a wrong result, or hang."""

    def __init__(self, kind: Fault, detail: str) -> None:
        super().__init__(kind, detail)  # Both, so that it survives pickling between ranks.
        self.kind = kind
        self.detail = detail

    def __str__(self) -> str:
        return f"Unsafe plan, {self.kind}: {self.detail}."


class HappensBefore:
    """Vector clocks over streams and events.

    The launch order of collectives is left out: it says when they start, and nothing of when they finish.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.position: dict[int, int] = {}  # in the order of issue, by id
        self._lanes = {stream: lane for lane, stream in enumerate(plan.streams)}
        # By id: for each stream, the position of its latest operation that is complete once this one is.
        self._clocks: dict[int, list[int]] = {}
        self._selections: dict[tuple[str, str | None], list[Op]] = defaultdict(list)
        tails = {stream: [-1] * len(self._lanes) for stream in self._lanes}
        for position, op in enumerate(plan.ops):
            if op.id in self.position:
                raise UnsafePlan("malformed", f"{self.name(op)} has the id of an earlier operation")
            clock = tails[op.stream].copy()
            for target in op.waits:
                if target not in self.position:
                    # On a device, a wait for an event that is not yet recorded passes at once.
                    raise UnsafePlan("malformed", f"{self.name(op)} waits for op {target}, which is not issued earlier")
                clock = list(map(max, clock, self._clocks[target]))
            clock[self._lanes[op.stream]] = self.position[op.id] = position
            self._clocks[op.id] = tails[op.stream] = clock
            for weight in {None, op.weight}:
                self._selections[op.kind, weight].append(op)

    def select(self, kind: str, weight: str | None = None) -> list[Op]:
        """The operations of a kind, and of a weight if one is given, in the order of issue."""
        return self._selections.get((kind, weight), [])

    def expect(self, kind: str, wanted: bool) -> list[Op]:
        """The operations of a kind that a step has once or not at all."""
        ops = self.select(kind)
        if len(ops) != wanted:
            raise UnsafePlan("malformed", f"the step needs {int(wanted)} {kind}, but has {self.names(ops)}")
        return ops

    def name(self, op: Op) -> str:
        return label(self.plan, op)

    def names(self, ops: list[Op]) -> str:
        return " and ".join(map(self.name, ops)) or "none"

    def latest(self, stream: str, op: Op) -> int:
        """The position of the stream's last operation that is complete once `op` is, or -1."""
        return self._clocks[op.id][self._lanes[stream]]

    def before(self, first: Op, second: Op) -> bool:
        """Whether `first` always finishes before `second` starts."""
        return first.id != second.id and self.position[first.id] <= self.latest(first.stream, second)

    def require(self, first: Op, second: Op, fault: Fault) -> None:
        if not self.before(first, second):
            raise UnsafePlan(fault, f"{self.name(second)} may start before {self.name(first)} has finished")


def label(plan: Plan, op: Op) -> str:
    """An operation's name in messages. A step gathers a weight many times, so it has the id too."""
    return f"{plan.describe(op)} [op {op.id}, {op.stream}]"
