"""Turns a spec's experts the way that its source has them, where a family allows two."""

from functools import partial

from headrace.checkpoint.formats.tensor_files import read_header
from headrace.checkpoint.names.naming import layer_prefixes
from headrace.checkpoint.names.orientation import published_transposed, stored_transposed, with_transposed_experts
from headrace.checkpoint.read.source import Source
from headrace.model.families.family import Names
from headrace.model.spec import Spec


def _stored_shape(source: Source, names: Names, layer: int, role: str) -> tuple[int, ...] | None:
    name = layer_prefixes(names)[0].format(n=layer) + names[role][0][0]
    file = source.file_with(name)
    return next((x.shape for x in read_header(file)[0] if x.entry.name == name), None) if file else None


def orient(spec: Spec, names: Names, source: Source) -> Spec:
    if source.bare:
        transposed = published_transposed(spec)
    else:
        transposed = stored_transposed(spec, partial(_stored_shape, source, names))
    return with_transposed_experts(spec) if transposed else spec
