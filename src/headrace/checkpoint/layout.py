"""Which tensor on disk is which part of which weight. Every one is a contiguous range, so none needs converting."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from headrace.checkpoint.experts import foreign_layouts, prefix_of, spell
from headrace.checkpoint.files import FLOAT_TYPES, INDEX_TYPES, Entry, Stored, float_entry
from headrace.checkpoint.fp8 import Dequantized, fold_scales
from headrace.errors import UserError
from headrace.model.build import Model
from headrace.model.families.family import Names, Spelling
from headrace.model.stage import Weight
from headrace.runtime.storage import entries


def span(kind: str | None, elements: range, weight: Weight) -> range:
    """The entries of that kind of state that belong to these elements of a weight."""
    return range(*(entries(kind or "value", end, weight.shape) for end in (elements.start, elements.stop)))


@dataclass(frozen=True)
class Part:
    entry: Entry
    weight: Weight
    start: int  # its first element in the weight

    def state_entry(self, kind: str, dtype: torch.dtype) -> Entry:
        name, _, shape, _ = self.entry
        if kind == "scales":  # Those of its first row. A bias of q, k or v is only a part of one.
            shape = (*shape[:-1], len(span(kind, range(self.start, self.start + shape[-1]), self.weight)))
        return float_entry(name, dtype, shape)


@dataclass(frozen=True)
class Layout:
    """The tensors of the source, which are those of an export too. An FP8 source is exported in bf16."""

    parts: dict[str, Part]
    untrained: dict[str, Stored | Dequantized] = field(default_factory=dict)  # copied to an export as they are
    stored: Mapping[str, Stored] = field(default_factory=dict)  # where the source has them

    @property
    def trained(self) -> "Layout":
        """The tensors that have optimizer state."""
        return Layout({name: part for name, part in self.parts.items() if not part.weight.frozen})

    @property
    def entries(self) -> list[Entry]:
        return [part.entry for part in self.parts.values()] + [stored.entry for stored in self.untrained.values()]


def _spell(weight: Weight, spelling: Spelling) -> Iterator[tuple[str, tuple[int, ...], int]]:
    """The name, shape and first element of each tensor, in the weight's order."""
    prefix, start = prefix_of(weight), 0
    for name, shape in spell(weight, spelling):
        yield prefix + name, shape, start
        start += math.prod(shape)


def published_layout(model: Model, names: Names, dtype: torch.dtype) -> Layout:
    """For a model that has no source tensors to follow."""
    return Layout(
        {
            name: Part(float_entry(name, getattr(torch, weight.dtype) if weight.dtype else dtype, shape), weight, start)
            for weight in model.base_weights
            for name, shape, start in _spell(weight, names[weight.role][0])
        }
    )


def match_layout(model: Model, names: Names, stored: Mapping[str, Stored], moving_bias: bool = False) -> Layout:
    """Accounts for every element of every weight, and for every stored tensor.

    `moving_bias` says that training moves the selection bias, in steps that only fp32 can hold.
    """
    quantized = bool(getattr(model.spec.config, "quantization_config", None))
    parts, tensors = {}, fold_scales(stored, quantized)
    for weight in model.base_weights:
        spellings = list(names[weight.role])
        if weight.role == "embedding" and model.spec.tied_head:
            spellings += names["head"]
        found = [spelling for spelling in spellings if any(name in stored for name, _, _ in _spell(weight, spelling))]
        # A tied matrix may be stored under both its names. Any other second spelling is refused as unexpected.
        for spelling in (found if weight.role == "embedding" else found[:1]) or spellings[:1]:
            for name, shape, start in _spell(weight, spelling):
                entry = _checked(name, shape, weight, tensors)
                if weight.role == "hash_table":
                    check_table(name, (x.view(INDEX_TYPES[entry.dtype]) for x in stored[name].pieces()), model)
                elif weight.role == "selection_bias" and moving_bias:
                    entry = float_entry(name, torch.float32, shape)
                elif quantized and not weight.dtype:
                    entry = float_entry(name, torch.bfloat16, shape)
                parts[name] = Part(entry, weight, start)

    untrained = {name: tensor for name, tensor in tensors.items() if name not in parts}
    refuse_unexpected(misplaced(untrained, names))
    return Layout(parts, untrained, stored)


def check_table(name: str, pieces: Iterable[Tensor], model: Model) -> None:
    experts = model.spec.experts
    for piece in pieces:
        if len(wrong := piece[(piece < 0) | (piece >= experts)]):
            raise UserError(
                f"The tensor {name} sends a token to the expert {int(wrong[0])}, but the model's experts are 0 to "
                f"{experts - 1}. Check that the config belongs to these weights."
            )


def misplaced(leftovers: Iterable[str], names: Names) -> list[str]:
    """Those that lie within the model's own modules. The others, such as an MTP head, are merely not trained."""
    roles = ["embedding", "final_norm", "head"]
    modules = ("model.layers.", *(names[role][0][0].rpartition(".")[0] + "." for role in roles))
    return [name for name in leftovers if name.startswith(modules) and not name.endswith("rotary_emb.inv_freq")]


def refuse_unexpected(unexpected: Sequence[str]) -> None:
    if unexpected:
        raise UserError(
            f"The tensor {unexpected[0]} ({len(unexpected)} such in all) has no place in the model that config.json "
            "describes. Check that the config belongs to these weights."
        )


def refuse_quantized(entry: Entry) -> None:
    if entry.dtype not in FLOAT_TYPES:
        raise UserError(
            f"The tensor {entry.name} is quantized ({entry.dtype}), which is not supported. "
            "Use the model's bf16, fp16, fp32 or block-FP8 release."
        )


def _checked(name: str, shape: tuple[int, ...], weight: Weight, stored: Mapping[str, Stored | Dequantized]) -> Entry:
    remedy = "Check that config.json belongs to these weights, and that the download is complete."
    if name not in stored:
        if name.removeprefix("model.") in stored:
            remedy = "The folder holds a model without its head. Save it from `AutoModelForCausalLM`."
        elif any(key.endswith(layout.fc1[0].format(e=0)) for layout in foreign_layouts() for key in stored):
            remedy = "The experts are in another trainer's layout. Run `headrace convert` on the folder first."
        raise UserError(f"The tensor {name} is missing. {remedy}")
    entry = stored[name].entry
    if weight.dtype != "int64":
        refuse_quantized(entry)
    elif entry.dtype not in INDEX_TYPES:
        raise UserError(
            f"The tensor {name} is {entry.dtype}, but it must hold experts' numbers, as I64 or I32. {remedy}"
        )
    if entry.shape != shape:
        raise UserError(f"The tensor {name} has the shape {list(entry.shape)} instead of {list(shape)}. {remedy}")
    return entry
