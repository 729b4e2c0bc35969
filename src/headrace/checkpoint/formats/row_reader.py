"""Reads a tensor of any size a chunk of rows at a time, from one file or from the shards in several.

Every tensor is seen as a stack of matrices [M, R, C]. A vector is one column.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.checkpoint.formats.tensor_files import FP8, TYPES, StoredTensor

BLOCK = 128  # the side of an FP8 block
CHUNK_ELEMENTS = 1 << 20
READABLE_TYPES = {**TYPES, FP8: torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu, "I8": torch.int8}


class RowReadable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read_rows(self, matrix: int, rows: range) -> Tensor: ...


def as_stack(shape: Sequence[int]) -> tuple[int, int, int]:
    return (1, math.prod(shape), 1) if len(shape) < 2 else (math.prod(shape[:-2]), shape[-2], shape[-1])


def row_chunks(rows: range, columns: int) -> Iterator[range]:
    """Chunks of bounded size, each a whole number of blocks high except for the last."""
    height = max(CHUNK_ELEMENTS // max(columns, 1) // BLOCK, 1) * BLOCK
    return (rows[start : start + height] for start in range(0, len(rows), height))


def read_rows(tensor: Tensor | RowReadable, matrix: int, rows: range) -> Tensor:
    """Rows of one matrix, as a view if the tensor is in memory."""
    if not isinstance(tensor, Tensor):
        return tensor.read_rows(matrix, rows)
    tensor = tensor.detach()
    if tensor.ndim == 3:
        tensor = tensor[matrix]
    elif tensor.ndim == 1:
        tensor = tensor[:, None]
    return tensor[rows.start : rows.stop]


class TensorShard(NamedTuple):
    stored: StoredTensor
    corner: tuple[int, int, int] = (0, 0, 0)  # its first matrix, row and column in the whole
    starts: tuple[int, ...] = ()  # the same, along each axis


class DiskTensor:
    """A tensor in one or more files, whose shards cover it exactly.

    It reads instead of mapping the files, whose pages would stay resident.
    """

    def __init__(self, shape: tuple[int, ...], shards: Sequence[TensorShard]) -> None:
        self.shape = shape
        self.shards = shards
        self.dtype = READABLE_TYPES[shards[0].stored.entry.dtype]

    @classmethod
    def whole(cls, stored: StoredTensor) -> "DiskTensor":
        return cls(stored.entry.shape, [TensorShard(stored)])

    def read_rows(self, matrix: int, rows: range) -> Tensor:
        size = self.dtype.itemsize
        chunk = torch.empty(len(rows), as_stack(self.shape)[2] * size, dtype=torch.uint8)
        for stored, (front, top, left), _ in self.shards:
            depth, height, width = as_stack(stored.entry.shape)
            start = max(rows.start, top)
            stop = min(rows.stop, top + height)
            if front <= matrix < front + depth and start < stop and width:
                target = chunk[start - rows.start : stop - rows.start, left * size : (left + width) * size]
                buffer = target if target.is_contiguous() else torch.empty(target.shape, dtype=torch.uint8)
                stored.read_into(buffer, ((matrix - front) * height + start - top) * width * size)
                if buffer is not target:
                    target.copy_(buffer)
        if not chunk.numel():
            return torch.empty(len(rows), chunk.shape[1] // size, dtype=self.dtype)
        return chunk.view(self.dtype)
