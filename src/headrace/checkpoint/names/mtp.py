"""The tensors of layers for multi-token prediction. Many families number these on from their last ordinary layer."""

import json
from collections.abc import Container, Iterable, Mapping
from itertools import count, takewhile

from headrace.checkpoint.formats.small_files import json_bytes
from headrace.checkpoint.names.naming import layer_prefixes
from headrace.model.build import Model
from headrace.model.core.weight import Weight
from headrace.model.families.family import Names, text_settings, with_text_settings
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


def announce(small_files: Mapping[str, bytes], spec: Spec, fresh: bool) -> dict[str, bytes]:
    """The small files, with a config that counts the trained MTP layer. A `fresh` one is the only one."""
    assert spec.mtp is not None
    whole, key = json.loads(small_files["config.json"]), spec.mtp.counted_in
    config = text_settings(whole)
    stated = {**config, key: 1 if fresh else config.get(key) or 1}
    ratios = config.get("compress_ratios")
    if ratios and ratios[spec.layers : spec.layers + 1] != [0]:  # DeepSeek-V4's list includes the layer, which slides.
        stated["compress_ratios"] = [*ratios[: spec.layers], 0]
    changed = {} if stated == config else {"config.json": json_bytes(with_text_settings(whole, stated))}
    return {**small_files, **changed}
