"""Builds the token dispatcher for a mesh's kind of exchange."""

import torch
import torch.distributed as dist

from headrace.model.spec import Spec
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.moe.message_dispatchers import AllToAllDispatcher, PeerDispatcher
from headrace.runtime.moe.token_dispatcher import TokenDispatcher
from headrace.schedule.exchange import PeerExchange
from headrace.schedule.mesh import Mesh
from headrace.schedule.plan import COMPUTE, Communicator


def _ep_group(world: DistContext, mesh: Mesh, device: torch.device) -> dist.ProcessGroup:
    return world.group(mesh, Communicator("ep", COMPUTE), device)


def build_dispatcher(
    world: DistContext, mesh: Mesh, spec: Spec, dtype: torch.dtype, device: torch.device, tokens: int, message: int
) -> TokenDispatcher:
    """The dispatcher for micro-batches of `tokens`, with room for `message` of them to each rank. Collective."""
    group = _ep_group(world, mesh, device)
    local = mesh.local_experts(spec.experts)
    if isinstance(mesh.exchange, PeerExchange):
        size = mesh.exchange.buffer_bytes(mesh.ep, message, spec.hidden_size * dtype.itemsize, spec.top_k)
        return PeerDispatcher(group, local, message, world.symmetric_buffer(group, size, device))
    return AllToAllDispatcher(group, local, message)
