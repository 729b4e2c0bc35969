"""Builds the token dispatcher for a mesh's kind of exchange, and checks beforehand that the run can have it."""

from functools import partial

import torch
import torch.distributed as dist

from headrace.config import Options
from headrace.errors import UserError, one_line
from headrace.model.parts.experts import Experts
from headrace.model.spec import Spec
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.distributed.deepep import DeepEpBuffer, ElasticBuffer, NodeBuffer, check_library
from headrace.runtime.moe.deepep_dispatcher import DeepEpDispatcher
from headrace.runtime.moe.message_dispatchers import AllToAllDispatcher, PeerDispatcher
from headrace.runtime.moe.token_dispatcher import TokenDispatcher
from headrace.schedule.exchange import OR_COLLECTIVE, DeepEpExchange, PeerExchange, TokenShape
from headrace.schedule.mesh import Mesh
from headrace.schedule.plan import COMPUTE, Communicator

_TRIAL_TOKENS = 128


def _token_shape(spec: Spec) -> TokenShape:
    """The shape of the tokens that the model's experts take. It must have some."""
    experts = next(part for block in spec.trained_blocks for part in block if isinstance(part, Experts))
    return TokenShape(experts.size or spec.hidden_size, spec.experts, spec.top_k)


def check_exchange(options: Options, spec: Spec, mesh: Mesh) -> None:
    """Refuses a model or options that the mesh's kind of exchange cannot serve."""
    if mesh.ep > 1 and spec.experts:
        mesh.exchange.check_tokens(mesh.ep, _token_shape(spec), options.dtype, options.deterministic)


def _ep_group(world: DistContext, mesh: Mesh, device: torch.device) -> dist.ProcessGroup:
    return world.group(mesh, Communicator("ep", COMPUTE), device)


def _spans_nodes(mesh: Mesh) -> bool:
    return isinstance(mesh.exchange, DeepEpExchange) and mesh.exchange.spans_nodes(mesh.ep)


def _open_deepep(world: DistContext, mesh: Mesh, shape: TokenShape, device: torch.device, tokens: int) -> DeepEpBuffer:
    if _spans_nodes(mesh):
        return ElasticBuffer(_ep_group(world, mesh, device), shape, device, tokens)
    return NodeBuffer(_ep_group(world, mesh, torch.device("cpu")), shape, device)


def build_dispatcher(
    world: DistContext, mesh: Mesh, spec: Spec, dtype: torch.dtype, device: torch.device, tokens: int, message: int
) -> TokenDispatcher:
    """The dispatcher for micro-batches of `tokens`, with room for `message` of them to each rank. Collective."""
    if isinstance(mesh.exchange, DeepEpExchange):
        shape = _token_shape(spec)
        key = (mesh.ep, shape, tokens if _spans_nodes(mesh) else None)
        return DeepEpDispatcher(world.deepep_buffer(key, partial(_open_deepep, world, mesh, shape, device, tokens)))
    group = _ep_group(world, mesh, device)
    local = mesh.local_experts(spec.experts)
    if isinstance(mesh.exchange, PeerExchange):
        size = mesh.exchange.buffer_bytes(mesh.ep, message, spec.hidden_size * dtype.itemsize, spec.top_k)
        return PeerDispatcher(group, local, message, world.symmetric_buffer(group, size, device))
    return AllToAllDispatcher(group, local, message)


def check_deepep(world: DistContext, mesh: Mesh, spec: Spec, device: torch.device) -> None:
    """Refuses a run whose ranks lack DeepEP, or cannot send tokens with it. Collective."""
    lack = None
    try:
        check_library(device, _spans_nodes(mesh))
    except UserError as error:
        lack = str(error)
    for reason in filter(None, world.all_gather_object(lack)):
        raise UserError(reason)
    if mesh.ep > 1 and spec.experts:
        try:
            with world.heartbeat.waiting():
                _try_deepep(world, mesh, _token_shape(spec), device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise UserError(
                f"--exchange deepep cannot send tokens between these GPUs ({one_line(error)}). It needs NVLink within "
                f"a node, and RDMA between nodes. Check DeepEP with its own tests, or {OR_COLLECTIVE}"
            ) from error


def _try_deepep(world: DistContext, mesh: Mesh, shape: TokenShape, device: torch.device) -> None:
    buffer = _open_deepep(world, mesh, shape, device, _TRIAL_TOKENS)
    x = torch.zeros(_TRIAL_TOKENS, shape.width, dtype=torch.bfloat16, device=device)
    experts = torch.arange(_TRIAL_TOKENS * shape.top_k, device=device).view(-1, shape.top_k) % shape.experts
    rows, _, _, handle = buffer.dispatch(x, experts, torch.ones_like(experts, dtype=torch.float32))
    buffer.combine(rows, handle, None)
    buffer.destroy()  # It waits for the device, so a kernel's failure shows here.
