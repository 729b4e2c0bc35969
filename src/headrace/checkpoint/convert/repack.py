"""Repacks weights from one layout into the writer's tensor groups in another, in any dtype or as block FP8.

Nothing is read or sliced here until the writer asks for a group's pieces.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from headrace.checkpoint.convert.source_weights import SourceWeight
from headrace.checkpoint.formats import fp8
from headrace.checkpoint.formats.row_reader import BLOCK, CHUNK_ELEMENTS
from headrace.checkpoint.formats.tensor_files import FP8, Entry, float_entry
from headrace.checkpoint.names.naming import Naming
from headrace.checkpoint.write.writer import TensorGroup
from headrace.errors import UserError
from headrace.kernels.basic.rounding import cast, dither_offset, grid_phases, is_downcast, phases_cluster
from headrace.model.core.weight import Weight

Dtypes = Callable[[SourceWeight], torch.dtype | None]

# vLLM makes one module of each pair, and a module has one precision.
_FUSED_WITH = {"fc1": "fc2", "fc2": "fc1", "q_down": "kv_down", "kv_down": "q_down"}


def is_projection(weight: Weight) -> bool:
    """Whether block FP8 applies to a weight: attention, MLPs and experts, but no table, router or MTP input."""
    return weight.is_projection and not weight.role.startswith("mtp_")


def _fits_blocks(weight: Weight) -> bool:
    rows, columns = weight.shape[-2:]
    if columns % BLOCK:  # vLLM quantises the inputs in whole groups.
        return False
    if weight.parts[1:] or weight.role == "q_down":  # It stacks the next projection's scales below these.
        return not any(part % BLOCK for part in weight.parts or (rows,))
    # transformers 5.17 takes a block's height to be the rows over the scales, wherever that divides.
    blocks = -(-rows // BLOCK)
    return blocks == 1 or rows % BLOCK == 0 or rows % blocks != 0


def choose_blocked(weights: Sequence[Weight]) -> set[str]:
    """The names of the weights that `--quantize fp8` may store as blocks, so that vLLM and transformers load them."""
    projections = [weight for weight in weights if is_projection(weight)]
    plain = {(weight.layer, weight.role) for weight in projections if not _fits_blocks(weight)}
    # transformers' Mamba2 kernel takes the output projection's values without their scales.
    plain |= {(x.layer, role) for x in weights if x.role == "skip" for role in ("mixer_in", "mixer_out")}
    plain |= {(layer, _FUSED_WITH[role]) for layer, role in plain if role in _FUSED_WITH}
    return {weight.name for weight in projections if (weight.layer, weight.role) not in plain}


@dataclass(frozen=True)
class _Encoder:
    """Merges, rounds and quantises the weights of one source, as a training run's export would."""

    fingerprint: str | None  # of the source, which keys the dither
    dequantized: bool  # An adapter is added to the nearest of such a source's values, as it was in training.
    dithered: bool  # Otherwise a weight that has no adapter rounds to nearest.

    def chunks(self, source: SourceWeight, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """The source's chunks with its adapter merged in. They are rounded only if there is a `dtype`."""
        merge = source.merge() if source.merge else None
        offset = dither_offset(self.fingerprint, source.weight.name)
        first = 0
        for name, stored in source.chunks():
            chunk = stored.to(dtype) if dtype and self.dequantized else stored
            if merge:
                chunk = merge.apply(chunk.flatten(), first, dtype or torch.float32).view(chunk.shape)
            elif dtype:
                chunk = cast(chunk, dtype, offset + first if self.dithered else None)
            if dtype == torch.float16 and (chunk.isinf() & stored.isfinite()).any():
                raise UserError(f"The tensor {name} has values that are too large for float16. Use bfloat16.")
            yield name, chunk
            first += chunk.numel()

    def pieces(self, source: SourceWeight, transposed: bool, dtype: torch.dtype) -> Iterator[Tensor]:
        """The weight's elements in the order of the file. Tensors in memory go as views wherever they can."""
        needs_values = self.dithered or dtype == torch.float16
        views = [
            x for x in source.tensors if isinstance(x, Tensor) and not (needs_values and is_downcast(x.dtype, dtype))
        ]
        if len(views) == len(source.tensors) and (len(views) == 1 or not transposed) and not source.merge:
            return (view if source.transposed == transposed else view.mT for view in views)
        chunks = (chunk for _, chunk in self.chunks(source, dtype))
        return _transpose_experts(chunks, source.weight) if transposed else chunks

    def fp8_groups(self, source: SourceWeight, entries: Sequence[Entry]) -> list[TensorGroup]:
        """The weight's scales and its codes. They may land in different files, so each group reads it for itself."""
        codes = [Entry(entry.name, FP8, entry.shape, math.prod(entry.shape)) for entry in entries]
        scales = [float_entry(entry.name + fp8.SCALE, torch.float32, fp8.grid(entry.shape)) for entry in entries]
        return [TensorGroup(scales, partial(self._scales, source)), TensorGroup(codes, partial(self._codes, source))]

    def _scales(self, source: SourceWeight) -> Iterator[Tensor]:
        for name, chunk in self.chunks(source):
            scales = fp8.scales_of(chunk)
            if not scales.isfinite().all():
                raise UserError(
                    f"The tensor {name} holds NaN or infinity, which FP8 cannot scale. Use a sound checkpoint."
                )
            yield scales

    def _codes(self, source: SourceWeight) -> Iterator[Tensor]:
        offset = dither_offset(self.fingerprint, f"{source.weight.name} in FP8")  # apart from the thresholds of bf16
        for _, chunk in self.chunks(source):
            yield fp8.quantize(chunk, offset)
            offset += chunk.numel()


def _transpose_experts(chunks: Iterator[Tensor], weight: Weight) -> Iterator[Tensor]:
    """Transposes each expert's matrix.

    Each row of the result runs through all of an expert's rows, so its chunks are collected first.
    """
    _, rows, columns = weight.shape
    step = max(CHUNK_ELEMENTS // max(rows, 1), 1)
    expert = []
    for chunk in chunks:
        expert.append(chunk)
        if sum(map(len, expert)) == rows:
            for start in range(0, columns, step):
                yield torch.cat([part[:, start : start + step].T for part in expert], 1)
            expert.clear()


def _own_dtype(source: SourceWeight) -> torch.dtype:
    dtype = source.tensors[0].dtype
    for name, tensor in zip(source.names, source.tensors, strict=True):
        if tensor.dtype is not dtype:
            raise UserError(f"The tensor {name} is {tensor.dtype}, but {source.names[0]} is {dtype}. Choose a dtype.")
    return dtype


def _tuned_from_16_bits(weights: Sequence[SourceWeight], dtype: Dtypes) -> bool:
    """Whether the values that are to be downcast lie close to the target's grid, as master weights do after tuning.

    Rounding to nearest would take those back to where they began. Any others it rounds without bias, and errs least.
    """
    phases = [torch.zeros(0, dtype=torch.complex64)]
    for source in weights:
        target = None if source.weight.dtype else dtype(source)
        if target and is_downcast(source.tensors[0].dtype, target):
            sample = source.sample()
            rounded = sample.isfinite() & (sample.to(target) != sample)
            phases.append(grid_phases(sample[rounded], target))
    pooled = torch.cat(phases)
    return bool(phases_cluster(pooled.sum(), torch.tensor(len(pooled))))


def repack(
    weights: Sequence[SourceWeight],
    naming: Naming,
    dtype: Dtypes,
    quantize: bool = False,
    fingerprint: str | None = None,
    dequantized: bool = False,
) -> list[TensorGroup]:
    """A group for each weight, or two if it is quantised. A weight keeps its dtype if that is fixed, or gets None.

    `fingerprint` is the source's, and `dequantized` says that the source is a quantised model.
    """
    groups = []
    encoder = _Encoder(fingerprint, dequantized, dithered=not dequantized and _tuned_from_16_bits(weights, dtype))
    blocked = choose_blocked([source.weight for source in weights]) if quantize else set()
    templates: dict[object, list[Entry]] = {}  # Layers differ only in their prefix.
    for source in weights:
        weight = source.weight
        written = (None if weight.dtype else dtype(source)) or _own_dtype(source)
        key = (weight.role, weight.shape, weight.parts, written)
        if key not in templates:
            templates[key] = [float_entry(name, written, shape) for name, shape in naming.spell(weight)]
        prefix = naming.prefix(weight)
        entries = [Entry(prefix + name, kind, shape, nbytes) for name, kind, shape, nbytes in templates[key]]
        if weight.name in blocked:
            groups += encoder.fp8_groups(source, entries)
        else:
            pieces = partial(encoder.pieces, source, naming.transposes(weight), written)
            groups.append(TensorGroup(entries, pieces, written))
    return groups
