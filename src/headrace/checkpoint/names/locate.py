"""Finds a model's weights among named tensors and checks their shapes, for training and for converting alike."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.checkpoint.formats.tensor_files import FLOAT_TYPES, INDEX_TYPES, Entry
from headrace.checkpoint.names.naming import (
    Naming,
    detect,
    has_mtp_tensors,
    layer_prefixes,
    mtp_block,
    mtp_copies,
    present_mtp_prefixes,
    stored_transposed,
)
from headrace.errors import UserError
from headrace.model.build import Model
from headrace.model.core.weight import Weight
from headrace.model.families.family import Names
from headrace.model.families.quantization import USE_ORIGINAL
from headrace.model.parts.ngram_embedding import HASH_ROLES, MULTIPLIERS
from headrace.model.spec import Spec

# Some checkpoints have these within a layer, and no loader reads them.
_UNREAD = re.compile(r"(rotary_emb\.inv_freq|\.ple_embedding\.(hashstats_\w+|token_lookup))$")


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


class Located(NamedTuple):
    weight: Weight
    names: list[str]  # of the tensors that hold it, in its order
    transposed: bool = False


def checked(name: str, shape: tuple[int, ...], tensors: Mapping[str, Shaped], remedy: Callable[[str], str]) -> str:
    tensor = tensors.get(name)
    if tensor is None:
        raise UserError(f"The tensor {name} is missing. {remedy(name)}")
    if tensor.shape != shape:
        raise UserError(
            f"The tensor {name} has the shape {list(tensor.shape)} instead of {list(shape)}. {remedy(name)}"
        )
    return name


def _as_stored(naming: Naming, spec: Spec, tensors: Mapping[str, Shaped]) -> Naming:
    def shape_of(layer: int, role: str) -> tuple[int, ...] | None:
        tensor = tensors.get(naming.prefixes[layer] + naming.spellings[role][0])
        return None if tensor is None else tuple(tensor.shape)

    return replace(naming, transposed=stored_transposed(spec, shape_of))


def locate(
    model: Model, names: Names, tensors: Mapping[str, Shaped], remedy: Callable[[str], str], foreign: bool
) -> list[Located]:
    """Every weight, but for an MTP layer of which there is no tensor at all, and those of its copies that are there.

    A tied matrix comes once for each name that it has. `remedy` ends the message about a wrong or missing tensor.
    """
    spec = model.spec
    copies = mtp_copies(model, names)
    located = []
    groups = [[weight for weight in model.base_weights if weight.layer != spec.layers]]
    if spec.mtp_loss_weight and has_mtp_tensors(names, spec, tensors):
        groups.append([weight for weight in (*model.base_weights, *copies) if weight.layer == spec.layers])
    ends = dict.fromkeys(name for (name,) in (*names["embedding"], *names["head"]))
    tied = [name for name in ends if name in tensors] if spec.head.tied else []
    for weights in groups:
        naming = detect(weights, names, spec, tensors, foreign)
        if foreign and naming.spellings["fc1"] in names["fc1"]:  # Training has transposed its weights instead.
            naming = _as_stored(naming, spec, tensors)
        for weight in weights:
            prefix = naming.prefix(weight)
            spelled = naming.spell(weight)
            if weight.role == "embedding" and tied:
                located += [Located(weight, [checked(name, weight.shape, tensors, remedy)]) for name in tied]
            elif weight not in copies or prefix + spelled[0][0] in tensors:
                own = [checked(prefix + name, shape, tensors, remedy) for name, shape in spelled]
                located.append(Located(weight, own, naming.transposes(weight)))
    return located


def misplaced(leftovers: Iterable[str], names: Names, spec: Spec, present: Container[str]) -> list[str]:
    """The leftover tensors that lie within the model's own modules.

    The others, such as an MTP layer's, are merely not trained.
    """
    within = [prefix.partition("{")[0] for prefix in layer_prefixes(names)]
    within += [name.rpartition(".")[0] + "." for role in ("embedding", "final_norm", "head") for (name,) in names[role]]
    outside = set(present_mtp_prefixes(names, spec, present))
    if spec.mtp_loss_weight:
        trained = [prefix.format(n=spec.layers) for prefix in layer_prefixes(names, mtp=True)]
        within = within + trained
        outside = outside.difference(trained)
        if "mtp_block" in names:  # Further layers share the prefix of the first.
            outside |= {prefix + mtp_block(names, depth) for prefix in trained for depth in range(1, spec.mtp_depth)}
    own = tuple(within)
    other = tuple(outside)
    spare = [module for (module,) in names.get("spare", ())]
    inside = (x for x in leftovers if x.startswith(own) and not x.startswith(other))
    return [x for x in inside if not _UNREAD.search(x) and not any(module in x for module in spare)]


def refuse_unexpected(unexpected: Sequence[str]) -> None:
    if unexpected:
        raise UserError(
            f"The tensor {unexpected[0]} ({len(unexpected)} such in all) has no place in the model that config.json "
            "describes. Check that the config belongs to these weights."
        )


def is_table(name: str, names: Names) -> bool:
    """Whether that tensor holds integers: a hash router's experts, or an n-gram hash's constants. No others do."""
    return any(name.endswith(spelling) for role in ("hash_table", *HASH_ROLES) for spelling in names.get(role, ()))


def refuse_quantized(entry: Entry, names: Names) -> None:
    if entry.dtype not in FLOAT_TYPES and not (entry.dtype in INDEX_TYPES and is_table(entry.name, names)):
        raise UserError(
            f"The tensor {entry.name} is quantized ({entry.dtype}) in a layout that is not supported. {USE_ORIGINAL}"
        )


def _check_hash(weight: Weight, name: str, values: Tensor, remedy: str) -> None:
    """As in transformers, the stored multipliers count. The heads' ranges must be those that sized the table."""
    if values.dtype != torch.int64:
        raise UserError(f"The tensor {name} is {values.dtype}, but an n-gram hash's constants are int64. {remedy}")
    if weight.role != MULTIPLIERS and tuple(values.tolist()) != weight.constants:
        raise UserError(f"The tensor {name} differs from what `ngram_vocab_size_base` gives. {remedy}")


def check_table(weight: Weight, name: str, pieces: Iterable[Tensor], spec: Spec) -> None:
    remedy = "Check that the config belongs to these weights, and that nothing has cast the table."
    if weight.constants:
        _check_hash(weight, name, torch.cat([piece.flatten() for piece in pieces]), remedy)
        return
    for piece in pieces:
        if piece.dtype not in INDEX_TYPES.values():
            raise UserError(f"The tensor {name} is {piece.dtype}, but experts' numbers are int64 or int32. {remedy}")
        wrong = piece[(piece < 0) | (piece >= spec.experts)]
        if len(wrong):
            raise UserError(
                f"The tensor {name} sends a token to the expert {int(wrong[0])}, but the model's experts are 0 to "
                f"{spec.experts - 1}. {remedy}"
            )
