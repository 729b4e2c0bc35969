"""The layouts in which trainers keep experts, as data.

With E experts of width I and the hidden size H, the weights are FC1 [E, 2I, H] (gate, then up) and FC2 [E, H, I].
It imports no torch, since the command line lists the layouts.
"""

from typing import NamedTuple


class ExpertLayout(NamedTuple):
    fc1: tuple[str, ...]
    fc2: tuple[str, ...]
    transposed: bool = False  # Each expert's matrix is stored as [in, out].


# The other layouts are named by each family. These are named within the module that holds the experts.
FOREIGN = {
    "automodel": ExpertLayout(("gate_and_up_projs",), ("down_projs",), transposed=True),
    "transformer-engine": ExpertLayout(("linear_fc1.weight{e}",), ("linear_fc2.weight{e}",)),
}
LAYOUTS = ("per-expert", "fused", *FOREIGN)
_MODULES = ("mlp.experts.", "block_sparse_moe.experts.")


def foreign_spellings(layout: str, module: str = _MODULES[0]) -> ExpertLayout:
    (fc1,), (fc2,), transposed = FOREIGN[layout]
    return ExpertLayout((module + fc1,), (module + fc2,), transposed)


def foreign_layouts() -> list[ExpertLayout]:
    """The expert layouts that transformers does not load."""
    return [foreign_spellings(layout, module) for module in _MODULES for layout in FOREIGN]


def is_extra_state(name: str) -> bool:
    """Whether that is a name under which Transformer Engine keeps its FP8 recipe.

    It is no weight, and need not be a tensor.
    """
    return name.rstrip("0123456789").endswith("._extra_state")
