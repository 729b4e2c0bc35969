"""From weights in one layout to the writer's runs in another, in any dtype or as block FP8.

Nothing is read or sliced here until the writer asks for a run's pieces.
"""

import math
from collections.abc import Callable, Iterator, Sequence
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
from headrace.kernels.basic.rounding import dither_offset, grid_phases, is_downcast, phases_cluster
from headrace.model.core.weight import Weight

Dtypes = Callable[[SourceWeight], torch.dtype | None]

# vLLM makes one module of each pair, and a module has one precision.
_FUSED_WITH = {"fc1": "fc2", "fc2": "fc1", "q_down": "kv_down", "kv_down": "q_down"}


def is_projection(weight: Weight) -> bool:
    """Whether block FP8 applies to it: attention, MLPs and experts, but no embedding, head, router or MTP input."""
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
    """By their names."""
    projections = [weight for weight in weights if is_projection(weight)]
    plain = {(weight.layer, weight.role) for weight in projections if not _fits_blocks(weight)}
    # transformers' Mamba2 kernel takes the output projection's values without their scales.
    plain |= {(x.layer, role) for x in weights if x.role == "skip" for role in ("mixer_in", "mixer_out")}
    plain |= {(layer, _FUSED_WITH[role]) for layer, role in plain if role in _FUSED_WITH}
    return {weight.name for weight in projections if (weight.layer, weight.role) not in plain}


def _chunks(found: SourceWeight, dtype: torch.dtype) -> Iterator[Tensor]:
    return (chunk for _, chunk in found.chunks(dtype))


def _transposed(found: SourceWeight, dtype: torch.dtype) -> Iterator[Tensor]:
    """Each row of the result runs through all of an expert's rows, so its chunks are collected first."""
    _, rows, columns = found.weight.shape
    step, expert = max(CHUNK_ELEMENTS // max(rows, 1), 1), []
    for chunk in _chunks(found, dtype):
        expert.append(chunk)
        if sum(map(len, expert)) == rows:
            for start in range(0, columns, step):
                yield torch.cat([part[:, start : start + step].T for part in expert], 1)
            expert.clear()


def _pieces(found: SourceWeight, transposed: bool, dtype: torch.dtype) -> Iterator[Tensor]:
    looks_at_values = found.dithered or dtype == torch.float16
    views = [
        x for x in found.tensors if isinstance(x, Tensor) and not (looks_at_values and is_downcast(x.dtype, dtype))
    ]
    if len(views) == len(found.tensors) and (len(views) == 1 or not transposed) and not found.change:
        return (view if found.transposed == transposed else view.mT for view in views)
    return _transposed(found, dtype) if transposed else _chunks(found, dtype)


def _scales(found: SourceWeight) -> Iterator[Tensor]:
    for name, chunk in found.chunks():
        if not (scales := fp8.scales_of(chunk)).isfinite().all():
            raise UserError(f"The tensor {name} holds NaN or infinity, which FP8 cannot scale. Use a sound checkpoint.")
        yield scales


def _codes(found: SourceWeight) -> Iterator[Tensor]:
    first = dither_offset(found.fingerprint, f"{found.weight.name} in FP8")  # apart from the thresholds of bf16
    for _, chunk in found.chunks():
        yield fp8.quantize(chunk, first)
        first += chunk.numel()


def _quantized(found: SourceWeight, entries: Sequence[Entry]) -> list[TensorGroup]:
    """Values and scales may land in different files, so each run reads the weight for itself."""
    values = [Entry(entry.name, FP8, entry.shape, math.prod(entry.shape)) for entry in entries]
    scales = [float_entry(entry.name + fp8.SCALE, torch.float32, fp8.grid(entry.shape)) for entry in entries]
    return [
        TensorGroup(scales, partial(_scales, found)),
        TensorGroup(values, partial(_codes, found)),
    ]


def _own_dtype(found: SourceWeight) -> torch.dtype:
    dtype = found.tensors[0].dtype
    for name, tensor in zip(found.names, found.tensors, strict=True):
        if tensor.dtype is not dtype:
            raise UserError(f"The tensor {name} is {tensor.dtype}, but {found.names[0]} is {dtype}. Choose a dtype.")
    return dtype


def _tuned_from_16_bits(weights: Sequence[SourceWeight], dtype: Dtypes) -> bool:
    """Whether the values that are to be narrowed lie close to the target's grid, as master weights do after tuning.

    Rounding to nearest would take those back to where they began. Any others it rounds without bias, and errs least.
    """
    phases = [torch.zeros(0, dtype=torch.complex64)]
    for found in weights:
        target = None if found.weight.dtype or found.dequantized else dtype(found)
        if target and is_downcast(found.tensors[0].dtype, target):
            sample = found.sample()
            rounded = sample.isfinite() & (sample.to(target) != sample)
            phases.append(grid_phases(sample[rounded], target))
    pooled = torch.cat(phases)
    return bool(phases_cluster(pooled.sum(), torch.tensor(len(pooled))))


def repack(weights: Sequence[SourceWeight], naming: Naming, dtype: Dtypes, quantize: bool = False) -> list[TensorGroup]:
    """A run for each weight, or two if it is quantised. It keeps its dtype if that is fixed, or if it gets None."""
    runs = []
    if _tuned_from_16_bits(weights, dtype):
        weights = [found._replace(dithered=True) for found in weights]
    blocked = choose_blocked([found.weight for found in weights]) if quantize else set()
    templates: dict[object, list[Entry]] = {}  # Layers differ only in their prefix.
    for found in weights:
        weight = found.weight
        written = (None if weight.dtype else dtype(found)) or _own_dtype(found)
        if (key := (weight.role, weight.shape, weight.parts, written)) not in templates:
            templates[key] = [float_entry(name, written, shape) for name, shape in naming.spell(weight)]
        prefix = naming.prefix(weight)
        entries = [Entry(prefix + name, kind, shape, nbytes) for name, kind, shape, nbytes in templates[key]]
        if weight.name in blocked:
            runs += _quantized(found, entries)
        else:
            runs.append(TensorGroup(entries, partial(_pieces, found, naming.transposes(weight), written), written))
    return runs
