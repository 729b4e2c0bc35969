"""Reads a tensor of any size a band of rows at a time, from one file or from the shards in several.

Every tensor is seen as a stack of matrices [M, R, C]. A vector is one column.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.checkpoint.formats.tensor_files import FP8, TYPES, Stored

BLOCK = 128  # the side of an FP8 block
BAND_ELEMENTS = 1 << 20
READABLE_TYPES = {**TYPES, FP8: torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu, "I8": torch.int8}


class RowReadable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def band(self, matrix: int, rows: range) -> Tensor: ...


def as_stack(shape: Sequence[int]) -> tuple[int, int, int]:
    return (1, math.prod(shape), 1) if len(shape) < 2 else (math.prod(shape[:-2]), shape[-2], shape[-1])


def cut(rows: range, columns: int) -> Iterator[range]:
    """Bands of bounded size, each a whole number of blocks high except for the last."""
    height = max(BAND_ELEMENTS // max(columns, 1) // BLOCK, 1) * BLOCK
    return (rows[start : start + height] for start in range(0, len(rows), height))


def read_band(tensor: Tensor | RowReadable, matrix: int, rows: range) -> Tensor:
    """A view, if the tensor is in memory."""
    if not isinstance(tensor, Tensor):
        return tensor.band(matrix, rows)
    tensor = tensor.detach()
    return (tensor[matrix] if tensor.ndim == 3 else tensor[:, None] if tensor.ndim == 1 else tensor)[
        rows.start : rows.stop
    ]


class Patch(NamedTuple):
    stored: Stored
    corner: tuple[int, int, int] = (0, 0, 0)  # its first matrix, row and column in the whole
    starts: tuple[int, ...] = ()  # the same, along each axis


class OnDisk:
    """Its shards cover it exactly. It reads instead of mapping the files, whose pages would stay resident."""

    def __init__(self, shape: tuple[int, ...], shards: Sequence[Patch]) -> None:
        self.shape, self.shards, self.dtype = shape, shards, READABLE_TYPES[shards[0].stored.entry.dtype]

    @classmethod
    def whole(cls, stored: Stored) -> "OnDisk":
        return cls(stored.entry.shape, [Patch(stored)])

    def band(self, matrix: int, rows: range) -> Tensor:
        size = self.dtype.itemsize
        band = torch.empty(len(rows), as_stack(self.shape)[2] * size, dtype=torch.uint8)
        for stored, (front, top, left), _ in self.shards:
            depth, height, width = as_stack(stored.entry.shape)
            start, stop = max(rows.start, top), min(rows.stop, top + height)
            if front <= matrix < front + depth and start < stop and width:
                target = band[start - rows.start : stop - rows.start, left * size : (left + width) * size]
                buffer = target if target.is_contiguous() else torch.empty(target.shape, dtype=torch.uint8)
                stored.read_into(buffer, ((matrix - front) * height + start - top) * width * size)
                if buffer is not target:
                    target.copy_(buffer)
        return (
            band.view(self.dtype) if band.numel() else torch.empty(len(rows), band.shape[1] // size, dtype=self.dtype)
        )
