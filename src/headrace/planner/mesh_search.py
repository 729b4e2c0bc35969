"""The mesh search: of the ways to place a model on its ranks, the one whose simulated step is shortest."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from headrace.planner.machine import with_communicators
from headrace.planner.request import PlanRequest
from headrace.planner.search import WORTHWHILE, search, simulated_seconds
from headrace.schedule.mesh import Mesh


def _seconds(request: PlanRequest, mesh: Mesh, to_beat: float = math.inf) -> float:
    """The simulated step of the mesh's best strategy: infinite if none fits, or none can be clearly under `to_beat`."""
    machine = with_communicators(request.machine, request.options, request.spec, mesh)
    strategy = search(replace(request, mesh=mesh, machine=machine), to_beat)
    return simulated_seconds(strategy, machine) if strategy else math.inf


def _best(request: PlanRequest, start: Mesh, seconds: float, others: Iterable[Mesh]) -> tuple[Mesh, float]:
    """The fastest mesh and its time. The others come in the order of their memory, so each must be clearly faster."""
    best = start
    for mesh in others:
        if mesh != start:
            step = _seconds(request, mesh, to_beat=seconds)
            if step < WORTHWHILE * seconds:
                best = mesh
                seconds = step
    return best, seconds


def fastest_mesh(request: PlanRequest) -> Mesh:
    """The mesh for a run whose options give no axis.

    `request` has the mesh that shards everything, which stays if nothing fits, and a machine without communicators.
    Groups span a node, an NVLink domain or all ranks. The experts are placed first, and then the dense weights.
    """
    mesh = request.mesh
    hardware = request.machine.hardware
    experts = request.spec.experts
    if mesh.ranks == 1 or not request.options.mesh_is_open:
        return mesh
    domain = hardware.ranks_per_domain(mesh.ranks)
    sizes = sorted({mesh.ranks, domain, hardware.ranks_per_node(mesh.ranks), 1}, reverse=True)
    ep_limits = [size for size in sizes if experts and (size <= domain or not mesh.peer)]
    expert_meshes = []
    for size, limit in product(sizes, ep_limits):
        ep = math.gcd(limit, size, experts)
        expert_meshes.append(replace(mesh, ep=ep, egtp=size // ep))
    best, seconds = _best(request, mesh, _seconds(request, mesh), dict.fromkeys(expert_meshes))
    best, _ = _best(request, best, seconds, [replace(best, gtp=size) for size in sizes])
    return best
