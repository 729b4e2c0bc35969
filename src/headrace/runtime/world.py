"""This process among the ranks of a job, and its communicators."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from headrace.errors import UserError
from headrace.runtime.watchdog import Watchdog
from headrace.schedule.mesh import Mesh
from headrace.schedule.plan import Communicator

RENDEZVOUS = "HEADRACE_RENDEZVOUS"  # Set by `--nproc`. Without it, ranks meet as torchrun says.


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    shares_gpus: bool = False
    _groups: dict[object, dist.ProcessGroup] = field(default_factory=dict)

    def select_gpu(self) -> torch.device:
        if self.size == 1:
            return torch.device("cuda", torch.cuda.current_device())
        device = torch.device("cuda", self.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        # Branches of a graph have no order. This makes NCCL keep that of issue, on which freedom from deadlock rests.
        os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"
        self.shares_gpus = len(set(self.collect(str(torch.cuda.get_device_properties(device).uuid)))) < self.size
        if self.shares_gpus:
            # NCCL refuses two ranks on one GPU of one host, so each poses as a host, and they talk over sockets.
            os.environ.setdefault("NCCL_HOSTID", f"headrace-{self.rank}")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
            if self.local_size == self.size:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return device

    def group(self, mesh: Mesh, communicator: Communicator, device: torch.device) -> dist.ProcessGroup:
        """Every rank must ask for its communicators in the same order."""
        members = tuple(sorted({mesh.members(communicator.group, rank) for rank in range(self.size)}, key=min))
        key = (members, communicator.stream, device.type)
        if key not in self._groups:
            backend = "nccl" if device.type == "cuda" else "gloo"
            self._groups[key] = dist.new_subgroups_by_enumeration([list(ranks) for ranks in members], backend=backend)[
                0
            ]
        return self._groups[key]

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group())
        return values

    def host_group(self) -> dist.ProcessGroup:
        return self.group(Mesh(self.size), Communicator("all", "host"), torch.device("cpu"))

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Ranks that differ in these would hang, or silently train on different things."""
        everyone = self.collect(facts)
        for rank, theirs in enumerate(everyone):
            if name := next((name for name in facts if theirs.get(name) != everyone[0][name]), None):
                raise UserError(f"Ranks 0 and {rank} differ in {name}. Give every node the same options and files.")


def _from_environment(rank: int, size: int) -> World:
    return World(rank, size, int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size)))


@contextmanager
def join_world() -> Iterator[World]:
    """Joins the ranks that a launcher started. If one fails inside, its error is printed and all processes exit.

    Where the caller has set up torch.distributed, that is used, and failures are the caller's to handle.
    """
    if dist.is_available() and dist.is_initialized():
        yield _from_environment(dist.get_rank(), dist.get_world_size())
        return
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World()
        return
    world = _from_environment(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    store, _, _ = next(dist.rendezvous(os.environ.get(RENDEZVOUS, "env://"), world.rank, world.size))
    # torchrun's store outlives restarts, and a script may join more than once.
    attempt = f"headrace/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    prefix = f"{attempt}/{store.add(f'{attempt}/joins/{world.rank}', 1)}"
    dist.init_process_group("gloo", store=dist.PrefixStore(prefix, store), rank=world.rank, world_size=world.size)
    # Its own connection, so that it keeps beating while the main thread waits for a key.
    watchdog = Watchdog(
        dist.PrefixStore(prefix, store.clone()), world.rank, world.size, world.local_size, RENDEZVOUS in os.environ
    )
    try:
        yield world
        dist.barrier()
    except Exception as error:
        watchdog.fail(error)
    finally:
        watchdog.stop()
    dist.destroy_process_group()
