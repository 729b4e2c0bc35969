"""Fills the storage, a bounded piece at a time: from a folder's tensors, or with random weights."""

from collections.abc import Mapping

import torch

from headrace.checkpoint.files import FLOAT_TYPES, Stored
from headrace.checkpoint.layout import Layout
from headrace.errors import UserError
from headrace.kernels.noise import make_key, normal
from headrace.model.build import Model
from headrace.runtime.storage import Storage

_PIECE = 1 << 22


def load_weights(storage: Storage, layout: Layout, stored: Mapping[str, Stored]) -> None:
    loaded: dict[tuple[str, int], str] = {}
    for name, part in layout.parts.items():
        dtype = FLOAT_TYPES[part.entry.dtype]
        first_name = loaded.setdefault((part.weight.name, part.start), name)
        start = part.start
        for piece in stored[name].pieces():
            values = piece.view(dtype).to(storage.device)
            if first_name == name:
                storage.write(part.weight, start, values)
            elif not torch.equal(held := storage.read(part.weight, start, len(values)), values.to(held.dtype)):
                raise UserError(
                    f"config.json ties {name} to {first_name}, but their values differ. "
                    "Set `tie_word_embeddings` to false."
                )
            start += len(values)


def initialize_weights(storage: Storage, model: Model, seed: int) -> None:
    """The distributions of transformers. An element's value depends on the seed, its weight's name and its index."""
    for weight in model.weights:
        for start in range(0, weight.size, _PIECE):
            count = min(_PIECE, weight.size - start)
            if weight.init == "normal":
                values = normal(make_key(seed, weight.name), start, count, storage.device) * model.spec.init_std
            else:
                values = torch.full((count,), float(weight.init == "ones"), device=storage.device)
            storage.write(weight, start, values)
        if weight.zero_row is not None:
            storage.write(weight, weight.zero_row * weight.shape[1], torch.zeros(weight.shape[1]))
