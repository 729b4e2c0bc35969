"""NCCL's set-up: its settings, torch's backend for it, and the warm-up that makes it take its memory."""

import importlib.metadata
import os
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist

from headrace.errors import UserError
from headrace.schedule.plan import Collective

_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
# From torch 2.15 on, "nccl" names a new implementation. 2.15 keeps the old one under this name, and 2.16 drops it.
_TESTED = "nccl-legacy"
# Bytes. NCCL connects an algorithm when a message first needs it, and chooses the algorithm by the message's size.
_MESSAGES = (1 << 10, 1 << 20, 64 << 20)

# torch 2.13 renamed both, and warns of the old names.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_gather_together(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], group: dist.ProcessGroup) -> None:
    """One coalesced all-gather for pairs of a whole and this rank's part. It takes only one type, so bytes travel."""
    with dist._coalescing_manager(group):
        for whole, own in pairs:
            all_gather(whole.view(torch.uint8), own.view(torch.uint8), group=group)


def configure(adopted: bool) -> None:
    """Sets NCCL's environment variables.

    `adopted` says that the caller has set up torch.distributed, so that NCCL may have read them already.
    """
    # Branches of a graph have no order. This makes NCCL keep that of issue, on which freedom from deadlock rests.
    if adopted and os.environ.get(_ORDER) != "1":
        raise UserError(f"The script has set up torch.distributed itself. Set {_ORDER}=1 before it does.")
    os.environ[_ORDER] = "1"
    # Collectives on buffers that were registered at capture can hang without a word (NVIDIA/nccl#2389).
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    # torch's newer backend registers a CUDA graph's memory pool itself, which only this setting stops.
    os.environ.setdefault("NCCL_LOCAL_REGISTER", "0")
    if not adopted:  # Some releases of torch make a group that is given its device non-blocking, which has hung too.
        os.environ.setdefault("TORCH_NCCL_USE_COMM_NONBLOCKING", "0")


def pose_as_host(rank: int, one_node: bool) -> None:
    """Lets ranks share a GPU.

    NCCL refuses two on one GPU of one host, so each poses as a host, and they use sockets.
    """
    os.environ.setdefault("NCCL_HOSTID", f"headrace-{rank}")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")
    os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    if one_node:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def backend() -> str:
    """The name of torch's backend for new NCCL groups."""
    # torch splits new groups off a default group that is bound to a device, so they must be of its implementation.
    if getattr(dist.group.WORLD, "bound_device_id", None):
        return _TESTED if _TESTED in dist.get_backend_config() else "nccl"
    offered = importlib.metadata.entry_points(group="torch.distributed.backends").names
    return _TESTED if _TESTED in offered else "nccl"


def warm_up(group: dist.ProcessGroup, collectives: Collection[Collective], device: torch.device) -> None:
    """Runs each of the collectives at a few sizes."""
    for size in _MESSAGES:
        part = torch.zeros(max(size // 2 // group.size(), 1), dtype=torch.bfloat16, device=device)
        whole = part.repeat(group.size())
        if "all_gather" in collectives:
            all_gather(whole, part, group=group)
        if "reduce_scatter" in collectives:
            reduce_scatter(part, whole, group=group)
        if "all_reduce" in collectives:
            dist.all_reduce(whole, group=group)
        if "all_to_all" in collectives:
            dist.all_to_all_single(torch.empty_like(whole), whole, group=group)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
