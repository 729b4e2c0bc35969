"""The names and shapes of a weight's tensors: those to write, and those that a source follows."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from headrace.checkpoint.names.experts import FOREIGN, LAYOUTS, ExpertLayout, foreign_layouts, foreign_spellings
from headrace.errors import UserError
from headrace.model.families.family import Family, Names, Spelling
from headrace.model.spec import Spec
from headrace.model.weight import Weight

LAYER = "model.layers.{n}."  # the prefix of transformers' modules, and of most families' tensors
_Tensors = list[tuple[str, tuple[int, ...]]]


class Naming:
    """One spelling for each role, and one prefix for each layer. `transposed` applies to the experts alone."""

    def __init__(self, spellings: dict[str, Spelling], prefixes: Sequence[str], transposed: bool = False) -> None:
        self.spellings, self.prefixes, self._transposed = spellings, prefixes, transposed
        self._spelled: dict[object, _Tensors] = {}  # Layers repeat their shapes.

    def prefix(self, weight: Weight) -> str:
        return "" if weight.layer is None else self.prefixes[weight.layer]

    def transposes(self, weight: Weight) -> bool:
        return self._transposed and weight.kind == "experts"

    def spell(self, weight: Weight) -> _Tensors:
        """The name after the prefix and the shape of each tensor, in the weight's order."""
        if (key := (weight.role, weight.shape, weight.parts)) not in self._spelled:
            spelling = self.spellings[weight.role]
            experts, shape = (weight.shape[0], weight.shape[1:]) if "{e}" in spelling[0] else (1, weight.shape)
            shapes = [(rows, *shape[1:]) for rows in weight.parts] if spelling[1:] else [shape]
            if self.transposes(weight):
                shapes = [(*shape[:-2], shape[-1], shape[-2]) for shape in shapes]
            pairs = list(zip(spelling, shapes, strict=True))
            self._spelled[key] = [(name.format(e=e), shape) for e in range(experts) for name, shape in pairs]
        return self._spelled[key]


def layer_prefixes(names: Names, mtp: bool = False) -> list[str]:
    """The published one comes first."""
    usual = names.get("layer", [(LAYER,)])
    return [prefix for (prefix,) in (names.get("mtp_layer", usual) if mtp else usual)]


def _numbered(layer: str, mtp: str, spec: Spec) -> list[str]:
    return [*(layer.format(n=n) for n in range(spec.layers)), mtp.format(n=spec.layers)]


def published_naming(names: Names, spec: Spec, choice: int = 0) -> Naming:
    """With the `choice` -1, it is that of transformers' modules in memory."""
    prefixes = _numbered(layer_prefixes(names)[choice], layer_prefixes(names, mtp=True)[choice], spec)
    return Naming({role: known[choice] for role, known in names.items()}, prefixes)


def naming_of(family: Family, spec: Spec, layout: str | None) -> Naming:
    """What to write. None is the layout in which the family's models are published."""
    if layout is not None and layout not in LAYOUTS:
        raise UserError(f"There is no expert layout `{layout}`. Choose one of {', '.join(LAYOUTS)}.")
    # No other trainer takes a publisher's own names for layers.
    in_memory = layout == "fused" or (layout in FOREIGN and "layer" in family.names)
    naming = published_naming(family.names, spec, -1 if in_memory else 0)
    if layout == "per-expert" and "{e}" not in naming.spellings["fc1"][0]:
        raise UserError(f"{family.model_type} has no names for a tensor per expert. Leave the layout out.")
    if layout not in FOREIGN:
        return naming
    if spec.interleaves_experts:
        raise UserError(
            f"{family.model_type} interleaves gate and up, which the layout `{layout}` does not. Leave the layout out."
        )
    experts = foreign_spellings(layout)
    return Naming(naming.spellings | {"fc1": experts.fc1, "fc2": experts.fc2}, naming.prefixes, experts.transposed)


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
        starts = ("" if layer is None else prefix.format(n=layer) for layer in layers.get(role, ()))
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
    return Naming(spellings, _numbered(prefix, prefix, spec), experts.transposed)
