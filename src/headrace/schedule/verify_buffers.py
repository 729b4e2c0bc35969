"""Proves that each region holds what its readers expect, for as long as they may run.

Operations are visited in the order of issue. Each access must be ordered behind the earlier ones that it conflicts
with, so the last writer in that order is the last writer in every execution.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from headrace.schedule.order import Order, UnsafePlan
from headrace.schedule.plan import Buffer, Op, Region


@dataclass(eq=False)
class _Content:
    """What one operation wrote to one region: a weight's values, or its gradient."""

    weight: str
    writer: Op
    reader: Op | None = None  # The last. It stands for all: uses share a stream, and a gradient is read once.
    overwriter: Op | None = None


class _Span(NamedTuple):
    """Elements of a buffer that a content still occupies."""

    start: int
    end: int
    content: _Content


class _Memory:
    def __init__(self, order: Order) -> None:
        self.order, self.name = order, order.name
        self.weights = order.plan.outline.weights
        shares = {name: order.plan.mesh.share(weight, 0) for name, weight in self.weights.items()}
        self.sizes = {name: share.size * share.shards for name, share in shares.items()}
        self.spans: dict[Buffer, list[_Span]] = defaultdict(list)
        self.latest: dict[tuple[str, Region], _Content] = {}
        self.unreduced: dict[_Content, None] = {}  # an ordered set

    def check_region(self, op: Op, weight: str, region: Region, holds: str) -> None:
        buffer = region.buffer
        if region.start < 0 or region.size != self.sizes[weight]:
            problem = f"{region.size} elements at {region.start} for {weight}, which needs {self.sizes[weight]}"
        elif buffer.holds != holds or buffer.chain not in (self.weights[weight].chain, "merged"):
            problem = f"the {holds} of {weight} in a buffer for the {buffer.holds} of the chain {buffer.chain}"
        else:
            return
        raise UnsafePlan("wrong region", f"{self.name(op)} has {problem}")

    def write(self, op: Op, weight: str, region: Region) -> _Content:
        start, end = region.start, region.start + region.size
        new = self.latest[weight, region] = _Content(weight, op)
        spans = [_Span(start, end, new)]
        for span in self.spans[region.buffer]:
            if span.end <= start or end <= span.start:
                spans.append(span)
                continue
            old = span.content
            if old.writer is op:
                raise UnsafePlan("overwrite", f"{self.name(op)} writes {old.weight} and {weight} to the same elements")
            if old in self.unreduced:
                raise UnsafePlan("lost gradient", f"{self.name(op)} overwrites {self.gradient(old)}, still unreduced")
            self.order.require(old.reader or old.writer, op, "overwrite")
            old.overwriter = old.overwriter or op
            # The uncovered ends stay: their next writer need not be ordered behind this one.
            ends = (_Span(span.start, start, old), _Span(end, span.end, old))
            spans += [rest for rest in ends if rest.start < rest.end]
        self.spans[region.buffer] = spans
        return new

    def find(self, op: Op, weight: str, region: Region) -> _Content:
        content = self.latest.get((weight, region))
        if content is not None and content.overwriter is None:
            self.order.require(content.writer, op, "early read")
            return content
        if content is not None and content.overwriter is not None and content.reader is None:
            victim = f"{self.name(content.writer)} before {self.name(op)} reads it"
            raise UnsafePlan("overwrite", f"{self.name(content.overwriter)} overwrites the result of {victim}")
        writers = [
            self.name(span.content.writer)
            for span in self.spans[region.buffer]
            if span.start < region.start + region.size and region.start < span.end
        ]
        found = f"was last written by {' and '.join(writers)}" if writers else "nothing has written"
        raise UnsafePlan("wrong weight", f"{self.name(op)} looks for {weight} in a region that {found}")

    def gradient(self, content: _Content) -> str:
        return f"the gradient of {content.weight} from {self.name(content.writer)}"

    def reduce(self, op: Op, weight: str, region: Region) -> None:
        content = self.find(op, weight, region)
        if content.reader is not None:
            both = f"{self.name(content.reader)} and {self.name(op)}"
            raise UnsafePlan("doubled gradient", f"{both} both add {self.gradient(content)}")
        content.reader = op
        del self.unreduced[content]


def check_buffers(order: Order) -> dict[int, Op]:
    """Returns the first use to read each gather, by the gather's id."""
    memory = _Memory(order)
    first_readers: dict[int, Op] = {}
    for op in order.plan.ops:
        if op.weight is not None and op.region is not None:
            memory.check_region(op, op.weight, op.region, "values" if op.kind == "gather" else "gradients")
            if op.kind == "gather":
                memory.write(op, op.weight, op.region)
            else:
                memory.reduce(op, op.weight, op.region)
        for weight, region in op.reads.items():
            memory.check_region(op, weight, region, "values")
            content = memory.find(op, weight, region)
            content.reader = op
            first_readers.setdefault(content.writer.id, op)
        for weight, region in op.writes.items():
            memory.check_region(op, weight, region, "gradients")
            memory.unreduced[memory.write(op, weight, region)] = None
    for content in memory.unreduced:
        raise UnsafePlan("lost gradient", f"nothing reduces {memory.gradient(content)}")
    return first_readers
