"""Finds a model's weights among named tensors, in whichever expert layout they are, and checks them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.checkpoint.bands import Banded, as_stack, cut, read_band
from headrace.checkpoint.experts import Naming, is_extra_state, prefix_of, readable_layouts, spell
from headrace.errors import UserError
from headrace.model.build import Model, build_model
from headrace.model.families import describe
from headrace.model.families.family import Family, Names, Spelling
from headrace.model.stage import Weight

Tensors = Mapping[str, Tensor | Banded]


class Found(NamedTuple):
    """A weight, and the tensors that hold it, in its order."""

    weight: Weight
    names: list[str]
    tensors: list[Tensor | Banded]
    transposed: bool

    def bands(self) -> Iterator[tuple[str, Tensor]]:
        """The weight's rows, with the name they came from. Each projection of each expert starts a new band."""
        for name, tensor in zip(self.names, self.tensors, strict=True):
            matrices, height, width = as_stack(tensor.shape)
            rows, columns = (width, height) if self.transposed else (height, width)
            parts = self.weight.parts if sum(self.weight.parts) == rows else (rows,)
            for matrix in range(matrices):
                # A band of a transposed matrix lies all over its file, so the expert is read whole.
                whole = read_band(tensor, matrix, range(height)).T if self.transposed else None
                for index, count in enumerate(parts):
                    for band in cut(range(start := sum(parts[:index]), start + count), columns):
                        yield name, read_band(tensor if whole is None else whole, matrix, band)


def describe_weights(config: Mapping[str, Any]) -> tuple[Family, Model]:
    """Also for models whose training noise headrace does not implement, since that changes no weight's shape."""
    family, spec = describe({k: v for k, v in config.items() if k not in ("attention_dropout", "router_jitter_noise")})
    return family, build_model(spec, 1, 0.0, torch.device("cpu"))


def _detect(weights: Sequence[Weight], names: Names, tensors: Tensors) -> Naming:
    """The spellings that most tensors follow, so that a missing one is asked for by the right name."""
    by_role = defaultdict(list)
    for weight in weights:
        by_role[weight.role].append(weight)

    def hits(role: str, spelling: Spelling) -> int:
        probes = {spelling[0].format(e=0), spelling[-1].format(e=1)}
        return sum(prefix_of(weight) + probe in tensors for weight in by_role[role] for probe in probes)

    experts = max(readable_layouts(names), key=lambda layout: hits("fc1", layout.fc1) + hits("fc2", layout.fc2))
    spellings = {"fc1": experts.fc1, "fc2": experts.fc2}
    for role in names.keys() - spellings.keys():
        spellings[role] = max(names[role], key=lambda x: hits(role, x)) if names[role][1:] else names[role][0]
    return Naming(spellings, experts.transposed)


def _same(a: Tensor | Banded, b: Tensor | Banded) -> bool:
    if a.shape != b.shape:
        return False
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.device == b.device and a.is_set_to(b):
        return True
    bands = cut(range(a.shape[0]), a.shape[-1])
    return all(torch.equal(*(read_band(x, 0, rows).cpu().double() for x in (a, b))) for rows in bands)


def _tie(tensors: Tensors, names: Names) -> Tensors:
    """A tied matrix may come under either of its names, or under both."""
    embedding, head = names["embedding"][0][0], names["head"][0][0]
    if head not in tensors:
        return tensors
    tensors = dict(tensors)
    tied = tensors.pop(head)
    if tensors.setdefault(embedding, tied) is not tied and not _same(tensors[embedding], tied):
        raise UserError(
            f"The config ties {head} to {embedding}, but their values differ. Set `tie_word_embeddings` to false."
        )
    return tensors


def survey(model: Model, names: Names, tensors: Tensors, remedy: str) -> tuple[list[Found], list[str]]:
    """Every weight, and the names that are left over. `remedy` ends the message about a wrong or missing tensor."""
    weights, tensors = model.weights, _tie(tensors, names) if model.spec.tied_head else tensors
    spellings, transposed = _detect(weights, names, tensors)
    # Every layer has the same shapes, so each role is spelled out once.
    spelled = {role: spell(x, spellings[role], transposed) for role, x in {x.role: x for x in weights}.items()}
    found, used = [], set()
    for weight in weights:
        prefix, own_names, own = prefix_of(weight), [], []
        for suffix, shape in spelled[weight.role]:
            if (tensor := tensors.get(name := prefix + suffix)) is None:
                raise UserError(f"The tensor {name} is missing. {remedy}")
            if tensor.shape != shape:
                raise UserError(
                    f"The tensor {name} has the shape {list(tensor.shape)} instead of {list(shape)}. {remedy}"
                )
            own_names.append(name)
            own.append(tensor)
        used.update(own_names)
        found.append(Found(weight, own_names, own, transposed and len(weight.shape) == 3))
    return found, sorted(name for name in tensors.keys() - used if not is_extra_state(name))
