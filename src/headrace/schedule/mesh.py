"""The device mesh: how ranks are grouped, and which shard of each weight a rank holds.

GTP shards the dense weights by rows and gathers them for each use, as FSDP does. EP (expert parallelism) divides the
experts among ranks, and EGTP shards each rank's experts as GTP does. CP (context parallelism) divides each sequence.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal

from headrace.errors import UserError
from headrace.schedule.exchange import Exchange, choose_exchange
from headrace.schedule.model_graph import WeightNode

Group = Literal["all", "gtp", "gtp_replicas", "ep", "egtp", "egtp_replicas", "cp"]


@dataclass(frozen=True)
class Share:
    """One rank's part of a weight: a contiguous range of its elements, then padding."""

    shape: tuple[int, ...]  # What a stage is handed: the weight, or this rank's group of experts.
    shards: int  # The ranks that gather it.
    size: int  # Of a shard, padding included. It is the same on all ranks.
    first: int
    count: int  # Real elements. It may be 0.
    primary: bool  # True on one of its replicas: the one that counts it in the norm and exports it.

    def overlap(self, start: int, count: int) -> range:
        """The part of the weight's elements from `start` to `start + count` that lies in this share."""
        return range(max(start, self.first), min(start + count, self.first + self.count))


@dataclass(frozen=True)
class Mesh:
    """The sizes of the parallel groups. Consecutive ranks form `gtp`, `ep` and `cp`, so these get the fastest links."""

    ranks: int = 1
    gtp: int = 1
    ep: int = 1
    egtp: int = 1
    cp: int = 1  # Ranks that divide each of their sequences. It has no part in where weights live.
    exchange: Exchange = Exchange()  # How tokens travel between the `ep` ranks.

    @property
    def dp_size(self) -> int:
        """The data-parallel size: the groups of ranks that each read their own sequences."""
        return self.ranks // self.cp

    def _axis(self, group: Group) -> tuple[int, int]:
        """The group's size, and the distance between its ranks."""
        experts = self.ep * self.egtp
        return {
            "all": (self.ranks, 1),
            "gtp": (self.gtp, 1),
            "gtp_replicas": (self.ranks // self.gtp, self.gtp),
            "ep": (self.ep, 1),
            "egtp": (self.egtp, self.ep),
            "egtp_replicas": (self.ranks // experts, experts),
            "cp": (self.cp, 1),
        }[group]

    def size(self, group: Group) -> int:
        return self._axis(group)[0]

    def index(self, group: Group, rank: int) -> int:
        size, stride = self._axis(group)
        return rank // stride % size

    def members(self, group: Group, rank: int) -> range:
        size, stride = self._axis(group)
        first = rank - self.index(group, rank) * stride
        return range(first, first + size * stride, stride)

    def local_experts(self, experts: int) -> int:
        """The number of experts on each `ep` rank. The last ranks' may be padding, which gets no token."""
        return -(-experts // self.ep)

    def share(self, weight: WeightNode, rank: int) -> Share:
        """The rank's shard of a weight: whole rows of the flattened stack, or whole units of its quantised form."""
        unit = weight.quant.unit if weight.quant else weight.shape[-1]
        return _share(self, weight.shape, groups_of(weight), unit, rank)

    @property
    def flags(self) -> str:
        flags = f"--gtp {self.gtp} --ep {self.ep} --egtp {self.egtp}"
        if self.cp > 1:
            flags += f" --cp {self.cp}"
        if self.exchange != Exchange():
            flags += f" --exchange {self.exchange.name}"
        return flags

    def __str__(self) -> str:
        return f"{self.ranks} ranks, {self.flags}"


@functools.lru_cache(maxsize=4096)  # The planner asks for each weight's many times, and layers repeat their shapes.
def _share(mesh: Mesh, whole: tuple[int, ...], groups: tuple[Group | None, Group], unit: int, rank: int) -> Share:
    sharded, replicas = groups
    shards = mesh.size(sharded) if sharded else 1
    index = mesh.index(sharded, rank) if sharded else 0
    shape = whole
    start = 0
    if sharded == "egtp":  # a stack of experts, of which each `ep` rank has its own
        shape = (mesh.local_experts(whole[0]), *whole[1:])
        start = mesh.index("ep", rank) * math.prod(shape)
    end = min(start + math.prod(shape), math.prod(whole))
    size = -(-math.prod(shape) // max(unit * shards, 1)) * unit
    first = min(start + index * size, end)
    return Share(shape, shards, size, first, min(size, end - first), mesh.index(replicas, rank) == 0)


def groups_of(weight: WeightNode) -> tuple[Group | None, Group]:
    """The group that a weight is sharded over, and the group that holds replicas of each shard."""
    if weight.chain is None:
        return None, "all"
    return ("egtp", "egtp_replicas") if weight.is_expert else ("gtp", "gtp_replicas")


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def choose_mesh(
    ranks: int,
    ranks_per_node: int,
    experts: int,
    gtp: int | None,
    ep: int | None,
    egtp: int | None,
    cp: int | None = None,
    exchange: str = "collective",
) -> Mesh:
    """The mesh for the given axes.

    Where no axis is given, everything is sharded, and tokens stay inside a node. Otherwise an axis defaults to 1.
    """
    sizes = ", ".join(map(str, divisors(ranks)))
    of = f"the number of ranks, {ranks}"
    cp = cp or 1
    kind = choose_exchange(exchange, ranks_per_node)
    if ranks % cp:
        raise UserError(f"--cp {cp} does not divide {of}. Choose from {sizes}, or change --nproc.")
    if (gtp, ep, egtp) == (None, None, None):
        widest = math.gcd(ranks, ranks_per_node, experts) if experts else 1
        ep = max(size for size in divisors(widest) if kind.takes(size, ranks_per_node))
        return Mesh(ranks, gtp=ranks, ep=ep, egtp=ranks // ep, cp=cp, exchange=kind)
    mesh = Mesh(ranks, gtp or 1, ep or 1, egtp or 1, cp, kind)
    if ranks % mesh.gtp:
        raise UserError(f"--gtp {mesh.gtp} does not divide {of}. Choose from {sizes}, or change --nproc.")
    if ranks % (mesh.ep * mesh.egtp):
        raise UserError(
            f"--ep {mesh.ep} times --egtp {mesh.egtp} does not divide {of}. "
            f"Choose them so that their product is one of {sizes}, or change --nproc."
        )
    return mesh
