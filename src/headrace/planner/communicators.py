"""The GPU memory that NCCL takes for a run: measured by connecting, or for `headrace plan`, counted."""

import torch

from headrace.config import Options
from headrace.model.build import build_model
from headrace.model.features import lora_of
from headrace.model.spec import Spec
from headrace.planner.machine import Machine
from headrace.runtime.program import outline_model
from headrace.runtime.world import World
from headrace.schedule.build import build_plan
from headrace.schedule.mesh import Mesh
from headrace.schedule.plan import Plan
from headrace.schedule.uses import evaluation_uses, training_uses

_ANY_LENGTH = 128


def _shortest_plan(options: Options, spec: Spec, mesh: Mesh, training: bool) -> Plan:
    """It has the communicators of every plan that the search may choose."""
    model = build_model(spec, _ANY_LENGTH, 0.0, torch.device("cpu"), lora_of(options, spec))
    outline = outline_model(model, mesh)
    uses = training_uses(outline, 1, recompute=False, by_block=False) if training else evaluation_uses(outline, 1)
    return build_plan(outline, uses, mesh)


def connect_ranks(world: World, device: torch.device, options: Options, spec: Spec, mesh: Mesh, training: bool) -> None:
    """Comes before `this_machine`, which then finds free only what NCCL has left."""
    world.connect(_shortest_plan(options, spec, mesh, training), device)


def with_communicators(machine: Machine, options: Options, spec: Spec, mesh: Mesh) -> Machine:
    """For a training run whose ranks are not there to be measured."""
    plan, hardware = _shortest_plan(options, spec, mesh, training=True), machine.hardware
    opened = {(mesh.members(name.group, 0), name.stream) for name in plan.communicators}
    exchanges = any("all_to_all" in collectives for collectives in plan.collectives.values())
    peers = min(max(1 if mesh.peer else mesh.ep, mesh.cp), hardware.gpus_per_node) - 1 if exchanges else 0
    gib = len(opened) * hardware.nccl_communicator_gib + peers * hardware.nccl_peer_gib
    return machine.reserving(int(gib * 2**30))
