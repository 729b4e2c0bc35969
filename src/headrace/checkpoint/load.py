"""Fills this rank's shards, a bounded piece at a time: from a folder's tensors, or with random weights."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from headrace.checkpoint.files import FLOAT_TYPES, FP8, Stored
from headrace.checkpoint.fp8 import dequantized
from headrace.checkpoint.layout import Layout
from headrace.errors import UserError
from headrace.kernels.noise import make_key, normal
from headrace.model.build import Model
from headrace.runtime.storage import Storage

_PIECE = 1 << 22


def _read(name: str, stored: Mapping[str, Stored], elements: range) -> Iterable[Tensor]:
    if stored[name].entry.dtype == FP8:
        return dequantized(name, stored).elements(elements)
    dtype = FLOAT_TYPES[stored[name].entry.dtype]
    pieces = stored[name].pieces(range(elements.start * dtype.itemsize, elements.stop * dtype.itemsize))
    return (piece.view(dtype) for piece in pieces)


def load_weights(storage: Storage, layout: Layout, stored: Mapping[str, Stored], kind: str | None = None) -> None:
    """Reads only the bytes that belong to this rank. They become the weights, or that `kind` of their state."""
    loaded: dict[tuple[str, int], str] = {}
    for name, part in layout.parts.items():
        shard = storage.shards[part.weight.name]
        own = shard.share.overlap(part.start, math.prod(part.entry.shape))
        if not own:
            continue
        first_name = loaded.setdefault((part.weight.name, part.start), name)
        start = own.start
        for piece in _read(name, stored, range(own.start - part.start, own.stop - part.start)):
            values = piece.to(storage.device)
            if first_name == name:
                shard.write(start, values, kind)
            elif not torch.equal(held := shard.read(start, len(values), kind), values.to(held.dtype)):
                raise UserError(
                    f"config.json ties {name} to {first_name}, but their values differ. "
                    "Set `tie_word_embeddings` to false."
                )
            start += len(values)


def initialize_weights(storage: Storage, model: Model, seed: int) -> None:
    """The distributions of transformers. An element's value depends on the seed, its weight's name and its index."""
    for weight in model.weights:
        shard = storage.shards[weight.name]
        own = shard.share.overlap(0, weight.size)
        for start in own[::_PIECE]:
            count = min(_PIECE, own.stop - start)
            if weight.init == "normal":
                values = normal(make_key(seed, weight.name), start, count, storage.device) * model.spec.init_std
            else:
                values = torch.full((count,), float(weight.init == "ones"), device=storage.device)
            shard.write(start, values)
        if weight.zero_row is not None and (
            row := shard.share.overlap(weight.zero_row * weight.shape[1], weight.shape[1])
        ):
            shard.write(row.start, torch.zeros(len(row)))
