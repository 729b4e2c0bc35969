"""The map from tensors on disk to weights. Every one is a contiguous range, so none needs converting."""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from headrace.checkpoint.formats.quantized import Readable, fold_scales, plain_dtype
from headrace.checkpoint.formats.tensor_files import FLOAT_TYPES, TYPES, Entry, StoredTensor, float_entry
from headrace.checkpoint.names.experts import foreign_layouts
from headrace.checkpoint.names.locate import check_table, locate, misplaced, refuse_quantized, refuse_unexpected
from headrace.checkpoint.names.naming import has_mtp_tensors, mtp_copies, published_naming
from headrace.checkpoint.names.stacking import stack_experts
from headrace.checkpoint.names.tower import RandomTensor
from headrace.model.build import Model
from headrace.model.core.weight import Weight
from headrace.model.families.family import Names
from headrace.runtime.storage import keeps_state, state_numel


def state_range(kind: str | None, elements: range, weight: Weight) -> range:
    """The entries of that kind of state that belong to these elements of a weight."""
    return range(*(state_numel(kind or "value", end, weight.shape) for end in (elements.start, elements.stop)))


@dataclass(frozen=True)
class Segment:
    entry: Entry
    weight: Weight
    start: int  # its first element in the weight
    copy: bool = False  # It is written, but never read: other tensors hold the same elements.

    @property
    def elements(self) -> range:
        return range(self.start, self.start + math.prod(self.entry.shape))

    def state_entry(self, kind: str, dtype: torch.dtype) -> Entry:
        name, _, shape, _ = self.entry
        if kind == "scales":  # Those of its first row. A bias of q, k or v is only a part of one.
            shape = (*shape[:-1], len(state_range(kind, range(self.start, self.start + shape[-1]), self.weight)))
        return float_entry(name, dtype, shape)


@dataclass(frozen=True)
class Layout:
    """The tensors of the source, which are those of an export too. A quantised source is exported in bf16."""

    segments: dict[str, Segment]
    untrained: Mapping[str, Readable | RandomTensor] = field(default_factory=dict)  # copied to an export as they are
    stored: Mapping[str, Readable] = field(default_factory=dict)  # where the source has them
    files: frozenset[Path] = frozenset()  # of the source

    @property
    def trained(self) -> "Layout":
        """The tensors that have optimizer state."""
        return Layout(
            {name: segment for name, segment in self.segments.items() if not segment.weight.frozen and not segment.copy}
        )

    def with_state(self, kind: str) -> "Layout":
        """The tensors that have that kind of optimizer state."""
        return Layout({name: x for name, x in self.trained.segments.items() if keeps_state(kind, x.weight.muon)})

    @property
    def fresh(self) -> list[Weight]:
        """The weights that the source lacks."""
        return list(
            {
                segment.weight: 0
                for name, segment in self.segments.items()
                if name not in self.stored and not segment.copy
            }
        )

    @property
    def entries(self) -> list[Entry]:
        return [segment.entry for segment in self.segments.values()] + [
            stored.entry for stored in self.untrained.values()
        ]

    def with_frozen_untrained(self, dtype: torch.dtype) -> "Layout":
        """The layout that copies frozen weights from the source too, where a run in `dtype` rounds them."""
        frozen = {
            name: segment
            for name, segment in self.segments.items()
            if segment.weight.frozen and not segment.weight.dtype
        }
        rounded = (
            x for x, segment in frozen.items() if torch.promote_types(TYPES[segment.entry.dtype], dtype) != dtype
        )
        copied = {name: self.stored[name] for name in rounded if name in self.stored}
        segments = {name: segment for name, segment in self.segments.items() if name not in copied}
        return replace(self, segments=segments, untrained={**self.untrained, **copied})


def _segments(weight: Weight, tensors: Iterable[Entry], copies: Mapping[Weight, Weight]) -> dict[str, Segment]:
    segments = {}
    start = 0
    original = copies.get(weight)
    for entry in tensors:
        segments[entry.name] = Segment(entry, original or weight, start, original is not None)
        start += math.prod(entry.shape)
    return segments


