"""FP8 with one scale for a whole tensor or for each row, as ModelOpt and compressed-tensors publish it."""

import math

import torch
from torch import Tensor

from headrace.base.quant_formats import FP8
from headrace.checkpoint.convert.row_reader import RowReadable


def has_row_scales(values: RowReadable, scales: RowReadable) -> bool:
    """Whether there is one scale in all, or one for each row."""
    one = math.prod(scales.shape) == 1
    column = scales.shape == (*values.shape[:-1], 1)
    vector = len(values.shape) == 2 and scales.shape == values.shape[:1]
    return len(values.shape) >= 2 and (one or column or vector)


class RowFp8:
    """E4M3 values times their row's scale. Its planes are block FP8's, with that scale in each of the row's blocks."""

    dtype = torch.float32
    format = FP8
    transposed = False

    def __init__(self, values: RowReadable, scales: RowReadable) -> None:
        self.values = values
        self.scales = scales
        self.shape = values.shape

    def _scales(self, matrix: int, rows: range) -> Tensor:
        """[rows, 1] in fp32."""
        if math.prod(self.scales.shape) == 1:
            return self.scales.band(0, range(1)).float().expand(len(rows), 1)
        return self.scales.band(matrix, rows).float()

    def planes(self, matrix: int, rows: range) -> list[Tensor]:
        blocks = math.ceil(self.shape[-1] / FP8.block)
        return [self.values.band(matrix, rows), self._scales(matrix, rows).repeat(1, blocks)]

    def band(self, matrix: int, rows: range) -> Tensor:
        return self.values.band(matrix, rows).float().mul_(self._scales(matrix, rows))
