"""Whole weights on one rank, in their stored form: the shard where that is the weight, and else a copy.

A copy comes from the host, from the other ranks, or both. Nothing is dequantised.
"""

import math
from collections.abc import Callable, Mapping

import torch.distributed as dist
from torch import Tensor

from headrace.runtime.distributed.nccl import all_gather_together
from headrace.runtime.storage import Storage, used_kinds
from headrace.schedule.mesh import Group, Mesh, groups_of
from headrace.schedule.model_graph import ModelGraph, WeightNode
from headrace.schedule.placement import Placement


def _bytes(weight: WeightNode, kind: str, elements: int, value_size: int) -> int:
    return weight.quant.count(kind, elements) if weight.quant else elements * value_size


def _expert_groups(weight: WeightNode, mesh: Mesh) -> int:
    return mesh.ep if weight.is_expert else 1


def copy_bytes(
    model_graph: ModelGraph, mesh: Mesh, placement: Placement, value_size: int
) -> dict[tuple[str, str], int]:
    """The size of each copy, by weight and kind of tensor. It ends with the padding that the gathers write."""
    sizes: dict[tuple[str, str], int] = {}
    for name, weight in model_graph.weights.items():
        share = mesh.share(weight, 0)
        groups = _expert_groups(weight, mesh)
        copied = placement.holds_on_host(weight) and not placement.reads_on_host(weight, mesh)
        if share.size and (copied or share.shards * groups > 1):
            elements = (groups - 1) * math.prod(share.shape) + share.shards * share.size
            sizes |= {(name, kind): _bytes(weight, kind, elements, value_size) for kind in used_kinds(weight)}
    return sizes


class WholeWeights:
    """Every weight of a storage, whole and where its uses read it. `copies` have the bytes that `copy_bytes` gives."""

    def __init__(self, storage: Storage, rank: int, copies: Mapping[tuple[str, str], Tensor]) -> None:
        self.storage = storage
        self.rank = rank
        self.copies = copies

    def stored(self, name: str) -> dict[str, Tensor]:
        """A weight's flat tensors by kind: its value, or its codes and scales. They may end in padding."""
        weight = self.storage.model_graph.weights[name]
        shard = self.storage.shards[name]
        if self.storage.placement.reads_on_host(weight, self.storage.mesh):
            return shard.tensors
        tensors = {}
        for kind in used_kinds(weight):
            own = shard.tensors[kind]
            copy = self.copies.get((name, kind))
            # Only an empty weight can be on the host and have no copy.
            tensors[kind] = own.to(self.storage.device) if copy is None else copy.view(own.dtype)
        return tensors

    def fill(self, name: str, kind: str, group_of: Callable[[Group], dist.ProcessGroup]) -> None:
        """Brings one copy up to date. Collective where the weight is sharded."""
        mesh = self.storage.mesh
        weight = self.storage.model_graph.weights[name]
        shard = self.storage.shards[name]
        share = shard.share
        source = shard.tensors[kind]
        whole = self.copies[name, kind]
        groups = _expert_groups(weight, mesh)
        stride = _bytes(weight, kind, math.prod(share.shape), source.itemsize)  # of one `ep` rank's experts
        start = mesh.index("ep", self.rank) % groups * stride

        sharded = groups_of(weight)[0]
        assert sharded is not None
        shards = whole.narrow(0, start, share.shards * source.nbytes)
        own = shards.tensor_split(share.shards)[mesh.index(sharded, self.rank)]
        own.view(source.dtype).copy_(source, non_blocking=True)
        if share.shards > 1:
            all_gather_together([(shards, own)], group_of(sharded))
        if groups > 1:  # It overwrites the shards' padding, which lies in the next rank's place.
            all_gather_together([(whole[: groups * stride], whole.narrow(0, start, stride))], group_of("ep"))
