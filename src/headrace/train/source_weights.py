"""The tensors that a run starts from, and which part of which weight each one is."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from headrace.checkpoint.formats.manifest import Manifest
from headrace.checkpoint.formats.quantized import Readable
from headrace.checkpoint.formats.tensor_files import Stored, list_tensors
from headrace.checkpoint.names.layout import Layout, match_layout, published_layout
from headrace.checkpoint.names.tower import Tower
from headrace.checkpoint.names.untying import with_both_tables
from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.fingerprint import sample_weights
from headrace.checkpoint.read.load import read_elements
from headrace.checkpoint.read.resume import fill_storage, load_adapter
from headrace.checkpoint.read.source import Source
from headrace.kernels.basic.rounding import dither_offset
from headrace.model.build import Model
from headrace.model.families.family import Names
from headrace.runtime.storage import Storage

_SAMPLE = 256  # elements


def _is_off_grid(tensor: Readable) -> bool:
    """Whether it is an fp32 or fp64 tensor whose values bf16 does not hold, by a sample."""
    if tensor.entry.dtype not in ("F32", "F64"):
        return False
    sample = read_elements(tensor, range(min(math.prod(tensor.shape), _SAMPLE)))
    return any(not torch.equal(piece, piece.bfloat16().to(piece.dtype)) for piece in sample)


@dataclass(frozen=True)
class SourceWeights:
    """Nothing is fetched or read before it is asked for."""

    source: Source
    model: Model
    names: Names
    dtype: torch.dtype  # of the tensors that a bare config gets
    moving_bias: bool
    adapter: StoredAdapter | None = None

    @cached_property
    def stored(self) -> dict[str, Stored] | None:
        """A bare config has none."""
        return None if self.source.bare else list_tensors(self.source.weight_folder())

    @cached_property
    def layout(self) -> Layout:
        if self.stored is not None:
            stored = with_both_tables(self.stored, self.names) if self.model.spec.tuning.unties else self.stored
            return match_layout(self.model, self.names, stored, self.moving_bias)
        layout = published_layout(self.model, self.names, self.dtype)
        if not self.source.wraps:
            return layout
        return replace(layout, untrained=Tower(self.source.config, self.dtype).random())

    @cached_property
    def fingerprint(self) -> str | None:
        return None if self.stored is None else sample_weights(self.stored)

    def dither_offsets(self, training: bool) -> dict[str, int]:
        """The weights whose 16-bit copies are dithered: those that training moves from a start on a 16-bit grid.

        From a start between the grid's values, rounding to nearest has no bias, and half the variance.
        """
        firsts = {part.weight: name for name, part in self.layout.parts.items() if part.start == 0}
        stored = self.layout.stored
        off_grid = {weight for weight, name in firsts.items() if name in stored and _is_off_grid(stored[name])}
        names = [x.name for x in firsts if training and not x.frozen and x not in off_grid]
        names += [x.own_token_rows.weight.name for x in firsts if x.own_token_rows and x not in off_grid]
        return {name: dither_offset(self.fingerprint, name) for name in names}

    def fill(self, storage: Storage, seed: int, checkpoint: Manifest | None) -> None:
        fill_storage(storage, self.model, self.names, self.layout, self.stored, seed, checkpoint)
        if self.adapter and not checkpoint:
            load_adapter(storage, self.model, self.adapter)
        storage.quantize()
