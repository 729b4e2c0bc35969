"""Gathers full tensors from the shards on every rank's host, one weight at a time. All ranks make the same calls."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.checkpoint.formats.tensor_files import TYPES
from headrace.checkpoint.names.layout import Layout, Segment
from headrace.checkpoint.read.load import dequantization_residual
from headrace.checkpoint.read.lora_merge import LoraMerge
from headrace.model.core.weight import Weight
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.storage import Storage


def gather_weight(storage: Storage, weight: Weight, world: DistContext) -> Tensor:
    """A full copy of a weight's most precise values."""
    shard = storage.shards[weight.name]
    share = shard.share
    own = shard.read(share.first, share.count)
    values = torch.zeros(weight.size, dtype=own.dtype)
    if share.primary:
        values.narrow(0, min(share.first, weight.size), share.count).copy_(own)
    if weight.size:
        world.all_reduce_sum(values.view(torch.uint8))  # Exact, since only one rank contributes each byte.
    return values.view(weight.shape)


def _export_dtype(segment: Segment, requested: torch.dtype | None) -> torch.dtype:
    """The dtype of a tensor in an export. A hash table keeps its own, and a router's bias can only gain precision."""
    fixed = segment.weight.dtype
    if requested is None or fixed == "int64" or (fixed and requested != torch.float32):
        return TYPES[segment.entry.dtype]
    return requested


def _rounding_input(storage: Storage, layout: Layout, segment: Segment, values: Tensor) -> Tensor:
    """The values from which an export rounds a tensor, given its most precise ones."""
    if storage.shards[segment.weight.name].dither is None:
        return values.to(TYPES[segment.entry.dtype])
    if storage.dtypes["value"] != torch.float32:
        return values
    residual = dequantization_residual(layout, [segment], segment.elements)
    return values if residual is None else values - residual


def named_tensors(
    storage: Storage,
    layout: Layout,
    weights: list[Weight],
    fingerprint: str | None,
    world: DistContext,
    dtype: torch.dtype | None,
) -> Iterator[tuple[str, Tensor]]:
    """The tensors of an export, with adapters merged in, in `dtype` or else in their own. `weights` are the model's."""
    segments: dict[str, list[Segment]] = defaultdict(list)
    for segment in layout.segments.values():
        segments[segment.weight.name].append(segment)
    for weight in (weight for weight in weights if weight.name in segments):
        merge = LoraMerge(weight, lambda added: gather_weight(storage, added, world), fingerprint)
        full = gather_weight(storage, weight, world).flatten()
        for segment in segments[weight.name]:
            target = _export_dtype(segment, dtype)
            values = full[segment.start : segment.elements.stop]
            if target != torch.float32:
                values = _rounding_input(storage, layout, segment, values)
            values = merge.apply(values, segment.start, target).view(segment.entry.shape)
            yield segment.entry.name, values.to(target, copy=segment.copy)
    for name, tensor in layout.untrained.items():
        data = torch.cat([torch.empty(0, dtype=torch.uint8), *(x.flatten().view(torch.uint8) for x in tensor.pieces())])
        values = data.view(TYPES[tensor.entry.dtype]).view(tensor.entry.shape)
        yield name, values.to(dtype) if dtype and values.is_floating_point() else values
