"""The names and shapes of a weight's tensors: those to write, and those that a source follows."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, takewhile

from headrace.checkpoint.names.experts import FOREIGN, LAYOUTS, ExpertLayout, foreign_layouts, foreign_spellings
from headrace.errors import UserError
from headrace.model.build import Model
from headrace.model.core.weight import Weight
from headrace.model.families.family import Family, Names, Spelling
from headrace.model.parts.experts import Experts
from headrace.model.spec import Spec

_LAYER = "model.layers.{n}."  # the prefix of transformers' modules, and of most families' tensors
_Tensors = list[tuple[str, tuple[int, ...]]]

_MTP_COPIES = {"mtp_embedding": "embedding", "mtp_head": "head"}


@dataclass(frozen=True)
class Naming:
    """One spelling for each role, and one prefix for each layer. The last prefix is that of the MTP layer."""

    spellings: dict[str, Spelling]
    prefixes: Sequence[str]
    mtp_block: str  # It follows that prefix in the names of the layer's block.
    transposed: bool = False  # It applies to the experts alone.
    _spelled: dict[object, _Tensors] = field(default_factory=dict, init=False)  # Layers repeat their shapes.

    def prefix(self, weight: Weight) -> str:
        if weight.layer is None:
            return ""
        in_mtp_block = weight.layer == len(self.prefixes) - 1 and not weight.role.startswith("mtp_")
        return self.prefixes[weight.layer] + (self.mtp_block if in_mtp_block else "")

    def transposes(self, weight: Weight) -> bool:
        return self.transposed and weight.kind == "experts"

    def spell(self, weight: Weight) -> _Tensors:
        """The name after the prefix and the shape of each tensor, in the weight's order."""
        key = (weight.role, weight.shape, weight.parts)
        if key not in self._spelled:
            self._spelled[key] = self._spell(weight, self.spellings[weight.role])
        return self._spelled[key]

    def _spell(self, weight: Weight, spelling: Spelling) -> _Tensors:
        numbered = "{e}" in spelling[0]
        if numbered and weight.kind == "ngrams":
            return [(spelling[0].format(e=n), (rows, weight.shape[1])) for n, rows in enumerate(weight.parts)]
        experts, shape = (weight.shape[0], weight.shape[1:]) if numbered else (1, weight.shape)
        shapes = [(rows, *shape[1:]) for rows in weight.parts] if spelling[1:] else [shape]
        if self.transposes(weight):
            shapes = [(*shape[:-2], shape[-1], shape[-2]) for shape in shapes]
        pairs = list(zip(spelling, shapes, strict=True))
        return [(name.format(e=e), shape) for e in range(experts) for name, shape in pairs]


def layer_prefixes(names: Names, mtp: bool = False) -> list[str]:
    """The patterns of a layer's prefix, with the published one first."""
    usual = names.get("layer", [(_LAYER,)])
    return [prefix for (prefix,) in (names.get("mtp_layer", usual) if mtp else usual)]


def mtp_block(names: Names, depth: int = 0) -> str:
    return names["mtp_block"][0][0].format(n=depth) if "mtp_block" in names else ""


def _numbered(layer: str, mtp: str, spec: Spec) -> list[str]:
    return [*(layer.format(n=n) for n in range(spec.layers)), mtp.format(n=spec.layers)]


def published_naming(names: Names, spec: Spec, in_memory: bool = False) -> Naming:
    """The naming of the family's published models, or that of transformers' modules `in_memory`."""
    index = -1 if in_memory else 0
    prefixes = _numbered(layer_prefixes(names)[index], layer_prefixes(names, mtp=True)[index], spec)
    return Naming({role: known[index] for role, known in names.items()}, prefixes, mtp_block(names))


def per_expert_spellings(names: Names) -> dict[str, Spelling]:
    """The spellings of FC1 and FC2 with a tensor per expert, or nothing for a family that has none."""
    pairs = zip(names["fc1"], names["fc2"], strict=True)
    return next(({"fc1": fc1, "fc2": fc2} for fc1, fc2 in pairs if "{e}" in fc1[0]), {})


def naming_of(family: Family, spec: Spec, layout: str | None) -> Naming:
    """The naming to write for an expert layout. None is the layout in which the family's models are published."""
    if layout is not None and layout not in LAYOUTS:
        raise UserError(f"There is no expert layout `{layout}`. Choose one of {', '.join(LAYOUTS)}.")
    # No other trainer takes a publisher's own names for layers.
    in_memory = layout == "fused" or (layout in FOREIGN and "layer" in family.names)
    naming = published_naming(family.names, spec, in_memory)
    if layout is None:
        return replace(naming, transposed=published_transposed(spec))
    if layout == "per-expert":
        per_expert = per_expert_spellings(family.names)
        if not per_expert:
            raise UserError(f"{family.model_type} has no names for a tensor per expert. Leave the layout out.")
        return replace(naming, spellings=naming.spellings | per_expert)
    if layout == "fused":
        return naming
    if spec.interleaves_experts:
        raise UserError(
            f"{family.model_type} interleaves gate and up, which the layout `{layout}` does not. Leave the layout out."
        )
    experts = foreign_spellings(layout)
    spellings = naming.spellings | {"fc1": experts.fc1, "fc2": experts.fc2}
    return replace(naming, spellings=spellings, transposed=experts.transposed)


