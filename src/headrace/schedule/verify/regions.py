"""Follows what each region holds, and proves that it stays there for as long as its readers may run.

Operations are visited in the order of issue. Each access must be ordered behind the earlier ones that it conflicts
with, so the last writer in that order is the last writer in every execution.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.schedule.plan import Buffer, Op, Region
from headrace.schedule.verify.happens_before import Fault, HappensBefore, UnsafePlan


@dataclass(eq=False)
class Held:
    """The content of a region, with the operations that have written and read it."""

    what: str  # Readers ask for it by this name, and messages show it.
    writer: Op  # The last to change it.
    readers: dict[str, Op] = field(default_factory=dict)  # Since then, by stream. A stream's last stands for all.
    overwriter: Op | None = None


class _Extent(NamedTuple):
    """Elements of a buffer that a content still occupies."""

    start: int
    end: int
    content: Held


class Regions:
    """The contents of all buffers, as of the operation that is being visited."""

    def __init__(self, order: HappensBefore, *, absent: Fault, lost: Fault) -> None:
        """`absent` is the fault of a reader that finds something else, `lost` that of a result that nothing takes."""
        self.order = order
        self.name = order.name
        self.absent = absent
        self.lost = lost
        self.extents: dict[Buffer, list[_Extent]] = defaultdict(list)
        self.latest: dict[tuple[str, Region], Held] = {}
        self.owed: dict[Held, None] = {}  # An ordered set of the results that exist nowhere else.

    def _exclude(self, content: Held, op: Op) -> None:
        for other in content.readers.values() or (content.writer,):
            self.order.require(other, op, "overwrite")

    def write(self, op: Op, what: str, region: Region) -> Held:
        start = region.start
        end = region.start + region.size
        new = self.latest[what, region] = Held(what, op)
        extents = [_Extent(start, end, new)]
        for extent in self.extents[region.buffer]:
            if extent.end <= start or end <= extent.start:
                extents.append(extent)
                continue
            old = extent.content
            if old.writer is op:
                raise UnsafePlan("overwrite", f"{self.name(op)} writes {old.what} and {what} to the same elements")
            if old in self.owed:
                raise UnsafePlan(self.lost, f"{self.name(op)} overwrites {self.describe(old)} before it has left")
            self._exclude(old, op)
            old.overwriter = old.overwriter or op
            # The uncovered ends stay: their next writer need not be ordered behind this one.
            ends = (_Extent(extent.start, start, old), _Extent(end, extent.end, old))
            extents += [rest for rest in ends if rest.start < rest.end]
        self.extents[region.buffer] = extents
        return new

    def _find(self, op: Op, what: str, region: Region) -> Held:
        content = self.latest.get((what, region))
        if content is not None and content.overwriter is None:
            self.order.require(content.writer, op, "early read")
            return content
        if content is not None and content.overwriter is not None and not content.readers:
            victim = f"{self.name(content.writer)} before {self.name(op)} reads it"
            raise UnsafePlan("overwrite", f"{self.name(content.overwriter)} overwrites the result of {victim}")
        writers = [
            self.name(extent.content.writer)
            for extent in self.extents[region.buffer]
            if extent.start < region.start + region.size and region.start < extent.end
        ]
        history = f"was last written by {' and '.join(writers)}" if writers else "nothing has written"
        raise UnsafePlan(self.absent, f"{self.name(op)} looks for {what} in a region that {history}")

    def read(self, op: Op, what: str, region: Region) -> Held:
        content = self._find(op, what, region)
        content.readers[op.stream] = op
        return content

    def change(self, op: Op, what: str, region: Region) -> Held:
        content = self._find(op, what, region)
        self._exclude(content, op)
        content.writer = op
        content.readers = {}
        return content

    def describe(self, content: Held) -> str:
        return f"{content.what} from {self.name(content.writer)}"

    def close(self) -> None:
        for content in self.owed:
            raise UnsafePlan(self.lost, f"nothing takes {self.describe(content)}")
