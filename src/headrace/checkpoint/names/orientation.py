"""Fused experts that load both as [E, out, in] and as [E, in, out]. Only their shapes tell which a source has."""

from collections.abc import Callable
from dataclasses import replace

from headrace.errors import UserError
from headrace.model.parts.experts import Experts
from headrace.model.spec import Spec


def _first_experts(spec: Spec) -> tuple[int, dict[str, tuple[int, int]]]:
    """Their layer, and by role an expert's outputs and inputs."""
    layer, width = next((n, x.width) for n, block in enumerate(spec.blocks) for x in block if isinstance(x, Experts))
    return layer, {"fc1": (2 * width, spec.hidden_size), "fc2": (spec.hidden_size, width)}


def published_transposed(spec: Spec) -> bool:
    """Not where a matrix is square, since transformers would read that one as [out, in]."""
    if not (spec.either_orientation and spec.experts):
        return False
    return all(outputs != inputs for outputs, inputs in _first_experts(spec)[1].values())


def stored_transposed(spec: Spec, shape_of: Callable[[int, str], tuple[int, ...] | None]) -> bool:
    """`shape_of` gives that of a layer's tensor for a role. Any that does not fit is named once it is located."""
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


def with_transposed_experts(spec: Spec) -> Spec:
    """Training holds experts as they are stored, so that each tensor stays a contiguous range of its weight."""
    blocks = (tuple(replace(x, transposed=True) if isinstance(x, Experts) else x for x in own) for own in spec.blocks)
    return replace(spec, blocks=tuple(blocks))
