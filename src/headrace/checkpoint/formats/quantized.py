"""Pairs a quantised source's values with their scales, so that each pair reads as one plain tensor."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from headrace.base.quant_formats import QuantFormat
from headrace.checkpoint.formats.fp4 import Fp4Columns, Fp4Rows
from headrace.checkpoint.formats.fp8 import SCALE, BlockFp8, HeadBlockFp8, RowFp8, blocks_span_heads, has_row_scales
from headrace.checkpoint.formats.packed_4bit import take_packed
from headrace.checkpoint.formats.row_reader import DiskTensor, RowReadable, as_stack, row_chunks
from headrace.checkpoint.formats.tensor_files import FLOAT_TYPES, FP8, StoredTensor, float_entry
from headrace.errors import UserError
from headrace.model.families.quantization import USE_ORIGINAL

_BLOCKS = "_blocks"
_TABLE_PART = re.compile(r"((.*\.ngram_embedding)\.shard_\d+)\.weight")
_TABLE_SCALES = {FP8: ".weight_scale", "U8": ".weight_scale_2"}  # by the dtype of the table's parts


class QuantizedTensor(RowReadable, Protocol):
    transposed: bool  # Whether its qdata are those of each matrix's transpose.

    @property
    def format(self) -> QuantFormat | None:
        """The format, or None for a stack whose tensors differ in format, which has no qdata."""

    def qdata(self, matrix: int, rows: range) -> list[Tensor]:
        """The codes and scales of these rows, as `format` has them. If they are transposed, so are the rows."""


class Dequantized:
    """A quantised tensor that is read in fp32. An export holds it in bf16."""

    dtype = torch.float32

    def __init__(self, name: str, quantized: QuantizedTensor) -> None:
        self.quantized = quantized
        self.shape = quantized.shape
        self.entry = float_entry(name, torch.bfloat16, quantized.shape)

    def read_rows(self, matrix: int, rows: range) -> Tensor:
        return self.quantized.read_rows(matrix, rows)

    def elements(self, part: range) -> Iterator[Tensor]:
        """Flat pieces of any range, which may start and end inside a row."""
        _, height, width = as_stack(self.shape)
        if not part:
            return
        first = part.start // width
        last = (part.stop - 1) // width
        for matrix in range(first // height, last // height + 1):
            top = matrix * height
            for rows in row_chunks(range(max(first - top, 0), min(last + 1 - top, height)), width):
                start = (top + rows.start) * width
                yield self.read_rows(matrix, rows).flatten()[max(part.start - start, 0) : part.stop - start]

    def qdata(self, part: range) -> Iterator[tuple[int, list[Tensor]]]:
        """Codes and scales of whole rows (whole matrices if transposed), each with its count of elements."""
        _, height, width = as_stack(self.shape)
        if self.quantized.transposed:
            height, width = width, height
        first = part.start // width
        end = part.stop // width
        for matrix in range(first // height, -(-end // height)):
            top = matrix * height
            for rows in row_chunks(range(max(first - top, 0), min(end - top, height)), width):
                yield len(rows) * width, self.quantized.qdata(matrix, rows)

    def pieces(self) -> Iterator[Tensor]:
        return (piece.bfloat16() for piece in self.elements(range(math.prod(self.shape))))


Readable = StoredTensor | Dequantized


def _scale_names(name: str, dtypes: Mapping[str, str]) -> list[str]:
    """The names that the scales of a quantised tensor may have. Empty for any other tensor."""
    usual = [name + SCALE, name.removesuffix(".weight") + ".scale"]  # The second is DeepSeek-V4's.
    if dtypes[name] == FP8:
        return [*usual, name + "_scale"]  # The last is ModelOpt's and compressed-tensors'.
    if dtypes[name] == "U8" and name.endswith(_BLOCKS):
        return [name.removesuffix(_BLOCKS) + "_scales"]
    return usual if dtypes[name] == "I8" and any(x in dtypes for x in usual) else []


def scaled_names(dtypes: Mapping[str, str], declared: bool) -> dict[str, str]:
    """The quantised tensors among these, with their scales. `declared` says that the config is a quantised model's."""
    pairs = {}
    for name, dtype in dtypes.items():
        candidates = _scale_names(name, dtypes)
        if not candidates:
            continue
        if not declared:
            raise UserError(
                f"The tensor {name} is quantized ({dtype}), but config.json has no `quantization_config`. "
                "Use the config that belongs to these weights."
            )
        scales = next((x for x in candidates if x in dtypes), None)
        if scales is None:
            raise UserError(
                f"The tensor {name} is quantized ({dtype}), and its scales are missing: there is no "
                f"{' or '.join(candidates)}. Check that the download is complete. If it is, this layout is not "
                f"supported. {USE_ORIGINAL}"
            )
        if dtypes[scales] not in (*FLOAT_TYPES, "F8_E8M0") and not dtype == dtypes[scales] == "U8":
            raise UserError(f"The scales {scales} are {dtypes[scales]}, which is not supported. {USE_ORIGINAL}")
        pairs[name] = scales
    return pairs


