"""From weights in one layout to the writer's runs in another, in any dtype or as block FP8.

Nothing is read or sliced here until the writer asks for a run's pieces.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from headrace.checkpoint.convert.blockable import choose_blocked
from headrace.checkpoint.convert.row_reader import BAND_ELEMENTS
from headrace.checkpoint.convert.survey import Found
from headrace.checkpoint.formats import fp8
from headrace.checkpoint.formats.tensor_files import FP8, Entry, float_entry
from headrace.checkpoint.names.naming import Naming
from headrace.checkpoint.write.writer import Stretch
from headrace.errors import UserError
from headrace.kernels.basic.rounding import dither_offset, grid_phases, is_downcast, phases_cluster

Dtypes = Callable[[Found], torch.dtype | None]


def _bands(found: Found, dtype: torch.dtype) -> Iterator[Tensor]:
    return (band for _, band in found.bands(dtype))


def _transposed(found: Found, dtype: torch.dtype) -> Iterator[Tensor]:
    """Each row of the result runs through all of an expert's rows, so its bands are collected first."""
    _, rows, columns = found.weight.shape
    step, expert = max(BAND_ELEMENTS // max(rows, 1), 1), []
    for band in _bands(found, dtype):
        expert.append(band)
        if sum(map(len, expert)) == rows:
            for start in range(0, columns, step):
                yield torch.cat([part[:, start : start + step].T for part in expert], 1)
            expert.clear()


def _pieces(found: Found, transposed: bool, dtype: torch.dtype) -> Iterator[Tensor]:
    looks_at_values = found.dithered or dtype == torch.float16
    views = [
        x for x in found.tensors if isinstance(x, Tensor) and not (looks_at_values and is_downcast(x.dtype, dtype))
    ]
    if len(views) == len(found.tensors) and (len(views) == 1 or not transposed) and not found.change:
        return (view if found.transposed == transposed else view.mT for view in views)
    return _transposed(found, dtype) if transposed else _bands(found, dtype)


def _scales(found: Found) -> Iterator[Tensor]:
    for name, band in found.bands():
        if not (scales := fp8.scales_of(band)).isfinite().all():
            raise UserError(f"The tensor {name} holds NaN or infinity, which FP8 cannot scale. Use a sound checkpoint.")
        yield scales


def _codes(found: Found) -> Iterator[Tensor]:
    first = dither_offset(found.fingerprint, f"{found.weight.name} in FP8")  # apart from the thresholds of bf16
    for _, band in found.bands():
        yield fp8.quantize(band, first)
        first += band.numel()


def _quantized(found: Found, entries: Sequence[Entry]) -> list[Stretch]:
    """Values and scales may land in different files, so each run reads the weight for itself."""
    values = [Entry(entry.name, FP8, entry.shape, math.prod(entry.shape)) for entry in entries]
    scales = [float_entry(entry.name + fp8.SCALE, torch.float32, fp8.grid(entry.shape)) for entry in entries]
    return [
        Stretch(scales, partial(_scales, found)),
        Stretch(values, partial(_codes, found)),
    ]


def _own_dtype(found: Found) -> torch.dtype:
    dtype = found.tensors[0].dtype
    for name, tensor in zip(found.names, found.tensors, strict=True):
        if tensor.dtype is not dtype:
            raise UserError(f"The tensor {name} is {tensor.dtype}, but {found.names[0]} is {dtype}. Choose a dtype.")
    return dtype


def _tuned_from_16_bits(weights: Sequence[Found], dtype: Dtypes) -> bool:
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


def repack(weights: Sequence[Found], naming: Naming, dtype: Dtypes, quantize: bool = False) -> list[Stretch]:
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
            runs.append(Stretch(entries, partial(_pieces, found, naming.transposes(weight), written), written))
    return runs
