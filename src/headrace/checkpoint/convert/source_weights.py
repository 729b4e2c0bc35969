"""A model's weights among tensors that are to be converted, in whichever expert layout they are."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.checkpoint.formats.row_reader import RowReadable, as_stack, read_rows, row_chunks
from headrace.checkpoint.names.experts import is_extra_state
from headrace.checkpoint.names.locate import check_table, locate
from headrace.checkpoint.names.naming import has_mtp_tensors
from headrace.checkpoint.read.lora_merge import LoraMerge
from headrace.errors import UserError
from headrace.model.build import Model, build_model
from headrace.model.core.weight import Weight
from headrace.model.families.family import Family, Names, text_settings, with_text_settings
from headrace.model.families.quantization import refuse_quantization
from headrace.model.families.registry import describe

Tensors = Mapping[str, Tensor | RowReadable]
_SAMPLE = 256  # elements
_TRAINING_NOISE = ("attention_dropout", "router_jitter_noise")


class SourceWeight(NamedTuple):
    """A weight, and the tensors that hold it, in its order."""

    weight: Weight
    names: list[str]
    tensors: list[Tensor | RowReadable]
    transposed: bool
    merge: Callable[[], LoraMerge] | None = None  # reads its adapter, if there is one to merge

    def sample(self) -> Tensor:
        """A few elements from the middle of the first tensor, in fp32 on the host."""
        _, height, width = as_stack(self.tensors[0].shape)
        rows = range(height)[height // 2 :][: max(_SAMPLE // max(width, 1), 1)]
        return read_rows(self.tensors[0], 0, rows).flatten()[:_SAMPLE].float().cpu()

    def chunks(self) -> Iterator[tuple[str, Tensor]]:
        """The stored rows, each chunk with its tensor's name. Each projection of each expert starts a new chunk."""
        for name, tensor in zip(self.names, self.tensors, strict=True):
            matrices, height, width = as_stack(tensor.shape)
            rows, columns = (width, height) if self.transposed else (height, width)
            parts = self.weight.parts if sum(self.weight.parts) == rows else (rows,)
            for matrix in range(matrices):
                # A chunk of a transposed matrix lies all over its file, so the expert is read whole.
                whole = read_rows(tensor, matrix, range(height)).T if self.transposed else None
                for index, count in enumerate(parts):
                    start = sum(parts[:index])
                    for chunk in row_chunks(range(start, start + count), columns):
                        yield name, read_rows(tensor if whole is None else whole, matrix, chunk)


def describe_weights(config: Mapping[str, Any], present: Collection[str] = ()) -> tuple[Family, Model]:
    """The family and model of a config, even one with training noise that headrace lacks, which changes no shape.

    The model has its MTP layer if that is among the tensors that are `present`.
    """
    quiet = {key: value for key, value in text_settings(config).items() if key not in _TRAINING_NOISE}
    family, spec = describe(with_text_settings(config, quiet))
    refuse_quantization(config)
    if spec.mtp and has_mtp_tensors(family.names, spec, present):
        spec = replace(spec, mtp_loss_weight=1.0)
    return family, build_model(spec, 1, 0.0, torch.device("cpu"))


def _same_values(a: Tensor | RowReadable, b: Tensor | RowReadable) -> bool:
    if a.shape != b.shape:
        return False
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.device == b.device and a.is_set_to(b):
        return True
    chunks = row_chunks(range(a.shape[0]), a.shape[-1])
    return all(torch.equal(*(read_rows(x, 0, rows).cpu().double() for x in (a, b))) for rows in chunks)


def find_weights(model: Model, names: Names, tensors: Tensors, remedy: str) -> tuple[list[SourceWeight], list[str]]:
    """Every weight, and the names that are left over. `remedy` ends the message about a wrong or missing tensor."""
    weights = dict[Weight, SourceWeight]()
    used = set[str]()
    for weight, own, transposed in locate(model, names, tensors, lambda _: remedy, foreign=True):
        first = weights.setdefault(weight, SourceWeight(weight, own, [tensors[name] for name in own], transposed))
        if first.names is not own and not _same_values(first.tensors[0], tensors[own[0]]):
            raise UserError(
                f"The config ties {own[0]} to {first.names[0]}, but their values differ. "
                "Set `tie_word_embeddings` to false."
            )
        if weight.dtype == "int64":
            check_table(weight, own[0], (chunk for _, chunk in first.chunks()), model.spec)
        used.update(own)
    return list(weights.values()), sorted(name for name in tensors.keys() - used if not is_extra_state(name))
