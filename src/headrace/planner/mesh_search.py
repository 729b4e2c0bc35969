"""Of the ways to place a model on its ranks, the one whose simulated step is shortest."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from headrace.planner.machine import with_communicators
from headrace.planner.request import PlanRequest
from headrace.planner.search import WORTHWHILE, search, simulated_seconds
from headrace.schedule.mesh import Mesh


def _seconds(job: PlanRequest, mesh: Mesh) -> float:
    machine = with_communicators(job.machine, job.options, job.spec, mesh)
    strategy = search(replace(job, mesh=mesh, machine=machine))
    return simulated_seconds(strategy, machine) if strategy else math.inf


def _best(job: PlanRequest, start: tuple[float, Mesh], others: Iterable[Mesh]) -> tuple[float, Mesh]:
    """They come in the order of their memory. One that takes more must be clearly faster."""
    best = start
    for mesh in others:
        if mesh != start[1] and (seconds := _seconds(job, mesh)) < WORTHWHILE * best[0]:
            best = seconds, mesh
    return best


def fastest_mesh(job: PlanRequest) -> Mesh:
    """`job` has the mesh that shards everything, which stays if nothing fits, and a machine without communicators.

    Groups span a node, an NVLink domain or all ranks. The experts are placed first, and then the dense weights.
    """
    options, mesh, hardware = job.options, job.mesh, job.machine.hardware
    if mesh.ranks == 1 or not options.mesh_is_open:
        return mesh
    domain = hardware.ranks_per_domain(mesh.ranks)
    spans = sorted({mesh.ranks, domain, hardware.ranks_per_node(mesh.ranks), 1}, reverse=True)
    splits = [span for span in spans if job.spec.experts and (span <= domain or not mesh.peer)]
    shapes = [(ep := math.gcd(split, span, job.spec.experts), span // ep) for span, split in product(spans, splits)]
    best = _best(
        job, (_seconds(job, mesh), mesh), [replace(mesh, ep=ep, egtp=egtp) for ep, egtp in dict.fromkeys(shapes)]
    )
    return _best(job, best, [replace(best[1], gtp=span) for span in spans])[1]
