"""The memory that one rank may use: on this machine, or on one that hardware.yaml describes, less what NCCL takes."""

import dataclasses
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch

from headrace.config import Options
from headrace.model.build import build_model
from headrace.model.from_options import lora_of
from headrace.model.spec import Spec
from headrace.planner.hardware import Hardware, load_hardware, recognise
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.parallelize import build_model_graph
from headrace.runtime.storage import host_zeros
from headrace.schedule.build import build_plan
from headrace.schedule.mesh import Mesh
from headrace.schedule.plan import Plan
from headrace.schedule.uses import evaluation_uses, training_uses

# The rest of the process grows by the data, the kernels' libraries and a save's buffers.
_HOST_RESERVE = 2 * 2**30
PROCESS_BYTES = 2 * _HOST_RESERVE  # of --host-memory, for each rank's process: that, and what it takes at its start
_ANY_LENGTH = 128  # of the sequences of a plan that is only asked for its communicators
_FIRST_WITH_FP8 = (8, 9)  # Ada
# For cgroups 2 and 1: the folder, and the names of the limit, the use and the page cache, which gives way.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


@dataclass(frozen=True)
class Machine:
    """One rank's GPU, and its share of the memory there and on the host."""

    hardware: Hardware
    gpu: float  # bytes that the process may take there,
    reserved: int  # of which these go to CUDA and NCCL
    host: float  # bytes that it may pin
    unified: bool = False  # Whether the GPU's memory is the host's. All of it then counts as the GPU's.
    node_ranks: int = 1  # that share a node's host memory

    @property
    def available(self) -> float:
        """The bytes for tensors on the GPU."""
        return self.gpu - self.reserved

    def stated_host(self, options: Options) -> float:
        """One rank's part of --host-memory, for tensors. As when it is measured, a CPU's rank is allowed all of it."""
        share = (options.host_memory_bytes or math.inf) / self.node_ranks
        return share if options.device == "cpu" else max(share - PROCESS_BYTES, 0)

    def within(self, options: Options) -> "Machine":
        """The part of the machine that --gpu-memory and --host-memory allow."""
        host = self.stated_host(options)
        gpu = min(self.gpu, options.gpu_memory_bytes or math.inf)
        if self.unified or options.device == "cpu":
            gpu = min(gpu, host)
        return dataclasses.replace(self, gpu=gpu, host=min(self.host, host))

    def reserving(self, more: int) -> "Machine":
        return dataclasses.replace(self, reserved=self.reserved + more)

    def in_nodes_of(self, node: int, ranks: int) -> "Machine":
        """The machine with `node` ranks on each node.

        Nodes that are not the table's count as one NVLink domain each.
        """
        if self.hardware.ranks_per_node(ranks) == node:
            return self
        hardware = dataclasses.replace(self.hardware, gpus_per_node=node, gpus_per_nvlink_domain=node)
        return dataclasses.replace(self, hardware=hardware)

    def settled(self, now: "Machine", held: float) -> "Machine":
        """The machine with the host memory that is free `now`, less `held` bytes that the run will keep there."""
        if self.unified:
            return dataclasses.replace(self, gpu=min(self.gpu, now.gpu - held))
        return dataclasses.replace(self, host=max(now.host - held, 0))


def _counters(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)}


def free_host_memory(root: Path = Path("/")) -> int:
    """The free host memory: the least that the system, and any container around this process, has left."""
    free = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    memberships: list[tuple[str, str]] = []
    with suppress(OSError, KeyError):
        free = [_counters(root / "proc/meminfo")["MemAvailable"] * 1024]
        memberships = re.findall(r"^\d+:(memory|):/(.*)$", (root / "proc/self/cgroup").read_text(), re.MULTILINE)
    for controller, group in memberships:
        mount, limit, used, cache = _CGROUPS[controller]
        # A container may see its own group as the root, whatever the path says.
        for folder in (root / "sys/fs/cgroup" / mount / level for level in (Path(group), *Path(group).parents)):
            with suppress(OSError, ValueError):  # No such level, or the limit "max".
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                free.append(room + sum(_counters(folder / "memory.stat").get(name, 0) for name in cache))
    return min(free)


def described_machine(hardware: Hardware, ranks: int) -> Machine:
    host = 0 if hardware.unified_memory else hardware.host_gib * 2**30
    gpu = hardware.memory_gib * 2**30
    reserved = hardware.reserved_bytes(ranks)
    return Machine(hardware, gpu, reserved, host, hardware.unified_memory, hardware.ranks_per_node(ranks))


