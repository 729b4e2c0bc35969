"""Muon in a plan: how a shard's update is divided, and the workspace that it takes.

Muon needs whole units: a dense weight, or one expert. A shard that holds whole units is updated in pieces, with no
traffic. Any other is one piece. Its ranks all-gather their directions, and each orthogonalises the units that it has
rows of.
"""

import math
from typing import NamedTuple

from headrace.base.matrices import Matrices
from headrace.schedule.mesh import Group, Mesh, groups_of
from headrace.schedule.model_graph import ModelGraph, WeightNode

# Enough for batched GEMMs to fill a GPU. It is the same in every placement, since their bits may depend on the batch.
_BATCH_ELEMENTS = 1 << 25


def batch_units(matrices: Matrices) -> int:
    """The most units that are orthogonalised together."""
    return max(_BATCH_ELEMENTS // matrices.unit, 1)


def update_group(weight: WeightNode, mesh: Mesh) -> Group | None:
    """The ranks that all-gather within the weight's update, if Muon updates it and its shards cut its units."""
    return groups_of(weight)[0] if weight.muon and mesh.share(weight, 0).size % weight.muon.unit else None


def piece_size(weight: WeightNode, mesh: Mesh) -> int:
    """The most elements of a shard that one update takes."""
    assert weight.muon is not None
    size = mesh.share(weight, 0).size
    return size if update_group(weight, mesh) else min(batch_units(weight.muon) * weight.muon.unit, size)


def touched_units(weight: WeightNode, mesh: Mesh) -> int:
    """The most units that a rank may have rows of."""
    assert weight.muon is not None
    unit = weight.muon.unit
    share = mesh.share(weight, 0)
    latest_start = unit - math.gcd(share.size, unit)  # of a shard, within a unit
    return min(-(-(latest_start + share.size) // unit), math.prod(share.shape) // unit)


class Workspace(NamedTuple):
    """The elements of the buffers that all of Muon's updates share."""

    direction: int  # of one piece, with the other ranks' where they gather
    iterate: int  # Newton-Schulz takes two of these,
    square: int  # and two of these.

    @property
    def elements(self) -> int:
        return self.direction + 2 * (self.iterate + self.square)


def workspace(model_graph: ModelGraph, mesh: Mesh) -> Workspace:
    direction = iterate = square = 0
    for weight in model_graph.trained.values():
        if weight.muon:
            pieces = mesh.share(weight, 0).shards if update_group(weight, mesh) else 1
            direction = max(direction, pieces * piece_size(weight, mesh))
            units = min(batch_units(weight.muon), touched_units(weight, mesh))
            for count, short, long in weight.muon.shapes:
                iterate = max(iterate, units * count * short * long)
                square = max(square, units * count * short * short)
    return Workspace(direction, iterate, square)
