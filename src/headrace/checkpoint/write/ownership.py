"""Assigns each tensor to the rank that writes it. Every rank works it out alike, from the layout and the mesh.

A tensor goes to a rank that holds the most of it and, among several, to the one with the least to write so far.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from headrace.checkpoint.formats.tensor_files import Entry
from headrace.checkpoint.names.layout import Layout, Segment
from headrace.schedule.mesh import Mesh, Share
from headrace.schedule.model_graph import ModelGraph, WeightNode

_MOST_JOINED = 1 << 31  # elements. What is joined goes into one file, and an n-gram table has forty billion.


class WriteItem(NamedTuple):
    """Tensors that follow each other in one weight, and that one rank writes."""

    weight: str
    elements: range
    entries: list[Entry]
    owner: int
    sources: list[tuple[int, range]]  # Each rank that supplies elements. Unless it spans ranks, that is the owner.


def _holders(weight: WeightNode, mesh: Mesh) -> dict[Share, list[int]]:
    """The ranks that hold each shard."""
    holders: dict[Share, list[int]] = defaultdict(list)
    for rank in range(mesh.ranks):
        holders[replace(mesh.share(weight, rank), primary=True)].append(rank)
    return holders


def _contiguous_ranges(segments: Iterable[Segment], shards: Iterable[Share]) -> Iterator[tuple[range, list[Entry]]]:
    """Joins neighbours of one dtype that lie in one shard."""
    entries: list[Entry] = []
    start = stop = limit = -1
    for segment in segments:
        entry = segment.entry
        end = segment.elements.stop
        if segment.start != stop or end > limit or entry.dtype != entries[0].dtype:
            if entries:
                yield range(start, stop), entries
            entries = []
            start = segment.start
            shard_end = next((shard.first + shard.count for shard in shards if shard.overlap(start, 1)), -1)
            limit = min(shard_end, start + _MOST_JOINED)
        entries.append(entry)
        stop = end
    yield range(start, stop), entries


def assign_owners(layout: Layout, model_graph: ModelGraph, mesh: Mesh) -> list[WriteItem]:
    assigned = []
    load = [0] * mesh.ranks
    alike: dict[object, dict[Share, list[int]]] = {}  # Layers repeat their shapes.
    for weight, segments in groupby(layout.segments.values(), key=attrgetter("weight")):
        kind = (weight.shape, weight.chain)
        if kind not in alike:
            alike[kind] = _holders(model_graph.weights[weight.name], mesh)
        holders = alike[kind]
        for elements, entries in _contiguous_ranges(segments, holders):
            overlaps = ((ranks, shard.overlap(elements.start, len(elements))) for shard, ranks in holders.items())
            held = [(ranks, part) for ranks, part in overlaps if part]
            most = max((len(part) for _, part in held), default=0)
            owner = min(
                (rank for ranks, part in held if len(part) == most for rank in ranks), key=load.__getitem__, default=0
            )
            load[owner] += len(elements)
            sources = [(owner if owner in ranks else ranks[owner % len(ranks)], part) for ranks, part in held]
            assigned.append(WriteItem(weight.name, elements, entries, owner, sources))
    return assigned
