"""The model that a run starts from: its files, family, spec and adapter, and its stored weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from headrace.base.images import ImageLoad
from headrace.checkpoint.formats.manifest import Manifest
from headrace.checkpoint.formats.quantized import Readable
from headrace.checkpoint.formats.tensor_files import StoredTensor, list_tensors
from headrace.checkpoint.names.layout import Layout, match_layout, published_layout, with_both_tables
from headrace.checkpoint.names.tower import Tower
from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.adapter_folder import AdapterFolder
from headrace.checkpoint.read.fingerprint import weights_fingerprint
from headrace.checkpoint.read.load import read_elements
from headrace.checkpoint.read.resume import fill_storage, load_adapter
from headrace.checkpoint.read.source import Source
from headrace.config import Options, flag
from headrace.data import Rows
from headrace.data.images.reader import ImageReader
from headrace.errors import UserError
from headrace.kernels.basic.rounding import dither_offset
from headrace.model.build import Model
from headrace.model.core.lora import Lora
from headrace.model.families.family import Family, Names
from headrace.model.families.registry import describe
from headrace.model.from_options import configure, lora_of
from headrace.model.spec import Spec
from headrace.runtime.storage import Storage

_SAMPLE_ELEMENTS = 256
_ASSUMED_IMAGE_SHARE = 0.5


@dataclass(frozen=True)
class ModelSource:
    """The model that --model and --adapter name. Opening it reads no weights."""

    source: Source
    family: Family
    spec: Spec  # as the run trains it
    adapter: StoredAdapter | None
    lora: Lora | None

    @property
    def lora_options(self) -> dict[str, Any]:
        """The values of the LoRA options, with their defaults or the stored adapter's filled in."""
        if self.lora is None:
            return {"lora_rank": None, "lora_alpha": None, "lora_targets": ()}
        return {"lora_rank": self.lora.rank, "lora_alpha": self.lora.alpha, "lora_targets": self.lora.targets}

    def image_load(self, largest: int | None, share: float = _ASSUMED_IMAGE_SHARE) -> ImageLoad | None:
        """The load of images of up to `largest` features, or None if there are none."""
        if not largest or self.spec.vision is None:
            return None
        return ImageLoad(parameters=Tower(self.source.config).parameters, largest=largest, share=share)

    def image_load_of(self, data: Sequence[Rows]) -> ImageLoad | None:
        """The load of the images in any of the data. The first part is what the steps read."""
        return self.image_load(max(rows.largest_image for rows in data), data[0].image_share)


def open_model(options: Options, source: Source) -> ModelSource:
    """Reads the config of `source` and the stored adapter, and refuses the options that they cannot honour."""
    family, spec = describe(source.config)
    adapter = None
    if options.adapter:
        adapter = StoredAdapter(AdapterFolder(options.adapter), family.names, spec)
        options = _with_lora_of(adapter, options)
        source = adapter.folder.over(source)
        spec = adapter.spec
    spec = configure(spec, options)
    return ModelSource(source, family, spec, adapter, lora_of(options, spec))


def image_reader(source: Source, spec: Spec, options: Options) -> ImageReader | None:
    """The reader of the data's images, or None for a model that takes none."""
    return source.image_reader(spec.vision, options.max_image_tokens) if spec.vision else None


def _with_lora_of(adapter: StoredAdapter, options: Options) -> Options:
    """The options with the adapter's rank, alpha and targets. Other values that were given are refused."""
    lora = adapter.lora
    agrees = {
        "lora_rank": options.lora_rank == lora.rank,
        "lora_alpha": options.lora_alpha == lora.alpha,
        "lora_targets": adapter.possible_targets.intersection(options.lora_targets) == set(lora.targets),
    }
    own = {"lora_rank": lora.rank, "lora_alpha": f"{lora.alpha:g}", "lora_targets": " ".join(lora.targets)}
    for name, value in own.items():
        if getattr(options, name) and not agrees[name]:
            raise UserError(f"The adapter {options.adapter} has {flag(name)} {value}, and keeps it. Leave that out.")
    return replace(options, lora_rank=lora.rank, lora_alpha=lora.alpha, lora_targets=lora.targets)


def _is_off_grid(tensor: Readable) -> bool:
    """True for an fp32 or fp64 tensor whose values bf16 does not hold, judged by a sample."""
    if tensor.entry.dtype not in ("F32", "F64"):
        return False
    sample = read_elements(tensor, range(min(math.prod(tensor.shape), _SAMPLE_ELEMENTS)))
    return any(not torch.equal(piece, piece.bfloat16().to(piece.dtype)) for piece in sample)


@dataclass(frozen=True)
class SourceWeights:
    """The stored tensors, and the part of a weight that each one is. Nothing is fetched or read until needed."""

    source: Source
    model: Model
    names: Names
    dtype: torch.dtype  # of the tensors that a bare config gets
    moving_bias: bool  # True if --router-bias-rate updates the expert biases.
    adapter: StoredAdapter | None = None

    @cached_property
    def stored(self) -> dict[str, StoredTensor] | None:
        """The tensors of the source by name, or None for a bare config."""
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
        return None if self.stored is None else weights_fingerprint(self.stored)

    def dither_offsets(self, training: bool) -> dict[str, int]:
        """The weights whose 16-bit copies are dithered: those that training moves from a start on a 16-bit grid.

        From a start between the grid's values, rounding to nearest has no bias, and half the variance.
        """
        firsts = {part.weight: name for name, part in self.layout.segments.items() if part.start == 0}
        stored = self.layout.stored
        off_grid = {weight for weight, name in firsts.items() if name in stored and _is_off_grid(stored[name])}
        names = [x.name for x in firsts if training and not x.frozen and x not in off_grid]
        names += [x.own_token_rows.weight.name for x in firsts if x.own_token_rows and x not in off_grid]
        return {name: dither_offset(self.fingerprint, name) for name in names}

    def fill(self, storage: Storage, seed: int, checkpoint: Manifest | None) -> None:
        """Loads this rank's shards from the source and its adapter, or from a checkpoint."""
        fill_storage(storage, self.model, self.names, self.layout, self.stored, seed, checkpoint)
        if self.adapter and not checkpoint:
            load_adapter(storage, self.model, self.adapter)
        storage.finish_loading()

    def check_tower(self) -> None:
        Tower(self.source.config).check(self.layout.untrained)

    def read_tower(self, device: torch.device) -> Any:
        """transformers' model without its head, in which the tower has the values that an export will hold."""
        return Tower(self.source.config, self.dtype, attention="sdpa").load(self.layout.untrained, device)
