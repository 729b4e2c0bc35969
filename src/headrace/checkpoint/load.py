"""Fills this rank's shards, a bounded piece at a time: from a folder's tensors, or with random weights."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from headrace.checkpoint.files import FP8, TYPES, Stored
from headrace.checkpoint.fp8 import dequantized
from headrace.checkpoint.layout import Layout, Part, span
from headrace.checkpoint.writer import THREADS
from headrace.errors import UserError
from headrace.kernels.noise import make_key, normal, uniform
from headrace.model.stage import Weight
from headrace.runtime.storage import Shard, Storage

_PIECE = 1 << 22


def read_elements(name: str, stored: Mapping[str, Stored], elements: range) -> Iterable[Tensor]:
    if stored[name].entry.dtype == FP8:
        return dequantized(name, stored).elements(elements)
    dtype = TYPES[stored[name].entry.dtype]
    pieces = stored[name].pieces(range(elements.start * dtype.itemsize, elements.stop * dtype.itemsize))
    return (piece.view(dtype) for piece in pieces)


def _load_shard(shard: Shard, parts: Iterable[Part], stored: Mapping[str, Stored], kind: str | None) -> None:
    loaded: dict[int, str] = {}
    for part in parts:
        name = part.entry.name
        own = span(kind, shard.share.overlap(part.start, math.prod(part.entry.shape)), part.weight)
        if not own:
            continue
        first_name = loaded.setdefault(part.start, name)
        start, origin = own.start, len(span(kind, range(part.start), part.weight))
        for piece in read_elements(name, stored, range(own.start - origin, own.stop - origin)):
            held = shard.read(start, len(piece), kind)
            values = piece.to(held.device)
            if first_name == name:
                shard.write(start, values, kind)
            elif not torch.equal(held, values.to(held.dtype)):
                raise UserError(
                    f"config.json ties {name} to {first_name}, but their values differ. "
                    "Set `tie_word_embeddings` to false."
                )
            start += len(values)


def load_weights(storage: Storage, layout: Layout, stored: Mapping[str, Stored], kind: str | None = None) -> None:
    """Reads only the bytes that belong to this rank. They become the weights, or that `kind` of their state."""
    parts = defaultdict(list)
    for part in layout.parts.values():
        parts[part.weight.name].append(part)
    if storage.device.type == "cuda":
        torch.cuda.synchronize(
            storage.device
        )  # The threads write on the default stream, which may not be the caller's.
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda name: _load_shard(storage.shards[name], parts[name], stored, kind), parts))
    if storage.device.type == "cuda":
        torch.cuda.synchronize(storage.device)


def initialize_weights(storage: Storage, weights: Iterable[Weight], std: float, seed: int) -> None:
    """As in transformers and PEFT. An element's value depends on the seed, its weight's name and its index."""
    for weight in weights:
        shard = storage.shards[weight.name]
        own = shard.share.overlap(0, weight.size)
        for start in own[::_PIECE]:
            count = min(_PIECE, own.stop - start)
            if weight.init == "normal":
                values = normal(make_key(seed, weight.name), start, count, storage.device) * std
            elif weight.init == "uniform":
                values = uniform(make_key(seed, weight.name), start, count, storage.device)
                values = (2 * values - 1) * weight.shape[-1] ** -0.5
            else:
                values = torch.full((count,), float(weight.init == "ones"), device=storage.device)
            shard.write(start, values)
        if weight.zero_row is not None and (
            row := shard.share.overlap(weight.zero_row * weight.shape[1], weight.shape[1])
        ):
            shard.write(row.start, torch.zeros(len(row)))
