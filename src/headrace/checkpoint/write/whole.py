"""Whole tensors from the shards, on the host of every rank, one weight at a time. All ranks make the same calls."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from headrace.checkpoint.convert.change import Change
from headrace.checkpoint.formats.tensor_files import TYPES
from headrace.checkpoint.names.layout import Layout, Segment
from headrace.model.weight import Weight
from headrace.runtime.storage import Storage
from headrace.runtime.world import World


def whole_weight(storage: Storage, weight: Weight, world: World) -> Tensor:
    """A copy of its most precise values."""
    shard = storage.shards[weight.name]
    share, own = shard.share, shard.read(shard.share.first, shard.share.count)
    values = torch.zeros(weight.size, dtype=own.dtype)
    if share.primary:
        values.narrow(0, min(share.first, weight.size), share.count).copy_(own)
    if weight.size:
        world.total(values.view(torch.uint8))  # Bytes, of which one rank has each, so that every bit arrives.
    return values.view(weight.shape)


def named_tensors(
    storage: Storage, layout: Layout, weights: list[Weight], world: World
) -> Iterator[tuple[str, Tensor]]:
    """Those of an export, with adapters merged in. `weights` are the model's."""
    parts: dict[str, list[Segment]] = defaultdict(list)
    for part in layout.parts.values():
        parts[part.weight.name].append(part)
    for weight in (weight for weight in weights if weight.name in parts):
        dtype = reduce(torch.promote_types, (TYPES[part.entry.dtype] for part in parts[weight.name]))
        change = Change(weight, lambda added: whole_weight(storage, added, world))
        values = change.apply(whole_weight(storage, weight, world).flatten(), 0, dtype)
        for part in parts[weight.name]:
            name, kind, shape, _ = part.entry
            yield name, values.narrow(0, part.start, math.prod(shape)).view(shape).to(TYPES[kind], copy=part.copy)
    for name, tensor in layout.untrained.items():
        data = torch.cat([torch.empty(0, dtype=torch.uint8), *(x.flatten().view(torch.uint8) for x in tensor.pieces())])
        yield name, data.view(TYPES[tensor.entry.dtype]).view(tensor.entry.shape)
