"""MXFP4: E2M1 values, two to a byte with the first in the low half, and a power of two for each 32 along a row."""

from functools import lru_cache

import torch
from torch import Tensor

from headrace.base.quant_formats import MXFP4
from headrace.checkpoint.formats.row_reader import RowReadable
from headrace.checkpoint.formats.tensor_files import THREADS, StoredTensor
from headrace.errors import UserError
from headrace.kernels.quant.weight_formats import dequantize
from headrace.model.families.quantization import USE_ORIGINAL

_GROUP = MXFP4.block


def _dequantize_mxfp4(packed: Tensor, exponents: Tensor) -> Tensor:
    """The fp32 values [R, C] of the bytes [R, C / 2] and [R, C / 32]."""
    values = torch.empty(len(packed), 2 * packed.shape[1])
    dequantize(
        values.view(-1),
        MXFP4,
        values.shape[1],
        [x.contiguous().view(torch.uint8).flatten() for x in (packed, exponents)],
    )
    return values


def _shape_error(name: str, values: tuple[int, ...], scales: tuple[int, ...]) -> UserError:
    return UserError(
        f"The FP4 tensor {name} is {list(values)} and its scales are {list(scales)}, which is not one E8M0 byte for "
        f"each {_GROUP} values. {USE_ORIGINAL}"
    )


class Fp4Rows:
    """MXFP4 as DeepSeek-V4 and compressed-tensors have it: bytes [..., out, in / 2] and scales [..., out, in / 32]."""

    dtype = torch.float32
    format = MXFP4
    transposed = False

    def __init__(self, name: str, values: RowReadable, scales: RowReadable) -> None:
        fits = len(scales.shape) > 1 and values.shape == (*scales.shape[:-1], scales.shape[-1] * _GROUP // 2)
        if not fits or scales.dtype.itemsize != 1:
            raise _shape_error(name, values.shape, scales.shape)
        self.values = values
        self.scales = scales
        self.shape = (*values.shape[:-1], 2 * values.shape[-1])

    def qdata(self, matrix: int, rows: range) -> list[Tensor]:
        return [self.values.read_rows(matrix, rows), self.scales.read_rows(matrix, rows)]

    def read_rows(self, matrix: int, rows: range) -> Tensor:
        return _dequantize_mxfp4(*self.qdata(matrix, rows))


class Fp4Columns:
    """MXFP4 as gpt-oss has it: [E, out, in / 32, 16] and [E, out, in / 32], for the stack [E, in, out]."""

    dtype = torch.float32
    format = MXFP4
    transposed = True

    def __init__(self, blocks: StoredTensor, scales: StoredTensor) -> None:
        fits = len(scales.shape) == 3 and blocks.shape == (*scales.shape, _GROUP // 2)
        if not fits or scales.entry.dtype not in ("U8", "F8_E8M0"):
            raise _shape_error(blocks.entry.name, blocks.shape, scales.shape)
        experts, outputs, groups = scales.shape
        self.blocks = blocks
        self.scales = scales
        self.shape = (experts, groups * _GROUP, outputs)

    def qdata(self, matrix: int, rows: range) -> list[Tensor]:
        return [data[rows.start : rows.stop] for data in _read_expert(self, matrix)]

    def read_rows(self, matrix: int, rows: range) -> Tensor:
        groups = slice(rows.start // _GROUP, -(-rows.stop // _GROUP))
        blocks, scales = _read_expert(self, matrix)
        values = _dequantize_mxfp4(blocks[:, groups].flatten(1), scales[:, groups])
        return values.narrow(1, rows.start % _GROUP, len(rows)).T


@lru_cache(maxsize=THREADS)
def _read_expert(stack: Fp4Columns, expert: int) -> list[Tensor]:
    """An expert's codes and scales, cached for the next chunk, since each chunk lies all over them."""
    buffers = [torch.empty(stored.shape[1:], dtype=torch.uint8) for stored in (stack.blocks, stack.scales)]
    for stored, buffer in zip((stack.blocks, stack.scales), buffers, strict=True):
        stored.read_into(buffer, expert * buffer.numel())
    return buffers