def _published(model: Model, names: Names, dtype: torch.dtype, known: Container[Weight]) -> dict[str, Segment]:
    """The segments of all weights but the `known` ones, under their published names."""
    naming = published_naming(names, model.spec)
    copies = mtp_copies(model, names)
    segments = dict[str, Segment]()
    # A family whose MTP layer has a prefix of its own is mostly published without the copies.
    for weight in (*model.base_weights, *(() if "mtp_layer" in names else copies)):
        if weight not in known:
            prefix = naming.prefix(weight)
            own = getattr(torch, weight.dtype) if weight.dtype else dtype
            segments |= _segments(
                weight, (float_entry(prefix + x, own, shape) for x, shape in naming.spell(weight)), copies
            )
    return segments


def published_layout(model: Model, names: Names, dtype: torch.dtype) -> Layout:
    """The layout of a model that has no source tensors to follow."""
    return Layout(_published(model, names, dtype, ()))


def match_layout(model: Model, names: Names, stored: Mapping[str, StoredTensor], moving_bias: bool = False) -> Layout:
    """Accounts for every element of every weight, and for every stored tensor.

    `moving_bias` says that training moves the selection bias, in steps that only fp32 can hold.
    """
    spec = model.spec
    copies = mtp_copies(model, names)
    quantized = bool(getattr(spec.config, "quantization_config", None))
    tensors = stack_experts(fold_scales(stored, quantized), names, spec)
    for name in misplaced((x for x in tensors if tensors[x].entry.dtype not in FLOAT_TYPES), names, spec, tensors):
        refuse_quantized(tensors[name].entry, names)
    located = locate(model, names, tensors, partial(_remedy, tensors), foreign=False)
    embedding = next(x.names[0] for x in located if x.weight.role == "embedding")

    def exported(weight: Weight, tensor: Readable) -> Entry:
        name, dtype, shape, _ = tensor.entry
        if weight.dtype == "int64":
            check_table(weight, name, (piece.view(TYPES[dtype]) for piece in tensor.pieces()), spec)
        elif weight.role == "selection_bias" and moving_bias:
            return float_entry(name, torch.float32, shape)
        elif quantized and not weight.dtype:
            return float_entry(name, plain_dtype(tensor, tensors[embedding]), shape)
        return tensor.entry

    segments: dict[str, Segment] = {}
    for weight, own, _ in located:
        segments |= _segments(weight, (exported(weight, tensors[name]) for name in own), copies)
    if spec.mtp_loss_weight and not has_mtp_tensors(names, spec, tensors):
        segments |= _published(model, names, TYPES[segments[embedding].entry.dtype], {x.weight for x in located})
    untrained = {name: tensor for name, tensor in tensors.items() if name not in segments}
    refuse_unexpected(misplaced(untrained, names, spec, tensors))
    return Layout(segments, untrained, tensors, frozenset(x.file for x in stored.values()))


def _remedy(tensors: Mapping[str, Readable], name: str) -> str:
    if name not in tensors and name.removeprefix("model.") in tensors:
        return "The folder holds a model without its head. Save it from `AutoModelForCausalLM`."
    foreign = tuple(layout.fc1[0].format(e=0) for layout in foreign_layouts())
    if name not in tensors and any(key.endswith(foreign) for key in tensors):
        return "The experts are in another trainer's layout. Run `headrace convert` on the folder first."
    return "Check that config.json belongs to these weights, and that the download is complete."


def with_both_tables(stored: Mapping[str, StoredTensor], names: Names) -> dict[str, StoredTensor]:
    """The tensors of a tied source, with whichever of the embedding and the head it lacks as the same bytes."""
    embeddings, heads = ([name for (name,) in names[role]] for role in ("embedding", "head"))
    for present, absent in ((embeddings, heads), (heads, embeddings)):
        original = next((name for name in present if name in stored), None)
        if original and not any(name in stored for name in absent):
            missing = absent[min(present.index(original), len(absent) - 1)]
            return {**stored, missing: replace(stored[original], entry=stored[original].entry._replace(name=missing))}
    return dict(stored)