def detect(weights: Iterable[Weight], names: Names, spec: Spec, present: Container[str], foreign: bool) -> Naming:
    """The naming that most tensors of these weights follow, so that a missing one is asked for by the right name.

    The weights are either all of the MTP layer, or none of it. `foreign` admits other trainers' layouts of experts.
    """
    layers = defaultdict(list)
    for weight in weights:
        layers[weight.role].append(weight.layer)
    mtp = any(spec.layers in own for own in layers.values())

    def hits(prefix: str, role: str, spelling: Spelling) -> int:
        probes = {spelling[0].format(e=0), spelling[-1].format(e=1)}
        block = mtp_block(names) if mtp and not role.startswith("mtp_") else ""
        starts = ("" if layer is None else prefix.format(n=layer) + block for layer in layers.get(role, ()))
        return sum(start + probe in present for start in starts for probe in probes)

    prefix, *others = layer_prefixes(names, mtp)
    if others:
        prefix = max(prefix, *others, key=lambda p: sum(hits(p, role, x) for role in layers for x in names[role]))
    layouts = list(map(ExpertLayout, names["fc1"], names["fc2"]))
    layouts += foreign_layouts() if foreign and not spec.interleaves_experts else []
    experts = max(layouts, key=lambda layout: hits(prefix, "fc1", layout.fc1) + hits(prefix, "fc2", layout.fc2))
    spellings = {"fc1": experts.fc1, "fc2": experts.fc2}
    for role in layers.keys() - spellings.keys():
        spellings[role] = max(names[role], key=lambda x: hits(prefix, role, x)) if names[role][1:] else names[role][0]
    return Naming(spellings, _numbered(prefix, prefix, spec), mtp_block(names), experts.transposed)


def _first_experts(spec: Spec) -> tuple[int, dict[str, tuple[int, int]]]:
    """The first layer that has experts, and by role an expert's outputs and inputs."""
    layer, width = next((n, x.width) for n, block in enumerate(spec.blocks) for x in block if isinstance(x, Experts))
    return layer, {"fc1": (2 * width, spec.hidden_size), "fc2": (spec.hidden_size, width)}


def published_transposed(spec: Spec) -> bool:
    """Whether fused experts are published as [E, in, out].

    Never where a matrix is square, since transformers would read that one as [out, in].
    """
    if not (spec.either_orientation and spec.experts):
        return False
    return all(outputs != inputs for outputs, inputs in _first_experts(spec)[1].values())


def stored_transposed(spec: Spec, shape_of: Callable[[int, str], tuple[int, ...] | None]) -> bool:
    """Whether a source has fused experts as [E, in, out], which only their shapes tell.

    `shape_of` gives that of a layer's tensor for a role. Any that does not fit is named once it is located.
    """
    if not (spec.either_orientation and spec.experts):
        return False
    layer, sides = _first_experts(spec)
    oblong = {role: (outputs, inputs) for role, (outputs, inputs) in sides.items() if outputs != inputs}
    role, (outputs, inputs) = next(iter(oblong.items()))
    transposed = shape_of(layer, role) == (spec.experts, inputs, outputs)
    if transposed and oblong != sides:
        raise UserError(
            "The experts are stored as [E, in, out], and one of their matrices is square, which transformers reads "
            "as [E, out, in]. Transpose both `gate_up_proj` and `down_proj` of each layer to [E, out, in]."
        )
    return transposed


def mtp_copies(model: Model, names: Names) -> dict[Weight, Weight]:
    """A stand-in for each copy of a shared weight that the MTP layer's tensors include, and the weight itself."""
    if not model.spec.mtp_loss_weight:
        return {}
    shared = {weight.role: weight for weight in model.weights if weight.layer is None}
    originals = {
        role: shared.get(original, shared["embedding"]) for role, original in _MTP_COPIES.items() if role in names
    }
    return {Weight(role, model.spec.layers, weight.shape, "table"): weight for role, weight in originals.items()}


def present_mtp_prefixes(names: Names, spec: Spec, present: Container[str]) -> list[str]:
    """The prefixes of the MTP layers that are present, which many families number on from their last layer.

    An ordinary layer that the config leaves out does not pass for one.
    """
    marks = [x[0] for role, known in names.items() if role.startswith("mtp_") and role != "mtp_layer" for x in known]
    return [
        prefix
        for pattern in layer_prefixes(names, mtp=True)
        if "{n}" in pattern
        for prefix in takewhile(
            lambda prefix: any(prefix + mark in present for mark in marks),
            (pattern.format(n=n) for n in count(spec.layers)),
        )
    ]


def has_mtp_tensors(names: Names, spec: Spec, present: Iterable[str]) -> bool:
    """Whether any tensor at all lies in the first MTP layer."""
    prefixes = tuple(prefix.format(n=spec.layers) for prefix in layer_prefixes(names, mtp=True))
    return any(name.startswith(prefixes) for name in present)
