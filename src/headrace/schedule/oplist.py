"""A plan's operations while it is being built."""

from collections.abc import Iterable
from typing import Any

from headrace.schedule.plan import Kind, Op

BEGIN = 0  # the id of every plan's first operation


class OpList:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.tails: dict[str, int] = {}  # each stream's latest operation

    def add(self, kind: Kind, stream: str, waits: Iterable[int] = (), **fields: Any) -> Op:
        # A stream runs in order, so only the latest operation of each other stream needs waiting for.
        latest = {self.ops[target].stream: target for target in sorted(waits)}
        latest.pop(stream, None)
        self.ops.append(Op(len(self.ops), kind, stream, tuple(latest.values()), **fields))
        self.tails[stream] = self.ops[-1].id
        return self.ops[-1]
