"""The mesh search: of the ways to place a model on its ranks, the one whose simulated step is shortest."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import torch

from headrace.model.build import Model
from headrace.planner.machine import less_communicators
from headrace.planner.request import PlanRequest
from headrace.planner.search import WORTHWHILE, candidates, fastest_of, may_beat, simulated_seconds
from headrace.planner.strategy import Strategy
from headrace.runtime.streams import gc_paused
from headrace.schedule.mesh import Mesh


@dataclass(frozen=True)
class Choice:
    """A mesh with its fastest strategy, if any fits."""

    request: PlanRequest  # It has that mesh, and a machine less the estimate of NCCL's memory.
    strategy: Strategy | None

    @cached_property
    def seconds(self) -> float:
        """The simulated step."""
        return simulated_seconds(self.strategy, self.request.machine) if self.strategy else math.inf


@gc_paused()
def choose_on(request: PlanRequest, mesh: Mesh, model: Model | None = None, to_beat: float = math.inf) -> Choice:
    """The choice on one mesh. It may lack a strategy where none can be clearly under `to_beat` seconds."""
    request = replace(request, mesh=mesh)
    allowed = list(candidates(request, model))
    if not any(may_beat(candidate, request, to_beat) for candidate in allowed):
        return Choice(request, None)
    request = replace(request, machine=less_communicators(request.machine, allowed[0].short_plan))
    return Choice(request, fastest_of(allowed, request, to_beat))


def _best(request: PlanRequest, model: Model, start: Choice, others: Iterable[Mesh]) -> Choice:
    """The fastest choice. The other meshes come in the order of their memory, so each must be clearly faster."""
    best = start
    for mesh in others:
        if mesh != start.request.mesh:
            choice = choose_on(request, mesh, model, to_beat=best.seconds)
            if choice.seconds < WORTHWHILE * best.seconds:
                best = choice
    return best


def group_sizes(request: PlanRequest) -> list[int]:
    """The sizes of group that are tried, largest first: all ranks, an NVLink domain, a node, and one rank."""
    ranks = request.mesh.ranks
    hardware = request.machine.hardware
    return sorted({ranks, hardware.ranks_per_domain(ranks), hardware.ranks_per_node(ranks), 1}, reverse=True)


def expert_meshes(request: PlanRequest) -> list[Mesh]:
    """The request's mesh with each placement of the experts that is tried."""
    mesh = request.mesh
    experts = request.spec.experts
    domain = request.machine.hardware.ranks_per_domain(mesh.ranks)
    sizes = group_sizes(request)
    meshes = []
    for size, limit in product(sizes, sizes if experts else []):
        ep = math.gcd(limit, size, experts)
        if mesh.exchange.takes(ep, domain):
            meshes.append(replace(mesh, ep=ep, egtp=size // ep))
    return list(dict.fromkeys(meshes))


def has_choice(request: PlanRequest) -> bool:
    """Whether the run has more than one mesh to choose from."""
    return request.mesh.ranks > 1 and request.options.mesh_is_open


@gc_paused()
def choose(request: PlanRequest) -> Choice:
    """The fastest mesh, where the options give no axis, and its strategy.

    `request` has the mesh that shards everything, which stays if nothing fits, and a machine without communicators.
    The experts are placed first, and then the dense weights.
    """
    model = request.build_model(torch.device("cpu"))
    best = choose_on(request, request.mesh, model)
    if not has_choice(request):
        return best
    best = _best(request, model, best, expert_meshes(request))
    return _best(request, model, best, [replace(best.request.mesh, gtp=size) for size in group_sizes(request)])


def fastest_mesh(request: PlanRequest) -> Mesh:
    """The mesh of `choose`, for a run that measures NCCL's memory before it searches for its strategy."""
    return choose(request).request.mesh if has_choice(request) else request.mesh