def _link_ratio(device: torch.device, hardware: Hardware) -> float:
    """The host link's rate over the table's. It is 1 or a power of two, so that noise does not change the plan."""
    source = host_zeros(32 << 20, torch.uint8, device)
    target = torch.empty_like(source, device=device)
    stream = torch.cuda.current_stream(device)
    events = []
    for _ in range(32):  # An idle link takes some milliseconds to come up to speed.
        target.copy_(source, non_blocking=True)
        events.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
    events[-1].synchronize()
    ratio = len(target) / min(a.elapsed_time(b) for a, b in pairwise(events)) / (hardware.host_in_gb_per_s * 1e6)
    return 1.0 if 0.65 < ratio < 2 else 2.0 ** round(math.log2(ratio))


def this_machine(device: torch.device, world: DistContext, ranks: int, ranks_per_node: int) -> Machine:
    """Measures this machine. Collective: all ranks call it, and get the same.

    A GPU that the table lacks is taken to compute as fast as an H100.
    """
    node_ranks = max(world.all_gather_object(ranks_per_node))
    if device.type != "cuda":  # Its memory serves as both.
        memory = min(world.all_gather_object(free_host_memory() // ranks_per_node))
        return Machine(load_hardware("h100"), memory, 0, memory, node_ranks=node_ranks)
    host = max(free_host_memory() // ranks_per_node - _HOST_RESERVE, 0)
    name = torch.cuda.get_device_name(device)
    table = load_hardware(recognise(name) or "h100")
    if torch.cuda.get_device_capability(device) < _FIRST_WITH_FP8:
        table = dataclasses.replace(table, has_fp8=False, name=recognise(name) or name)
    unified = bool(torch.cuda.get_device_properties(device).is_integrated)
    if unified:  # As on GB10. There CUDA counts the page cache as taken, and offloading would free nothing.
        free = host
        host = 0
    else:
        free = torch.cuda.mem_get_info(device)[0]
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free //= 1 if unified else world.ranks_per_gpu
    everyone = world.all_gather_object((free, host, world.nccl_bytes, _link_ratio(device, table), table, unified))
    frees, hosts, taken, ratios, (table, *_), (unified, *_) = zip(*everyone, strict=True)
    rates = {
        key: getattr(table, key) * min(ratios) for key in (f"host_{way}_gb_per_s" for way in ("in", "out", "both"))
    }
    # What NCCL has taken is part of what the process takes, which --gpu-memory limits.
    gpu = min(frees) + max(taken)
    reserved = table.reserved_bytes(ranks) + max(taken)
    return Machine(dataclasses.replace(table, **rates), gpu, reserved, min(hosts), unified, node_ranks)


def _shortest_plan(options: Options, spec: Spec, mesh: Mesh, training: bool) -> Plan:
    """A short plan that has the communicators of every plan that the search may choose."""
    model = build_model(spec, _ANY_LENGTH, 0.0, torch.device("cpu"), lora_of(options, spec))
    model_graph = build_model_graph(model, mesh)
    uses = (
        training_uses(model_graph, 1, recompute=False, by_block=False) if training else evaluation_uses(model_graph, 1)
    )
    return build_plan(model_graph, uses, mesh)


def connect_ranks(
    world: DistContext, device: torch.device, options: Options, spec: Spec, mesh: Mesh, training: bool
) -> None:
    """Opens NCCL's communicators. It comes before `this_machine`, which then finds free only what NCCL has left."""
    world.connect(_shortest_plan(options, spec, mesh, training), device)


def less_communicators(machine: Machine, plan: Plan) -> Machine:
    """The machine less an estimate of NCCL's memory, for a run whose ranks are not there to be measured."""
    mesh = plan.mesh
    hardware = machine.hardware
    opened = {(mesh.members(name.group, 0), name.stream) for name in plan.communicators}
    exchanges = any("all_to_all" in collectives for collectives in plan.collectives.values())
    ep = mesh.ep if mesh.exchange.is_all_to_all else 1
    peers = min(max(ep, mesh.cp), hardware.gpus_per_node) - 1 if exchanges else 0
    gib = len(opened) * hardware.nccl_communicator_gib + peers * hardware.nccl_peer_gib
    return machine.reserving(int(gib * 2**30))
