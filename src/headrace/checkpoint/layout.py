"""Which tensor on disk is which part of which weight. Every one is a contiguous range, so none needs converting."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from headrace.checkpoint.files import FLOAT_TYPES, Entry, Stored, float_entry
from headrace.errors import UserError
from headrace.model.build import Model
from headrace.model.families.family import Names, Spelling
from headrace.model.stage import Weight


@dataclass(frozen=True)
class Part:
    entry: Entry
    weight: Weight
    start: int  # its first element in the weight


@dataclass(frozen=True)
class Layout:
    """The tensors of the source, which are those of an export too."""

    parts: dict[str, Part]
    untrained: dict[str, Stored] = field(default_factory=dict)  # copied to an export as they are

    @property
    def entries(self) -> list[Entry]:
        return [part.entry for part in self.parts.values()] + [stored.entry for stored in self.untrained.values()]


def _spell(weight: Weight, spelling: Spelling) -> Iterator[tuple[str, tuple[int, ...], int]]:
    """The name, shape and first element of each tensor, in the weight's order."""
    prefix = "" if weight.layer is None else f"model.layers.{weight.layer}."
    if "{e}" in spelling[0]:
        experts, shapes = weight.shape[0], [(rows, *weight.shape[2:]) for rows in weight.parts]
    else:
        experts, shapes = 1, [(rows, *weight.shape[1:]) for rows in weight.parts] if spelling[1:] else [weight.shape]
    start = 0
    for expert in range(experts):
        for name, shape in zip(spelling, shapes, strict=True):
            yield prefix + name.format(e=expert), shape, start
            start += math.prod(shape)


def published_layout(model: Model, names: Names, dtype: torch.dtype) -> Layout:
    """For a model that has no source tensors to follow."""
    return Layout(
        {
            name: Part(float_entry(name, dtype, shape), weight, start)
            for weight in model.weights
            for name, shape, start in _spell(weight, names[weight.role][0])
        }
    )


def match_layout(model: Model, names: Names, stored: Mapping[str, Stored]) -> Layout:
    """Accounts for every element of every weight, and for every stored tensor."""
    parts = {}
    for weight in model.weights:
        spellings = list(names[weight.role])
        if weight.role == "embedding" and model.spec.tied_head:
            spellings += names["head"]
        found = [spelling for spelling in spellings if any(name in stored for name, _, _ in _spell(weight, spelling))]
        # A tied matrix may be stored under both its names. Any other second spelling is refused as unexpected.
        for spelling in (found if weight.role == "embedding" else found[:1]) or spellings[:1]:
            for name, shape, start in _spell(weight, spelling):
                parts[name] = Part(_checked(name, shape, stored), weight, start)

    untrained = {name: tensor for name, tensor in stored.items() if name not in parts}
    modules = ("model.layers.", *(name.rpartition(".")[0] + "." for name in parts if parts[name].weight.layer is None))
    unexpected = [name for name in untrained if name.startswith(modules) and not name.endswith("rotary_emb.inv_freq")]
    if unexpected:
        raise UserError(
            f"The tensor {unexpected[0]} ({len(unexpected)} such in all) has no place in the model that config.json "
            "describes. Check that the config belongs to these weights."
        )
    return Layout(parts, untrained)


def _checked(name: str, shape: tuple[int, ...], stored: Mapping[str, Stored]) -> Entry:
    remedy = "Check that config.json belongs to these weights, and that the download is complete."
    if name not in stored:
        if name.removeprefix("model.") in stored:
            remedy = "The folder holds a model without its head. Save it from `AutoModelForCausalLM`."
        raise UserError(f"The tensor {name} is missing. {remedy}")
    entry = stored[name].entry
    if entry.dtype not in FLOAT_TYPES:
        raise UserError(
            f"The tensor {name} is quantized ({entry.dtype}), which is not supported. "
            "Use the model's bf16, fp16 or fp32 release."
        )
    if entry.shape != shape:
        raise UserError(f"The tensor {name} has the shape {list(entry.shape)} instead of {list(shape)}. {remedy}")
    return entry
