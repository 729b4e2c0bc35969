"""Symmetric memory, which the ranks of a group write into for each other: torch's on GPUs, or a shared file on CPUs."""

import math
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.errors import UserError, one_line
from headrace.kernels.moe.peers import Peers, as_messages, send_rows
from headrace.runtime.distributed.watchdog import stall_seconds

_REMEDY = "Keep each --ep group within one NVLink domain, or use --exchange collective."
_Shared = tuple[list[Tensor], Callable[[], Any]]  # each rank's buffer, and a barrier


def _symmetric(group: dist.ProcessGroup, size: int, device: torch.device) -> _Shared:
    from torch.distributed import _symmetric_memory as symmetric

    try:
        own = symmetric.empty(size, dtype=torch.uint8, device=device)
        handle: Any = symmetric.rendezvous(own, group)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise UserError(f"--exchange peer cannot map the other GPUs' memory ({one_line(error)}). {_REMEDY}") from error
    buffers = [
        own if peer == group.rank() else handle.get_buffer(peer, (size,), own.dtype) for peer in range(group.size())
    ]
    if handle.buffer_ptrs[group.rank()] != own.data_ptr():
        raise AssertionError("The buffer does not begin its allocation.")
    seconds = stall_seconds()  # A rank that has died is noticed much sooner, by the watchdog.
    timeout_ms = math.ceil(1000 * seconds) if seconds < math.inf else 0
    return buffers, partial(handle.barrier, channel=0, timeout_ms=timeout_ms)


def _shared_files(group: dist.ProcessGroup, size: int) -> _Shared:
    with tempfile.NamedTemporaryFile(prefix="headrace-symmetric-") as own:
        own.truncate(size)
        names: list[Any] = [None] * group.size()
        dist.all_gather_object(names, own.name, group=group)
        if not all(map(os.path.exists, names)):
            raise UserError(f"--exchange peer needs ranks that share their memory. {_REMEDY}")
        buffers = [torch.from_file(name, shared=True, size=size, dtype=torch.uint8) for name in names]
        dist.barrier(group)
    return buffers, partial(dist.barrier, group)


class SymmetricBuffer:
    """A buffer on each rank that the others can write. Collective: all ranks make and call it at the same points."""

    def __init__(self, group: dist.ProcessGroup, size: int, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        buffers, self._barrier = _symmetric(group, size, device) if on_gpu else _shared_files(group, size)
        addresses = torch.tensor([buffer.data_ptr() for buffer in buffers], device=device)
        self.peers = Peers(tuple(buffers), addresses, group.rank())
        self.own = buffers[group.rank()]
        self._stream = torch.cuda.Stream(device, -1) if on_gpu else None

    def swap(self, x: Tensor, picks: Tensor | None, counts: Tensor, message: int) -> Callable[[], Tensor]:
        """Starts `send_rows`, and returns a wait for all ranks' messages. They stay until the next swap."""
        operands = (x.contiguous(), picks, counts)
        stream = self._stream
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._barrier()  # Every rank has read the last messages.
            send_rows(*operands, message, self.peers)
            self._barrier()

        def wait() -> Tensor:  # It holds the operands, so that their memory is not used again before the join.
            if stream:
                torch.cuda.current_stream().wait_stream(stream)
            return as_messages(self.own, len(counts), message, operands[0])

        return wait
