"""Whole tensors from the shards, on the host of every rank, one weight at a time. All ranks make the same calls."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.checkpoint.formats.tensor_files import TYPES
from headrace.checkpoint.names.layout import Layout, Segment
from headrace.checkpoint.read.load import dequantization_residual
from headrace.checkpoint.read.lora_merge import LoraMerge
from headrace.model.core.weight import Weight
from headrace.runtime.dist.context import DistContext
from headrace.runtime.storage import Storage


def gather_weight(storage: Storage, weight: Weight, world: DistContext) -> Tensor:
    """A copy of its most precise values."""
    shard = storage.shards[weight.name]
    share, own = shard.share, shard.read(shard.share.first, shard.share.count)
    values = torch.zeros(weight.size, dtype=own.dtype)
    if share.primary:
        values.narrow(0, min(share.first, weight.size), share.count).copy_(own)
    if weight.size:
        world.all_reduce_sum(values.view(torch.uint8))  # Bytes, of which one rank has each, so that every bit arrives.
    return values.view(weight.shape)


def _exported_parts(
    storage: Storage,
    layout: Layout,
    weight: Weight,
    parts: list[Segment],
    merge: LoraMerge,
    values: Tensor,
    dtype: torch.dtype | None,
) -> Iterator[tuple[str, Tensor]]:
    """The tensors of one weight, whose flat `values` are its most precise."""
    dithered = storage.shards[weight.name].dither is not None
    for part in parts:
        name, kind, shape, _ = part.entry
        elements = range(part.start, part.start + math.prod(shape))
        own = values[elements.start : elements.stop]
        target = TYPES[kind] if dtype is None or weight.dtype == "int64" else dtype
        if weight.dtype and target != torch.float32:  # A router's bias keeps its precision.
            target = TYPES[kind]
        if target != torch.float32 and not dithered:
            own = own.to(TYPES[kind])
        elif target != torch.float32 and storage.dtypes["value"] == torch.float32:
            residual = dequantization_residual(layout, [part], elements)
            own = own if residual is None else own - residual
        yield name, merge.apply(own, part.start, target).view(shape).to(target, copy=part.copy)


def named_tensors(
    storage: Storage,
    layout: Layout,
    weights: list[Weight],
    fingerprint: str | None,
    world: DistContext,
    dtype: torch.dtype | None,
) -> Iterator[tuple[str, Tensor]]:
    """The tensors of an export, with adapters merged in, in `dtype` or else in their own. `weights` are the model's."""
    parts: dict[str, list[Segment]] = defaultdict(list)
    for part in layout.segments.values():
        parts[part.weight.name].append(part)
    for weight in (weight for weight in weights if weight.name in parts):
        merge = LoraMerge(weight, lambda added: gather_weight(storage, added, world), fingerprint)
        values = gather_weight(storage, weight, world).flatten()
        yield from _exported_parts(storage, layout, weight, parts[weight.name], merge, values, dtype)
    for name, tensor in layout.untrained.items():
        data = torch.cat([torch.empty(0, dtype=torch.uint8), *(x.flatten().view(torch.uint8) for x in tensor.pieces())])
        values = data.view(TYPES[tensor.entry.dtype]).view(tensor.entry.shape)
        yield name, values.to(dtype) if dtype and values.is_floating_point() else values
