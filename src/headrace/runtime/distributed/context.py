"""The distributed context: this process's rank, its process groups, and collectives on the host."""

import dataclasses
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from headrace.errors import UserError, one_line
from headrace.runtime.distributed import nccl
from headrace.runtime.distributed.deepep import DeepEpBuffer
from headrace.runtime.distributed.symmetric_memory import SymmetricBuffer
from headrace.runtime.distributed.watchdog import Heartbeat, Watchdog
from headrace.schedule.mesh import Mesh
from headrace.schedule.plan import Collective, Communicator, Plan

RENDEZVOUS = "HEADRACE_RENDEZVOUS"  # Set by `--nproc`. Without it, ranks meet as torchrun says.
_TIMEOUT = timedelta(days=7)  # A rank may download for hours, or be suspended. The watchdog notices real trouble.


@dataclass
class DistContext:
    """This process among the ranks of a job. Its methods are collective: all ranks call them in the same order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    adopted: bool = False  # Whether the caller set up torch.distributed.
    shares_gpus: bool = False
    nccl_bytes: int = 0  # of this rank's GPU, as `connect` measured them
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    _host_group_name: str = "host"
    _warmed_up: set[tuple[dist.ProcessGroup, Collective]] = field(default_factory=set)
    _groups: dict[object, dist.ProcessGroup] = field(default_factory=dict)
    _symmetric_buffers: dict[dist.ProcessGroup, list[SymmetricBuffer]] = field(default_factory=dict)
    _deepep_buffers: dict[object, DeepEpBuffer] = field(default_factory=dict)

    def select_gpu(self) -> torch.device:
        """Makes this rank's GPU the current one, and sets NCCL up for it."""
        if self.size == 1:
            return torch.device("cuda", torch.cuda.current_device())
        device = torch.device("cuda", self.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        nccl.configure(self.adopted)
        self.shares_gpus = (
            len(set(self.all_gather_object(str(torch.cuda.get_device_properties(device).uuid)))) < self.size
        )
        if self.shares_gpus:
            nccl.pose_as_host(self.rank, one_node=self.local_size == self.size)
        else:
            _separate_kernel_cache(self.local_rank)
        return device

    @property
    def ranks_per_gpu(self) -> int:
        return -(-self.local_size // torch.cuda.device_count()) if self.shares_gpus else 1

    def group(self, mesh: Mesh, communicator: Communicator, device: torch.device) -> dist.ProcessGroup:
        """The process group of a communicator, which is made when it is first asked for."""
        members = tuple(sorted({mesh.members(communicator.group, rank) for rank in range(self.size)}, key=min))
        key = (members, communicator.stream, device.type)
        if key not in self._groups:
            settings: dict[str, Any] = {"backend": "gloo", "timeout": _TIMEOUT}
            if device.type == "cuda":  # An adopted job has no watchdog, so there torch's own time-out stays.
                timeout = None if self.adopted else _TIMEOUT
                settings = {"backend": nccl.backend(), "timeout": timeout, "device_id": device}
            for ranks in members:  # Every rank takes part in making every group.
                group = dist.new_group(list(ranks), **settings)
                if self.rank in ranks:
                    self._groups[key] = group
        return self._groups[key]

    def symmetric_buffer(self, group: dist.ProcessGroup, size: int, device: torch.device) -> SymmetricBuffer:
        """A symmetric buffer of at least `size` bytes.

        None is ever freed, since a graph or another rank may still have its address.
        """
        buffers = self._symmetric_buffers.setdefault(group, [])
        if not buffers or len(buffers[-1].own) < size:
            with self.heartbeat.waiting():
                buffers.append(SymmetricBuffer(group, size, device))
        return buffers[-1]

    def deepep_buffer(self, key: object, make: Callable[[], DeepEpBuffer]) -> DeepEpBuffer:
        """The DeepEP buffer for `key`, which is made when it is first asked for. It stays until `close`."""
        if key not in self._deepep_buffers:
            with self.heartbeat.waiting():
                self._deepep_buffers[key] = make()
        return self._deepep_buffers[key]

    def close(self) -> None:
        """Frees what ranks can only free together, and so not after a failure."""
        while self._deepep_buffers:
            self.all_gather_object(None)  # DeepEP's own barrier gives up on a slow rank.
            with self.heartbeat.waiting():
                self._deepep_buffers.popitem()[1].destroy()

    def connect(self, plan: Plan, device: torch.device) -> None:
        """Opens the plan's communicators and uses each, since NCCL takes its memory only then."""
        known = len(self._warmed_up)
        before = self._settled_free_memory(device)
        for name, collectives in plan.collectives.items():
            with self.heartbeat.step(device):
                group = self.group(plan.mesh, name, device)
                fresh = [kind for kind in collectives if (group, kind) not in self._warmed_up]
                if fresh:
                    nccl.warm_up(group, fresh, device)
            self._warmed_up |= {(group, kind) for kind in fresh}
        if len(self._warmed_up) > known:
            self.nccl_bytes += max(before - self._settled_free_memory(device), 0) // self.ranks_per_gpu

    def _settled_free_memory(self, device: torch.device) -> int:
        """The GPU's free memory. Ranks may share the GPU, so none reads it while another allocates."""
        torch.cuda.empty_cache()
        torch.cuda.mem_get_info(device)  # The first call makes CUDA's context.
        self.all_gather_object(None)
        free = torch.cuda.mem_get_info(device)[0]
        self.all_gather_object(None)
        return free

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self.heartbeat.waiting():
                dist.all_gather_object(values, value, group=self.host_group())
        return values

    def host_group(self) -> dist.ProcessGroup:
        if (
            self._host_group_name not in self._groups
        ):  # Every step asks for it, and listing the members is slow on many ranks.
            self._groups[self._host_group_name] = self.group(
                Mesh(self.size), Communicator("all", self._host_group_name), torch.device("cpu")
            )
        return self._groups[self._host_group_name]

    def for_thread(self, name: str) -> "DistContext":
        """A context for another thread: the same ranks, with a host group of their own."""
        world = dataclasses.replace(self, _host_group_name=name, heartbeat=Heartbeat())
        if self.size > 1:
            world.host_group()
        return world

    def all_reduce_max(self, value: int) -> int:
        """The largest of the ranks' values."""
        values = torch.tensor([value])
        if self.size > 1:
            with self.heartbeat.waiting():
                dist.all_reduce(values, dist.ReduceOp.MAX, group=self.host_group())
        return int(values)

    def all_reduce_sum(self, values: torch.Tensor) -> torch.Tensor:
        """Sums a tensor on the host over the ranks, in place."""
        if self.size > 1:
            with self.heartbeat.waiting():
                dist.all_reduce(values, group=self.host_group())
        return values

    def check_same(self, facts: Mapping[str, Any]) -> None:
        """Raises if the ranks differ in a fact. They would hang, or silently train on different things."""
        everyone = self.all_gather_object(facts)
        for rank, theirs in enumerate(everyone):
            for name in facts:
                if theirs.get(name) != everyone[0][name]:
                    raise UserError(f"Ranks 0 and {rank} differ in {name}. Give every node the same options and files.")


def _separate_kernel_cache(local_rank: int) -> None:
    """Gives this rank its own Triton cache.

    Processes that fill one cache on a network file system crash each other (triton-lang/triton#11512).
    """
    shared = Path(os.environ.get("TRITON_HOME", "~")).expanduser() / ".triton" / "cache"
    os.environ.setdefault("TRITON_CACHE_DIR", str(shared / f"{socket.gethostname()}-{local_rank}"))


def _from_environment(rank: int, size: int, adopted: bool = False) -> DistContext:
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    return DistContext(rank, size, local_rank, local_size, adopted)


def _connect() -> tuple[DistContext, Watchdog]:
    world = _from_environment(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    store, _, _ = next(dist.rendezvous(os.environ.get(RENDEZVOUS, "env://"), world.rank, world.size))
    # torchrun's store outlives restarts, and a script may join more than once.
    attempt = f"headrace/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    prefix = f"{attempt}/{store.add(f'{attempt}/joins/{world.rank}', 1)}"
    place: dict[str, Any] = {"rank": world.rank, "world_size": world.size, "timeout": _TIMEOUT}
    own = dist.PrefixStore(prefix, store.clone())  # So that it keeps beating while the main thread waits for a key.
    launched = RENDEZVOUS in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    watchdog = Watchdog(
        own, world.rank, world.size, world.local_size, follow_parent=launched, heartbeat=world.heartbeat
    )
    try:
        dist.init_process_group("gloo", store=dist.PrefixStore(prefix, store), **place)
    except BaseException:
        watchdog.stop()
        raise
    return world, watchdog


@contextmanager
def init_distributed() -> Iterator[DistContext]:
    """Joins the ranks that a launcher started. If one fails inside, its error is printed and all processes exit.

    Where the caller has set up torch.distributed, that is used, and failures are the caller's to handle.
    """
    if dist.is_available() and dist.is_initialized():
        world = _from_environment(dist.get_rank(), dist.get_world_size(), adopted=True)
        yield world
        world.close()
        return
    if "WORLD_SIZE" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise UserError(
            "srun started several tasks, and each would do the whole job alone. "
            "Start one torchrun on each node, or unset SLURM_STEP_NUM_TASKS if the runs are meant to be separate."
        )
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield DistContext()
        return
    try:
        world, watchdog = _connect()
    except (KeyError, ValueError, RuntimeError) as error:
        raise UserError(
            f"WORLD_SIZE is set, but the ranks cannot meet ({type(error).__name__}: {one_line(error)}). "
            "Start them with torchrun or --nproc, and check MASTER_ADDR and GLOO_SOCKET_IFNAME."
        ) from error
    try:
        yield world
        with world.heartbeat.waiting():
            dist.barrier()
        world.close()
    except (Exception, SystemExit) as error:
        watchdog.fail(error)
    finally:
        watchdog.stop()
    dist.destroy_process_group()
