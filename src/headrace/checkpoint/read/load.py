"""Fills this rank's shards, a bounded piece at a time: from a folder's tensors, or with random weights."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from headrace.base.quant_formats import QuantFormat
from headrace.checkpoint.formats.quantized import Dequantized, Readable
from headrace.checkpoint.formats.tensor_files import THREADS, TYPES, read_header
from headrace.checkpoint.names.layout import Layout, Segment, state_range
from headrace.checkpoint.names.naming import layer_prefixes, published_transposed, stored_transposed
from headrace.checkpoint.read.source import Source
from headrace.errors import UserError
from headrace.kernels.basic.rng import make_key, normal, uniform
from headrace.model.core.quant import quant_spec
from headrace.model.core.weight import Weight
from headrace.model.families.family import Names
from headrace.model.parts.experts import Experts
from headrace.model.spec import Spec
from headrace.runtime.storage import Shard, Storage

_PIECE = 1 << 22


def read_elements(tensor: Readable, elements: range) -> Iterable[Tensor]:
    if isinstance(tensor, Dequantized):
        return tensor.elements(elements)
    dtype = TYPES[tensor.entry.dtype]
    pieces = tensor.pieces(range(elements.start * dtype.itemsize, elements.stop * dtype.itemsize))
    return (piece.view(dtype) for piece in pieces)


def read_weight(layout: Layout, segments: Iterable[Segment], elements: range) -> Tensor:
    """A range of a weight's elements as the source has them. `segments` are its tensors, in order."""
    pieces: list[Tensor] = []
    for segment in segments:
        wanted = range(
            max(elements.start - segment.start, 0), min(elements.stop, segment.elements.stop) - segment.start
        )
        if wanted:
            pieces += read_elements(layout.stored[segment.entry.name], wanted)
    return torch.cat(pieces)


def dequantization_residual(layout: Layout, segments: Sequence[Segment], elements: range) -> Tensor | None:
    """The difference between a quantised source's values and their nearest in bf16; None for other sources.

    An fp32 run starts from them exactly. Its export takes this off again, so that an unchanged value is not dithered.
    """
    if not (elements and isinstance(layout.stored.get(segments[0].entry.name), Dequantized)):
        return None
    values = read_weight(layout, segments, elements)
    return values - values.bfloat16()


def _check_tie(first: str, second: str, stored: Mapping[str, Readable], elements: range, dtype: torch.dtype) -> None:
    for start in range(0, len(elements), _PIECE):
        a, b = (torch.cat([*read_elements(stored[x], elements[start : start + _PIECE])]) for x in (first, second))
        if not torch.equal(a.to(dtype), b.to(dtype)):
            raise UserError(
                f"config.json ties {second} to {first}, but their values differ. Set `tie_word_embeddings` to false."
            )


def _stored_format(segment: Segment, tensor: Readable | None) -> QuantFormat | None:
    """The format of a tensor whose qdata a shard can take as it is."""
    if not isinstance(tensor, Dequantized) or tensor.quantized.format is None:
        return None
    quant = quant_spec(segment.weight, tensor.quantized.format)
    return quant.format if quant and quant.transposed == tensor.quantized.transposed else None


def stored_formats(layout: Layout) -> dict[str, QuantFormat]:
    """The quantised format of each weight whose tensors all have the same one."""
    formats = defaultdict(set)
    for name, segment in layout.segments.items():
        tensor = layout.stored.get(name)
        formats[segment.weight.name].add(_stored_format(segment, tensor))
    return {name: format for name, (format, *others) in formats.items() if format and not others}


def _copy_qdata(shard: Shard, start: int, tensor: Dequantized, elements: range) -> None:
    """Copies codes and scales into a quantised shard. `start` counts from the shard's first element."""
    for count, qdata in tensor.qdata(elements):
        for target, data in zip(shard.quant_tensors(range(start, start + count)), qdata, strict=True):
            target.copy_(data.view(torch.uint8).flatten())
        start += count


def _on_grid(values: Tensor, shard: Shard, storage: Storage) -> Tensor:
    """Dequantised or random values as a dithered weight starts from them: the nearest that the run's dtype holds."""
    return values if shard.dither is None else values.to(storage.dtypes["value"])


