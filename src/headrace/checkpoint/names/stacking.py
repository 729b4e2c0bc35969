"""Reads a quantised source's per-expert tensors as fused ones, where an export must have them fused.

Quantisers split fused experts into a linear module for each projection. transformers does not load those names for
Gemma 4, Qwen3-VL or Granite. A quantiser may also leave the experts of some layers fused.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from headrace.checkpoint.formats.quantized import Dequantized, Readable
from headrace.checkpoint.formats.row_reader import DiskTensor
from headrace.checkpoint.names.locate import checked, refuse_quantized
from headrace.checkpoint.names.naming import layer_prefixes, per_expert_spellings
from headrace.errors import UserError
from headrace.model.families.family import Names, Spelling
from headrace.model.families.quantization import USE_ORIGINAL
from headrace.model.spec import Spec

_PROJECTIONS = {"fc1": ("gate_proj", "up_proj"), "fc2": ("down_proj",)}
_REMEDY = "Check that config.json belongs to these weights, and that the download is complete."


class StackedExperts:
    """A stack [E, out, in] of each expert's projections, which have one shape.

    It has a format if they all share one.
    """

    dtype = torch.float32
    transposed = False

    def __init__(self, experts: Sequence[Sequence[Readable]]) -> None:
        self.experts = experts
        self.height, inputs = experts[0][0].shape
        self.shape = (len(experts), len(experts[0]) * self.height, inputs)
        formats = {x.quantized.format if isinstance(x, Dequantized) else None for expert in experts for x in expert}
        self.format = formats.pop() if len(formats) == 1 else None

    def _split(self, expert: int, rows: range) -> Iterator[tuple[Readable, range]]:
        """The projections that hold these rows, each with its own rows."""
        for index, projection in enumerate(self.experts[expert]):
            top = index * self.height
            own = range(max(rows.start - top, 0), min(rows.stop - top, self.height))
            if own:
                yield projection, own

    def qdata(self, matrix: int, rows: range) -> list[Tensor]:
        parts = [x.quantized.qdata(0, own) for x, own in self._split(matrix, rows) if isinstance(x, Dequantized)]
        return [torch.cat([x.view(torch.uint8) for x in data]) for data in zip(*parts, strict=True)]

    def read_rows(self, matrix: int, rows: range) -> Tensor:
        parts = (
            (x if isinstance(x, Dequantized) else DiskTensor.whole(x), own) for x, own in self._split(matrix, rows)
        )
        return torch.cat([x.read_rows(0, own).float() for x, own in parts])


def _split_spellings(role: str, names: Names) -> list[Spelling]:
    published = per_expert_spellings(names)
    if published:
        return [published[role]]
    module = names[role][-1][0].rpartition(".")[0]
    # Some releases of Gemma 4 have vLLM's `moe.` before the module.
    return [tuple(f"{parent}.{{e}}.{x}.weight" for x in _PROJECTIONS[role]) for parent in (module, f"moe.{module}")]


def _take_stack(tensors: dict[str, Readable], spelling: Spelling, names: Names, spec: Spec) -> StackedExperts:
    first = tensors[spelling[0].format(e=0)]
    if spec.interleaves_experts or len(first.shape) != 2:
        raise UserError(
            f"The quantizer has split the experts into tensors such as {first.entry.name}, which is not supported "
            f"for this model. {USE_ORIGINAL}"
        )
    experts = [
        [tensors.pop(checked(name.format(e=expert), first.shape, tensors, lambda _: _REMEDY)) for name in spelling]
        for expert in range(spec.experts)
    ]
    for expert in experts:
        for projection in expert:
            refuse_quantized(projection.entry, names)
    return StackedExperts(experts)


def stack_experts(tensors: Mapping[str, Readable], names: Names, spec: Spec) -> dict[str, Readable]:
    """The tensors, with the per-expert ones replaced by stacks where an export could not keep their names."""
    stacked = dict(tensors)
    if not (spec.experts and getattr(spec.config, "quantization_config", None)):
        return stacked
    prefixes = [prefix.format(n=layer) for prefix in layer_prefixes(names) for layer in range(spec.layers)]
    fused = {role: names[role][-1][0] for role in _PROJECTIONS}
    if per_expert_spellings(names) and not any(prefix + fused["fc1"] in tensors for prefix in prefixes):
        return stacked
    for role, name in fused.items():
        for spelling in _split_spellings(role, names):
            for prefix in prefixes:
                if prefix + spelling[0].format(e=0) in stacked and prefix + name not in stacked:
                    stack = _take_stack(stacked, tuple(prefix + x for x in spelling), names, spec)
                    stacked[prefix + name] = Dequantized(prefix + name, stack)
    return stacked