def dequantized(name: str, values: RowReadable, scales: RowReadable) -> Dequantized:
    if values.dtype == torch.int8:
        return Dequantized(name, Fp4Rows(name, values, scales))
    if has_row_scales(values, scales):
        return Dequantized(name, RowFp8(values, scales))
    return Dequantized(name, BlockFp8(name, values, scales))


def _with_table_scales(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors, with the one scale of a quantised n-gram table under the name of each of its parts instead."""
    result = dict(stored)
    for name, tensor in stored.items():
        leaf = _TABLE_SCALES.get(tensor.entry.dtype)
        if leaf and (match := _TABLE_PART.fullmatch(name)) and match[2] + leaf in stored:
            result[match[1] + leaf] = stored[match[2] + leaf]
            result.pop(match[2] + leaf, None)
    return result


def _keys_and_values(stored: Mapping[str, StoredTensor], scales_of: Mapping[str, str]) -> dict[str, Dequantized]:
    """The projections of k and v that share blocks, which neither can be read without the other."""
    tensors = {}
    for key in (name for name in scales_of if name.endswith(".k_proj.weight")):
        value = key.replace(".k_proj.", ".v_proj.")
        if value not in scales_of or not stored[key].entry.dtype == stored[value].entry.dtype == FP8:
            continue
        k, k_scales, v, v_scales = (DiskTensor.whole(stored[x]) for x in (key, scales_of[key], value, scales_of[value]))
        if blocks_span_heads(k, k_scales, v, v_scales):
            key_dim = k.shape[0] // v_scales.shape[0]
            tensors[key] = Dequantized(key, HeadBlockFp8(k, k_scales, v_scales, 0))
            tensors[value] = Dequantized(value, HeadBlockFp8(v, k_scales, v_scales, key_dim))
    return tensors


def fold_scales(stored: Mapping[str, StoredTensor], declared: bool) -> dict[str, Readable]:
    """Each quantised tensor and its scales become one, under the name that it has in a model that is not quantised."""
    packed, stored = take_packed(_with_table_scales(stored)) if declared else ({}, stored)
    tensors: dict[str, Readable] = {**stored, **{name: Dequantized(name, x) for name, x in packed.items()}}
    scales_of = scaled_names({name: x.entry.dtype for name, x in stored.items()}, declared)
    paired = _keys_and_values(stored, scales_of)
    for name, scales in scales_of.items():
        del tensors[scales]
        if name in paired:
            tensors[name] = paired[name]
            continue
        if stored[name].entry.dtype != "U8":
            tensors[name] = dequantized(name, DiskTensor.whole(stored[name]), DiskTensor.whole(stored[scales]))
            continue
        plain = name.removesuffix(_BLOCKS)
        if plain not in stored:  # Otherwise it is refused as a leftover.
            del tensors[name]
            tensors[plain] = Dequantized(plain, Fp4Columns(stored[name], stored[scales]))
    return tensors


def _is_fp32(tensor: StoredTensor | Tensor | RowReadable) -> bool:
    if isinstance(tensor, StoredTensor | Dequantized):
        return tensor.entry.dtype == "F32"
    return tensor.dtype == torch.float32


def plain_dtype(
    tensor: StoredTensor | Tensor | RowReadable, embedding: StoredTensor | Tensor | RowReadable
) -> torch.dtype:
    """The dtype of a quantised model's tensor in an export: bf16, unless the publisher singled it out for fp32."""
    return torch.float32 if _is_fp32(tensor) and not _is_fp32(embedding) else torch.bfloat16
