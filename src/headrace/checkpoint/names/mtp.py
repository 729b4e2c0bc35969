"""The tensors of layers for multi-token prediction. Many families number these on from their last ordinary layer."""

from collections.abc import Container, Iterable
from itertools import count, takewhile

from headrace.checkpoint.names.naming import layer_prefixes
from headrace.model.build import Model
from headrace.model.core.weight import Weight
from headrace.model.families.family import Names
from headrace.model.spec import Spec

_COPIES = {"mtp_embedding": "embedding", "mtp_head": "head"}


def copies(model: Model, names: Names) -> dict[Weight, Weight]:
    """A stand-in for each copy of a shared weight that the MTP layer's tensors include, and the weight itself."""
    if not model.spec.mtp_loss_weight:
        return {}
    shared = {weight.role: weight for weight in model.weights if weight.layer is None}
    originals = {role: shared.get(original, shared["embedding"]) for role, original in _COPIES.items() if role in names}
    return {Weight(role, model.spec.layers, weight.shape, "table"): weight for role, weight in originals.items()}


def numbered_prefixes(names: Names, spec: Spec, present: Container[str]) -> list[str]:
    """Those of the MTP layers that are present. An ordinary layer that the config leaves out does not pass for one."""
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


def has_tensors(names: Names, spec: Spec, present: Iterable[str]) -> bool:
    """Whether any tensor at all lies in the first MTP layer."""
    prefixes = tuple(prefix.format(n=spec.layers) for prefix in layer_prefixes(names, mtp=True))
    return any(name.startswith(prefixes) for name in present)
