"""Prefetch chains: into which buffer each sharded or offloaded weight arrives, and how early.

A chain sees the step as a series of visits: runs of its uses that belong to one block. While one visit computes, the
chain fetches the next. It has two slots for layers, and a block that is still in its slot is not fetched again, which
is so at each turn between forward and backward. The embedding and the head have a slot each.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from headrace.schedule.mesh import Mesh
from headrace.schedule.model_graph import ModelGraph, WeightNode
from headrace.schedule.placement import Placement
from headrace.schedule.plan import Buffer, Region
from headrace.schedule.uses import Use

_ALIGNMENT = 128  # elements


@dataclass
class Visit:
    """A run of a chain's uses that belong to one block."""

    unit: int  # The block. In a merged chain, the stage.
    outer: bool  # Whether it is the embedding's or the head's.
    needs: list[tuple[int, WeightNode]] = field(default_factory=list)  # by the position of the use in the step


@dataclass
class Arrival:
    """One gather of a weight. `issue`, `after` and `need` are positions of uses in the step."""

    weight: WeightNode
    region: Region
    issue: int  # It is issued just before the use at this position,
    after: int | None  # starts after this one, the last to read what it overwrites,
    need: int  # and is first read by this one.


def find_visits(
    model_graph: ModelGraph, uses: Iterable[tuple[int, Use]], moves: Callable[[WeightNode], bool], merged: bool
) -> dict[str, list[Visit]]:
    """Each chain's visits, from uses and their positions. Uses that a visit does not list need nothing of its chain."""
    moving = [list(filter(moves, stage.weights)) for stage in model_graph.stages]
    chains: dict[str, list[Visit]] = {}
    for position, use in uses:
        unit = use.stage if merged else model_graph.stages[use.stage].block
        for weight in moving[use.stage]:
            visits = chains.setdefault("merged" if merged else str(weight.chain), [])
            if not visits or visits[-1].unit != unit:
                visits.append(Visit(unit, outer=use.stage in (0, len(model_graph.stages) - 1)))
            visits[-1].needs.append((position, weight))
    return chains


def _lay_out(buffer: Buffer, visit: Visit, mesh: Mesh) -> dict[str, Region]:
    regions = {}
    start = 0
    for name, weight in sorted({weight.name: weight for _, weight in visit.needs}.items()):
        share = mesh.share(weight, 0)
        elements = share.size * share.shards
        regions[name] = Region(buffer, start, weight.room(elements) if buffer.holds == "values" else elements)
        start += -(-regions[name].size // _ALIGNMENT) * _ALIGNMENT
    return regions


def place_values(
    chain: str, visits: Sequence[Visit], mesh: Mesh, prefetch: bool
) -> tuple[list[Arrival], dict[tuple[int, str], Region]]:
    """The chain's arrivals, and the region that each use reads each weight from."""
    arrivals: list[Arrival] = []
    reads: dict[tuple[int, str], Region] = {}
    last_read = {"a": -1, "b": -1}
    held: dict[str, set[str]] = {}
    for number, visit in enumerate(visits):
        names = {weight.name for _, weight in visit.needs}
        slot = next((slot for slot in held if held[slot] == names), None)
        present = slot is not None
        slot = slot or (min(names) if visit.outer else min("ab", key=last_read.__getitem__))
        regions = _lay_out(Buffer(chain, "values", slot), visit, mesh)
        ahead = visits[number - 1].needs[0][0] if number else 0
        missing = set() if present else set(names)
        after = last_read.get(slot, -1)
        for position, weight in visit.needs:
            region = regions[weight.name]
            reads[position, weight.name] = region
            if weight.name in missing:
                missing.remove(weight.name)
                issue = ahead if prefetch else position
                if not prefetch:
                    after = position - 1
                arrivals.append(Arrival(weight, region, issue, None if after < 0 else after, position))
        held[slot] = names
        last_read[slot] = visit.needs[-1][0]
    return arrivals, reads


def place_gradients(
    chain: str, visits: Sequence[Visit], mesh: Mesh, placement: Placement
) -> tuple[dict[tuple[int, str], Region], set[tuple[int, str]]]:
    """The region that each use writes each gradient to, and the writes that the weight's next one adds to.

    One slot fills while the other is reduced. A gradient leaves once for each visit or, if the GPU has no other room
    for it, once in all.
    """
    writes: dict[tuple[int, str], Region] = {}
    held_open: set[tuple[int, str]] = set()
    latest: dict[str, tuple[int, Visit]] = {}
    slot: Literal["a", "b"] = "b"
    for visit in visits:
        if not visit.outer:
            slot = "a" if slot == "b" else "b"
        regions = _lay_out(Buffer(chain, "gradients", "outer" if visit.outer else slot), visit, mesh)
        for position, weight in visit.needs:
            name = weight.name
            if name in latest and (latest[name][1] is visit or placement.sums_in_buffer(weight)):
                held_open.add((latest[name][0], name))
            writes[position, name] = regions[name]
            latest[name] = (position, visit)
    return writes, held_open