def _load_shard(
    storage: Storage, segments: Sequence[Segment], stored: Mapping[str, Readable], kind: str | None
) -> None:
    """Fills one shard, in the order of the elements, which a quantised shard needs."""
    shard = storage.shards[segments[0].weight.name]
    loaded = dict[int, str]()
    target = kind or ("master" if "master" in shard.tensors else "value")
    device = torch.device("cpu") if target in shard.on_host else storage.device
    formats = {_stored_format(segment, stored[segment.entry.name]) for segment in segments}
    kept = shard.quant is not None and shard.quantized_only and formats == {shard.quant.format}
    for segment in segments:
        name = segment.entry.name
        own = state_range(kind, shard.share.overlap(segment.start, len(segment.elements)), segment.weight)
        if not own:
            continue
        start = own.start
        origin = len(state_range(kind, range(segment.start), segment.weight))
        elements = range(own.start - origin, own.stop - origin)
        first = loaded.setdefault(segment.start, name)
        if first != name:
            _check_tie(first, name, stored, elements, storage.dtypes[target])
            continue
        tensor = stored[name]
        if kept and isinstance(tensor, Dequantized):
            _copy_qdata(shard, start - shard.share.first, tensor, elements)
            continue
        for piece in read_elements(tensor, elements):
            values = piece.to(device)
            shard.write(start, _on_grid(values, shard, storage) if isinstance(tensor, Dequantized) else values, kind)
            start += len(piece)


def load_weights(storage: Storage, layout: Layout, stored: Mapping[str, Readable], kind: str | None = None) -> None:
    """Reads only the bytes that belong to this rank. They become the weights, or that `kind` of their state."""
    segments = defaultdict(list)
    for name, segment in layout.segments.items():
        if name in stored and not segment.copy:
            segments[segment.weight.name].append(segment)
    if storage.device.type == "cuda":
        # The threads write on the default stream, which may not be the caller's.
        torch.cuda.synchronize(storage.device)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda own: _load_shard(storage, own, stored, kind), segments.values()))
    if storage.device.type == "cuda":
        torch.cuda.synchronize(storage.device)


def _random_table(weight: Weight, experts: int, seed: int) -> Tensor:
    """A random hash table, in which each token's experts differ from each other."""
    tokens, top_k = weight.shape
    key = make_key(seed, weight.name)
    rows = []
    step = max(_PIECE // experts, 1)
    for start in range(0, tokens, step):
        draws = uniform(key, start * experts, min(step, tokens - start) * experts, torch.device("cpu"))
        rows.append(draws.view(-1, experts).argsort(stable=True)[:, :top_k].flatten())
    return torch.cat(rows)


def _initial(weight: Weight, std: float, key: int, start: int, count: int, device: torch.device) -> Tensor:
    match weight.init:
        case "normal":
            return normal(key, start, count, device) * std
        case "uniform":
            return (2 * uniform(key, start, count, device) - 1) * weight.shape[-1] ** -0.5
        case "A_log":
            return (1 + 15 * uniform(key, start, count, device)).log()
        case "dt_bias":
            return (0.001 * 100 ** uniform(key, start, count, device)).expm1().log()
        case _:
            return torch.full((count,), float(weight.init == "ones"), device=device)


def initial_values(weight: Weight, spec: Spec, seed: int, start: int, count: int, device: torch.device) -> Tensor:
    values = _initial(weight, spec.init_std, make_key(seed, weight.name), start, count, device)
    if weight.zero_row is not None:
        first = weight.zero_row * weight.shape[1] - start
        values[max(first, 0) : max(first + weight.shape[1], 0)] = 0
    return values


def initialize_weights(storage: Storage, weights: Iterable[Weight], spec: Spec, seed: int) -> None:
    """Draws initial weights as transformers, PEFT and Mamba do.

    An element's value depends on the seed, its weight's name and its index.
    """
    for weight in weights:
        shard = storage.shards[weight.name]
        own = shard.share.overlap(0, weight.size)
        if weight.constants:
            shard.write(0, torch.tensor(weight.constants))
            continue
        if weight.init == "experts":  # transformers would send every token to the first expert.
            shard.write(own.start, _random_table(weight, spec.experts, seed)[own.start : own.stop])
            continue
        for start in own[::_PIECE]:
            count = min(_PIECE, own.stop - start)
            values = initial_values(weight, spec, seed, start, count, storage.device)
            shard.write(start, _on_grid(values, shard, storage))


def with_transposed_experts(spec: Spec) -> Spec:
    """The spec with experts held as [E, in, out], so that each stored tensor stays a contiguous range."""
    blocks = (tuple(replace(x, transposed=True) if isinstance(x, Experts) else x for x in own) for own in spec.blocks)
    return replace(spec, blocks=tuple(blocks))


def _stored_shape(source: Source, names: Names, layer: int, role: str) -> tuple[int, ...] | None:
    name = layer_prefixes(names)[0].format(n=layer) + names[role][0][0]
    file = source.file_with(name)
    return next((x.shape for x in read_header(file)[0] if x.entry.name == name), None) if file else None


def orient_experts(spec: Spec, names: Names, source: Source) -> Spec:
    """The spec with its experts oriented as the source has them, where a family allows both ways."""
    if source.bare:
        transposed = published_transposed(spec)
    else:
        transposed = stored_transposed(spec, partial(_stored_shape, source, names))
    return with_transposed_experts(spec) if transposed else spec
