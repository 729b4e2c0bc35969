"""The layouts in which trainers keep experts, as data, and the tensors that each makes of a weight.

With E experts of width I and the hidden size H, the weights are FC1 [E, 2I, H] (gate, then up) and FC2 [E, H, I].
It imports no torch, since the command line lists the layouts.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from headrace.errors import UserError

if TYPE_CHECKING:
    from headrace.model.families.family import Family, Names, Spelling
    from headrace.model.stage import Weight


class ExpertLayout(NamedTuple):
    fc1: Spelling
    fc2: Spelling
    transposed: bool = False  # Each expert's matrix is stored as [in, out].


# The other layouts are named by each family. These are named within the module that holds the experts.
_FOREIGN = {
    "automodel": ExpertLayout(("gate_and_up_projs",), ("down_projs",), transposed=True),
    "transformer-engine": ExpertLayout(("linear_fc1.weight{e}",), ("linear_fc2.weight{e}",)),
}
LAYOUTS = ("per-expert", "fused", *_FOREIGN)
_MODULES = ("mlp.experts.", "block_sparse_moe.experts.")


class Naming(NamedTuple):
    """One spelling for each role."""

    spellings: dict[str, Spelling]
    transposed: bool = False  # of the experts alone


def _within(module: str, layout: ExpertLayout) -> ExpertLayout:
    return ExpertLayout((module + layout.fc1[0],), (module + layout.fc2[0],), layout.transposed)


def foreign_layouts() -> list[ExpertLayout]:
    """Those that transformers does not load."""
    return [_within(module, layout) for module in _MODULES for layout in _FOREIGN.values()]


def readable_layouts(names: Names) -> list[ExpertLayout]:
    """The published one comes first."""
    return [*map(ExpertLayout, names["fc1"], names["fc2"]), *foreign_layouts()]


def naming_of(family: Family, layout: str | None) -> Naming:
    """What to write. None is the layout in which the family's models are published."""
    if layout is not None and layout not in LAYOUTS:
        raise UserError(f"There is no expert layout `{layout}`. Choose one of {', '.join(LAYOUTS)}.")
    # A family's last spellings are the names that transformers' modules have in memory.
    spellings = {role: known[-1 if layout == "fused" else 0] for role, known in family.names.items()}
    if layout == "per-expert" and "{e}" not in spellings["fc1"][0]:
        raise UserError(f"{family.model_type} has no names for a tensor per expert. Leave the layout out.")
    if layout in _FOREIGN:
        experts = _within(_MODULES[0], _FOREIGN[layout])
        return Naming(spellings | {"fc1": experts.fc1, "fc2": experts.fc2}, experts.transposed)
    return Naming(spellings)


def is_extra_state(name: str) -> bool:
    """Transformer Engine keeps its FP8 recipe under such names. It is no weight, and need not be a tensor."""
    return name.rstrip("0123456789").endswith("._extra_state")


def prefix_of(weight: Weight) -> str:
    return "" if weight.layer is None else f"model.layers.{weight.layer}."


def spell(weight: Weight, spelling: Spelling, transposed: bool = False) -> list[tuple[str, tuple[int, ...]]]:
    """The name within its layer and the shape of each tensor, in the weight's order."""
    experts, shape = (weight.shape[0], weight.shape[1:]) if "{e}" in spelling[0] else (1, weight.shape)
    shapes = [(rows, *shape[1:]) for rows in weight.parts] if spelling[1:] else [shape]
    if transposed and len(weight.shape) == 3:
        shapes = [(*shape[:-2], shape[-1], shape[-2]) for shape in shapes]
    return [(name.format(e=e), shape) for e in range(experts) for name, shape in zip(spelling, shapes, strict=True)]
